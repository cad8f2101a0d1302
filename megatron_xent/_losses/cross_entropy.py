"""Cross-entropy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from megatron_xent._call.arguments import check_choice, check_fits_fp32, check_number
from megatron_xent._call.checks import ValueChecks, is_capturing
from megatron_xent._call.head import make_head, shard_of
from megatron_xent._call.logits import LinearLogits, Logits, check_logits
from megatron_xent._call.plan import MIB
from megatron_xent._call.tokens import REDUCTIONS, make_tokens
from megatron_xent._engine.run import evaluate, plan_stream
from megatron_xent._engine.skip import refuse_gradient_at
from megatron_xent._engine.stream import Forecast
from megatron_xent._losses.operator import DIFFERENTIABLE, call_traced
from megatron_xent._terms import Outputs
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.blocks import Rows, Wanted


def cross_entropy(
    logits: Logits,
    labels: Tensor,
    *,
    loss_mask: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of `logits` with `labels`, in fp32 and equal on all ranks.

    Args:
        labels: Global ids, in the logits' leading shape.
        loss_mask: A weight for each token's loss. Labels of weight-0 tokens are not checked.
        reduction: "none", "sum" or "mean". The mean divides by the summed weight of the tokens
            that are not ignored, and is 0 when there are none.
        label_smoothing: As in PyTorch, over the real vocabulary.
        z_loss: Adds z_loss * logsumexp ** 2 to each token's loss.
    """
    arguments: dict[str, Any] = dict(
        logits=logits,
        labels=labels,
        loss_mask=loss_mask,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )
    if is_dynamo_compiling():
        return call_traced("cross_entropy", DIFFERENTIABLE, arguments)[0]
    return token_losses(**arguments).loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    loss_mask: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    **logit_options: Any,
) -> Tensor:
    """`cross_entropy(LinearLogits(hidden, weight, **logit_options), labels, ...)`."""
    return cross_entropy(
        LinearLogits(hidden, weight, **logit_options),
        labels,
        loss_mask=loss_mask,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    )


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor
    logsumexp: Tensor
    argmax: Tensor | None = None
    shard_max: tuple[Tensor, Tensor] | None = None  # this rank's largest logit, and its column


@dataclass(frozen=True)
class MaskHint:
    """A mask that the caller is expected, but not bound, to multiply the losses by."""

    mask: Tensor
    # Given to stream from the mask. Called when the gradient turns out not to follow it.
    on_miss: Callable[[], None] | None
    # Given to skip masked tokens. Tells the user how to stop that, should one get a gradient.
    how_to_stop_skipping: str | None


def token_losses(
    logits: Logits,
    labels: Tensor,
    *,
    loss_mask: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    argmax: bool = False,
    shard_max: bool = False,
    hint: MaskHint | None = None,
    raises_early: bool = False,
    may_skip: bool = True,
) -> TokenLosses:
    """`cross_entropy`, with the predictions that Megatron's metrics read from the same pass.

    With `raises_early`, a bad label is an error here, and not only in backward. Without `may_skip`,
    ignored tokens stay in the GEMMs.
    """
    check_logits("logits", logits)
    check_choice("reduction", reduction, REDUCTIONS)
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_number("z_loss", z_loss, 0)
    checks = ValueChecks(shard_of(logits))
    head = make_head(logits, checks)
    if head.scale.dtype != torch.float64:
        check_fits_fp32("z_loss", z_loss)
    if is_capturing(head.source):
        hint = None  # both of its uses are checked on the host
    advice = None if hint is None else hint.how_to_stop_skipping
    if hint is not None:  # a copy, since the caller may change the mask before backward
        mask = hint.mask.to(head.scale.dtype, copy=True, memory_format=torch.contiguous_format)
        loss_mask = mask != 0 if advice else loss_mask
    tokens = make_tokens(head, checks, labels, ignore_index, loss_mask)
    count = checks.ask(tokens.count) if advice else None
    vocab_size = head.shard.vocab_size

    def loss_of(results: Outputs, rows: Rows | None = None) -> Tensor:
        log_prob, logsumexp, _, total, *_ = results
        assert log_prob is not None and logsumexp is not None
        losses = 0 - log_prob  # unlike negation, leaves an ignored token +0
        if total is not None:
            uniform_loss = logsumexp - total / vocab_size
            losses = (1 - label_smoothing) * losses + label_smoothing * uniform_loss
        return losses + z_loss * logsumexp.square() if z_loss else losses

    wanted = Wanted(argmax=argmax or shard_max, total=label_smoothing > 0, shard_max=shard_max)
    term = SoftmaxTerm(plan_softmax(head, wanted), tokens.labels, wanted)
    forecast = None
    if term.plan.recomputes:
        forecast = Forecast(loss_of, tokens.upstream(reduction))
        if hint is not None and hint.on_miss is not None:
            forecast = Forecast(loss_of, mask.view(-1), hint.on_miss)
    (results,) = evaluate(head, tokens, checks, [term], forecast, may_skip=may_skip)
    loss = tokens.reduce(loss_of(results), reduction)
    if raises_early:
        checks.raise_if_flagged()
    if hint and count and loss.requires_grad and count() < head.tokens:
        rule = f"must be 0, since its loss was skipped ({advice})"
        refuse_gradient_at(mask == 0, loss, checks, rule)
    found = (x.view(head.shape) for x in (results[1], *results[4:]) if x is not None)
    logsumexp, predictions = next(found), next(found, None)
    maxima = (next(found), next(found).clamp(min=0)) if shard_max else None
    return TokenLosses(loss, logsumexp, predictions, maxima)


def describe_schedule(
    logits: LinearLogits, *, label_smoothing: float = 0.0, knows_weights: bool = False
) -> str:
    """The schedule and memory of `cross_entropy` on all of these logits' tokens, for a log."""
    head = make_head(logits, ValueChecks(shard_of(logits)))
    plan = plan_softmax(head, Wanted(total=label_smoothing > 0))
    chosen = plan_stream(head, plan, head.needed, knows_weights) or plan
    return f"{chosen} of a {head.budget / MIB:g} MiB budget"
