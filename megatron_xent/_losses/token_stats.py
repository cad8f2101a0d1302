"""Per-token statistics for RL and evaluation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_xent._call.arguments import check_tensor
from megatron_xent._call.head import Head, make_head
from megatron_xent._call.logits import Logits, check_logits
from megatron_xent._call.masks import BoolMask
from megatron_xent._call.tokens import Tokens, count_tokens
from megatron_xent._engine.run import run
from megatron_xent._engine.stream import Forecast
from megatron_xent._losses.operator import ABSENT, DIFFERENTIABLE, IDS, compilable
from megatron_xent._losses.support import restricted_to_lists
from megatron_xent._targets import Support
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.tables import Results, Wanted


@dataclass(frozen=True, eq=False)
class TokenStats:
    """Results in the labels' shape; None for what was not asked. All but `argmax` have gradients.

    Ignored tokens give 0, and -1 in `argmax`.
    """

    log_prob: Tensor
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None


def _kinds(arguments: dict[str, Any]) -> str:
    entropy, argmax = arguments["entropy"], arguments["argmax"]
    is_dense = entropy or argmax or not isinstance(arguments["support"], Support)
    kinds = DIFFERENTIABLE + (DIFFERENTIABLE if is_dense else ABSENT)
    return kinds + (DIFFERENTIABLE if entropy else ABSENT) + (IDS if argmax else ABSENT)


@compilable(_kinds, TokenStats)
def token_stats(
    logits: Logits,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    support: Support | Tensor | None = None,
) -> TokenStats:
    """Each label's log-probability, with other statistics of its token's distribution.

    A token's results are the same bits whatever the batch, budget or other statistics.

    Args:
        support: The ids that the sampler could draw: `Support` lists, or a bool mask shaped like
            this rank's logits. It renormalises `log_prob` only. An empty list or all-False row
            means no restriction. A label outside its support gives -inf and no gradient. With
            lists and neither `entropy` nor `argmax`, `logsumexp` is None.
    """
    check_logits("logits", logits)
    tokens = count_tokens(logits, labels, ignore_index)
    head = make_head(logits, tokens)
    wanted = Wanted(entropy=bool(entropy), argmax=bool(argmax))

    if support is None:
        term = SoftmaxTerm(plan_softmax(head, wanted), tokens.labels, wanted)
        forecast = None if entropy else Forecast(lambda results, rows: results.log_prob)
        (whole,) = run(head, tokens, [term], forecast)
        log_prob = whole.log_prob
    elif isinstance(support, Support):
        log_prob, whole = restricted_to_lists(head, tokens, support, wanted)
    else:
        log_prob, whole = _restricted_to_mask(head, tokens, support, wanted)

    assert log_prob is not None
    if support is not None:
        # A label outside its support is -inf whatever the logits are, so it has no gradient.
        log_prob = log_prob.masked_fill(log_prob == -torch.inf, -torch.inf)
    others = (
        None if x is None else x.view(tokens.shape)
        for x in (whole.logsumexp, whole.entropy, whole.argmax)
    )
    return TokenStats(log_prob.view(tokens.shape), *others)


def _restricted_to_mask(
    head: Head, tokens: Tokens, support: Tensor, wanted: Wanted
) -> tuple[Tensor | None, Results]:
    shard = head.shard
    shape, device = (*tokens.shape, shard.width), head.source.device
    check_tensor("support", support, (torch.bool,), shape=shape, device=device)
    tokens.require_agreement()
    unrestricted = ~shard.stack(support[..., : shard.columns].any(-1).reshape(-1)).any(0)
    mask = BoolMask(support, unrestricted, shard.first_id)
    restricted = SoftmaxTerm(plan_softmax(head, Wanted(), mask, passes=2), tokens.labels, mask=mask)
    plain = SoftmaxTerm(plan_softmax(head, wanted, passes=2), tokens.labels, wanted)
    among, whole = run(head, tokens, [restricted, plain])
    return among.log_prob, whole
