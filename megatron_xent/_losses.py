"""Cross-entropy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_xent._arguments import check_choice, check_number
from megatron_xent._autograd import evaluate
from megatron_xent._blocks import NO_LABEL, Softmax, Wanted
from megatron_xent._head import make_head, shard_of
from megatron_xent._logits import LinearLogits, Logits, check_logits
from megatron_xent._plan import MIB
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent._tokens import REDUCTIONS, make_tokens
from megatron_xent._value_checks import ValueChecks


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
    return token_losses(
        logits,
        labels,
        loss_mask=loss_mask,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
    ).loss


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
    argmax: Tensor | None
    shard_max: Callable[[], tuple[Tensor, Tensor]]  # this rank's largest logit, and its column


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
) -> TokenLosses:
    """`cross_entropy`, with the predictions that Megatron's metrics read from the same pass."""
    check_logits("logits", logits)
    check_choice("reduction", reduction, REDUCTIONS)
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_number("z_loss", z_loss, 0)
    checks = ValueChecks(shard_of(logits))
    head = make_head(logits, checks)
    tokens = make_tokens(head, checks, labels, ignore_index, loss_mask)
    wanted = Wanted(argmax=argmax, total=label_smoothing > 0)
    term = SoftmaxTerm(plan_softmax(head, wanted), tokens.labels, wanted)
    ((log_prob, logsumexp, _, total, predictions, summary),) = evaluate(head, [term], checks)
    assert log_prob is not None and logsumexp is not None and summary is not None

    losses = 0 - log_prob  # unlike negation, leaves an ignored token +0
    if total is not None:
        uniform_loss = logsumexp - total / head.shard.vocab_size
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform_loss
    if z_loss:
        losses = losses + z_loss * logsumexp.square()

    backend, scale, first_id = head.backend, head.scale, head.shard.first_id

    def shard_max() -> tuple[Tensor, Tensor]:
        counted = tokens.labels.clamp(min=NO_LABEL)
        with torch.cuda.device_of(scale):
            softmax, results = backend.combine(summary[None], counted, scale, wanted)
        top, column = softmax[Softmax.TOP].to(scale.dtype), (results.argmax - first_id).clamp(min=0)
        return top.view(tokens.shape), column.view(tokens.shape)

    predictions = None if predictions is None else predictions.view(tokens.shape)
    return TokenLosses(tokens.reduce(losses, reduction), predictions, shard_max)


def describe_schedule(logits: LinearLogits, *, label_smoothing: float = 0.0) -> str:
    """The schedule and memory of `cross_entropy` on these logits, for a log."""
    head = make_head(logits, ValueChecks(shard_of(logits)))
    plan = plan_softmax(head, Wanted(total=label_smoothing > 0))
    return f"{plan} of a {head.budget / MIB:g} MiB budget"
