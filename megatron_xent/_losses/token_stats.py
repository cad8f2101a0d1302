"""Per-token statistics for RL and evaluation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_xent._call.arguments import check_tensor
from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.head import Head, make_head, shard_of
from megatron_xent._call.logits import Logits, check_logits
from megatron_xent._call.masks import BoolMask
from megatron_xent._call.tokens import Tokens, make_tokens
from megatron_xent._engine.run import evaluate
from megatron_xent._engine.stream import Forecast, first_result
from megatron_xent._losses.operator import ABSENT, DIFFERENTIABLE, IDS, call_traced
from megatron_xent._losses.support import restricted_to_lists
from megatron_xent._targets import Support
from megatron_xent._terms import Outputs
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.blocks import Wanted


@dataclass(frozen=True, eq=False)
class TokenStats:
    """Results in the labels' shape; None for what was not asked. All but `argmax` have gradients.

    Ignored tokens give 0, and -1 in `argmax`.
    """

    log_prob: Tensor
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None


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
    if torch.compiler.is_dynamo_compiling():
        arguments = dict(
            logits=logits,
            labels=labels,
            ignore_index=ignore_index,
            entropy=entropy,
            argmax=argmax,
            support=support,
        )
        is_dense = entropy or argmax or not isinstance(support, Support)
        kinds = DIFFERENTIABLE + (DIFFERENTIABLE if is_dense else ABSENT)
        kinds += (DIFFERENTIABLE if entropy else ABSENT) + (IDS if argmax else ABSENT)
        return TokenStats(*call_traced("token_stats", kinds, arguments))
    check_logits("logits", logits)
    checks = ValueChecks(shard_of(logits))
    head = make_head(logits, checks)
    tokens = make_tokens(head, checks, labels, ignore_index)
    wanted = Wanted(entropy=bool(entropy), argmax=bool(argmax))

    whole: Outputs | None
    if support is None:
        term = SoftmaxTerm(plan_softmax(head, wanted), tokens.labels, wanted)
        forecast = None if entropy else Forecast(first_result)
        (whole,) = evaluate(head, tokens, checks, [term], forecast)
        log_prob = whole[0]
    elif isinstance(support, Support):
        log_prob, whole = restricted_to_lists(head, tokens, support, wanted, checks)
    else:
        log_prob, whole = _restricted_to_mask(head, tokens, support, wanted, checks)

    assert log_prob is not None
    if support is not None:
        # A label outside its support is -inf whatever the logits are, so it has no gradient.
        log_prob = log_prob.masked_fill(log_prob == -torch.inf, -torch.inf)
    _, logsumexp, entropies, _, predictions = whole or (None,) * 5
    others = (
        None if x is None else x.view(head.shape) for x in (logsumexp, entropies, predictions)
    )
    return TokenStats(log_prob.view(head.shape), *others)


def _restricted_to_mask(
    head: Head, tokens: Tokens, support: Tensor, wanted: Wanted, checks: ValueChecks
) -> tuple[Tensor | None, Outputs]:
    shard = head.shard
    shape, device = (*head.shape, shard.width), head.source.device
    check_tensor("support", support, (torch.bool,), shape=shape, device=device)
    unrestricted = ~shard.stack(support[..., : shard.columns].any(-1).reshape(-1)).any(0)
    mask = BoolMask(support, unrestricted, shard.first_id)
    restricted = SoftmaxTerm(plan_softmax(head, Wanted(), mask, passes=2), tokens.labels, mask=mask)
    plain = SoftmaxTerm(plan_softmax(head, wanted, passes=2), tokens.labels, wanted)
    (log_prob, *_), whole = evaluate(head, tokens, checks, [restricted, plain])
    return log_prob, whole
