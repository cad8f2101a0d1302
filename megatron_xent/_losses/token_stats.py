"""Per-token statistics for RL, distillation and evaluation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_xent._engine.keep import keep
from megatron_xent._engine.run import run
from megatron_xent._engine.stream import Forecast
from megatron_xent._inputs.agreement import Shared, integers, lists
from megatron_xent._inputs.arguments import INTEGERS, check_integer, check_number, check_tensor
from megatron_xent._inputs.logits import Logits, check_logits, token_shape
from megatron_xent._inputs.tokens import MASK_DTYPES, Tokens, count_tokens
from megatron_xent._lazy.tensor import LazyLogits
from megatron_xent._losses.listed_ids import read_ids
from megatron_xent._losses.operator import DIFFERENTIABLE, IDS, Output, compilable
from megatron_xent._losses.support import restricted_to_lists, restricted_to_mask
from megatron_xent._plan.fp8_cost import Fp8Offer
from megatron_xent._plan.fp8_offer import fp8_offer
from megatron_xent._plan.head import Head, make_head
from megatron_xent._targets import Support, TopK
from megatron_xent._terms import GemmTerm
from megatron_xent._terms.log_probs import LogProbsTerm
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.tables import Results, Wanted


@dataclass(frozen=True, eq=False)
class TokenStats:
    """Results in the labels' shape; None for what was not asked. All but ids have gradients.

    `log_probs_at` and `top_k` have one more dimension. Ignored tokens give 0, and -1 as ids.
    """

    log_prob: Tensor | None
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    log_probs_at: Tensor | None = None
    top_k: TopK | None = None


def _outputs(arguments: dict[str, Any]) -> list[Output | None]:
    """The fields of `TokenStats`, with those of its `top_k` spread out."""
    entropy, argmax = bool(arguments["entropy"]), bool(arguments["argmax"])
    ids, top_k = arguments["log_probs_at"], arguments["top_k"]
    _check_lists(arguments["logits"], ids, top_k)
    others = entropy or argmax or ids is not None or top_k is not None
    only_lists = isinstance(arguments["support"], Support) and not others
    return [
        None if arguments["labels"] is None else Output(DIFFERENTIABLE),
        None if only_lists else Output(DIFFERENTIABLE),
        Output(DIFFERENTIABLE) if entropy else None,
        Output(IDS) if argmax else None,
        None if ids is None else Output(DIFFERENTIABLE, (ids.shape[-1],)),
        None if top_k is None else Output(IDS, (top_k,)),
        None if top_k is None else Output(DIFFERENTIABLE, (top_k,)),
    ]


def _from_tensors(*fields: Any) -> TokenStats:
    top_k = None if fields[5] is None else TopK(fields[5], fields[6])
    return TokenStats(fields[0], fields[1], fields[2], fields[3], fields[4], top_k)


@compilable(_outputs, _from_tensors)
def token_stats(
    logits: Logits | LazyLogits,
    labels: Tensor | None = None,
    *,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    support: Support | Tensor | None = None,
    loss_mask: Tensor | None = None,
    log_probs_at: Tensor | None = None,
    top_k: int | None = None,
) -> TokenStats:
    """Each label's log-probability, with other statistics of its token's distribution.

    A token's results are the same bits whatever the batch, budget or other statistics.

    Args:
        labels: With None, every token counts, and `log_prob` is None.
        support: The ids that the sampler could draw: `Support` lists, or a bool mask shaped like
            this rank's logits. It renormalises `log_prob` only. An empty list or all-False row
            means no restriction. A label outside its support gives -inf and no gradient. With
            lists and no other statistic, `logsumexp` is None.
        loss_mask: Tokens are ignored where it is 0. It weights nothing.
        log_probs_at: [..., K] global ids, whose log-probabilities over the whole vocabulary are
            wanted. They may repeat, or be the label. An id of -1 gives 0 and no gradient.
        top_k: Asks for so many of the likeliest ids, likeliest first, and their log-probabilities.
            Ties go to the lowest id. Places beyond `vocab_size` hold -1 and -inf.
    """
    logits = check_logits("logits", logits)
    _check_lists(logits, log_probs_at, top_k)
    if support is not None and labels is None:
        raise ValueError("support renormalises log_prob, so it needs labels, got labels=None")
    if loss_mask is not None:
        check_tensor("loss_mask", loss_mask, MASK_DTYPES)
        loss_mask = loss_mask != 0
    shared = partial(_shared, entropy, argmax, support, log_probs_at, top_k)
    tokens = count_tokens(logits, labels, ignore_index, loss_mask, shared=shared)
    head, ids = make_head(logits, tokens), None
    if log_probs_at is not None:
        ids, tokens = read_ids(head, tokens, log_probs_at)
    wanted = Wanted(entropy=bool(entropy), argmax=bool(argmax))
    whole_term = partial(_whole_term, head, tokens, wanted, ids, int(top_k or 0))

    only_log_prob = not entropy and log_probs_at is None and top_k is None
    if support is None:
        can_stream = only_log_prob and labels is not None
        forecast = Forecast("log_prob") if can_stream else None
        kept = keep(head, tokens, wanted) if ids is None and top_k is None else None
        whole = kept or run(head, tokens, [whole_term(1, fp8_offer(head))], forecast)[0]
        log_prob = None if labels is None else whole.log_prob
    else:
        if isinstance(support, Support):
            others = None if only_log_prob and not argmax else whole_term
            among, whole = restricted_to_lists(head, tokens, support, others)
        else:
            among, whole = restricted_to_mask(head, tokens, support, whole_term)
        # A label outside its support is -inf whatever the logits are, so it has no gradient.
        log_prob = among.masked_fill(among == -torch.inf, -torch.inf)

    each = log_prob, whole.logsumexp, whole.entropy, whole.argmax if argmax else None
    shaped = [None if x is None else tokens.shaped(x) for x in each]
    return _from_tensors(*shaped, *_listed_results(whole, tokens.shape, ids))


def _check_lists(logits: Logits, ids: Tensor | None, top_k: int | None) -> None:
    if ids is not None:
        check_tensor("log_probs_at", ids, INTEGERS, device=logits.device)
        if not ids.dim() or ids.shape[:-1] != token_shape(logits):
            raise ValueError(
                f"log_probs_at has shape {tuple(ids.shape)}, expected the labels' shape "
                f"{token_shape(logits)} and one more dimension"
            )
    if top_k is not None:
        check_integer("top_k", top_k)
        check_number("top_k", top_k, 1)


def _shared(
    entropy: bool,
    argmax: bool,
    support: Support | Tensor | None,
    ids: Tensor | None,
    top_k: int | None,
) -> Shared:
    """Sizes are -1 for what a rank doesn't ask. A bool mask is each rank's own."""
    listed, offsets = (
        (support.ids, support.offsets) if isinstance(support, Support) else (None, None)
    )
    sizes = {
        "the last dimension of log_probs_at": -1 if ids is None else ids.shape[-1],
        "top_k": -1 if top_k is None else top_k,
        "the length of support.ids": -1 if listed is None else listed.numel(),
    }
    options = {"entropy": bool(entropy), "argmax": bool(argmax), "support": type(support).__name__}
    tensors = {"log_probs_at": lists(ids), "support.ids": integers(listed)}
    tensors["support.offsets"] = integers(offsets)
    if isinstance(support, Support):
        options["support"] = f"lists, include_label={support.include_label}"
    return Shared(sizes, options, tensors)


def _whole_term(
    head: Head,
    tokens: Tokens,
    wanted: Wanted,
    ids: Tensor | None,
    top_k: int,
    passes: int,
    fp8: Fp8Offer | None = None,
) -> GemmTerm:
    """The pass over the whole vocabulary, as one of so many that share the budget."""
    if ids is None and not top_k:
        plan = plan_softmax(head, wanted, passes=passes, fp8=fp8)
        return SoftmaxTerm(plan, tokens.labels, wanted)
    return LogProbsTerm.of(head, tokens.labels, wanted, ids, top_k, passes)


def _listed_results(
    whole: Results, shape: tuple[int, ...], ids: Tensor | None
) -> list[Tensor | None]:
    """`log_probs_at`, then the ids and log-probabilities of `top_k`."""
    if whole.listed is None:
        return [None, None, None]
    at, top = (None, whole.listed) if ids is None else (whole.listed, None)
    if ids is not None and whole.top_ids is not None:
        at, top = whole.listed[:, : ids.shape[1]], whole.listed[:, ids.shape[1] :]
    parts = at, whole.top_ids, top
    return [None if x is None else x.contiguous().view(*shape, x.shape[1]) for x in parts]
