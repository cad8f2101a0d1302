"""Cross-entropy."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_xent._engine.keep import keep
from megatron_xent._engine.run import run
from megatron_xent._engine.stream import Guess, loss_forecast
from megatron_xent._inputs.agreement import Shared
from megatron_xent._inputs.arguments import (
    check_choice,
    check_fits_fp32,
    check_number,
    once_for_each_value,
)
from megatron_xent._inputs.logits import LinearLogits, Logits, check_logits, per_token_input
from megatron_xent._inputs.tokens import REDUCTIONS, Tokens, count_tokens
from megatron_xent._lazy.tensor import LazyLogits
from megatron_xent._losses.operator import DIFFERENTIABLE, Output, compilable
from megatron_xent._losses.reduction import reduced
from megatron_xent._plan.fp8_offer import fp8_offer
from megatron_xent._plan.head import Head, make_head
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.tables import Results, Wanted


@compilable(lambda arguments: [Output(DIFFERENTIABLE)], lambda loss: loss)
def cross_entropy(
    logits: Logits | LazyLogits,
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
    logits = check_logits("logits", logits)
    in_fp32 = per_token_input(logits).dtype != torch.float64
    wanted = _wanted(reduction, label_smoothing, z_loss, in_fp32)
    if labels is None:
        raise TypeError("labels must be a tensor, got NoneType")
    shared = partial(_shared, reduction, wanted)
    tokens = count_tokens(logits, labels, ignore_index, loss_mask, shared=shared)
    return run_cross_entropy(make_head(logits, tokens), tokens, wanted, reduction)[0]


@once_for_each_value
def _wanted(reduction: str, label_smoothing: float, z_loss: float, in_fp32: bool) -> Wanted:
    check_choice("reduction", reduction, REDUCTIONS)
    check_terms(label_smoothing, z_loss, in_fp32)
    return Wanted(loss=True, label_smoothing=float(label_smoothing), z_loss=float(z_loss))


def check_terms(label_smoothing: float, z_loss: float, in_fp32: bool) -> None:
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_number("z_loss", z_loss, 0)
    if z_loss and in_fp32:
        check_fits_fp32("z_loss", z_loss)


def _shared(reduction: str, wanted: Wanted) -> Shared:
    terms = {"label_smoothing": wanted.label_smoothing, "z_loss": wanted.z_loss}
    return Shared(options={"reduction": reduction, **terms})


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


def run_cross_entropy(
    head: Head,
    tokens: Tokens,
    wanted: Wanted,
    reduction: str,
    guess: Guess | None = None,
) -> tuple[Tensor, Results]:
    """The loss, and what else the same pass gave. `guess` is for an unreduced loss."""
    results = keep(head, tokens, wanted, reduction)
    is_reduced = results is not None and reduction != "none"
    if results is None:
        plan = plan_softmax(head, wanted, fp8=fp8_offer(head))
        forecast = loss_forecast(plan, tokens, reduction, guess)
        (results,) = run(head, tokens, [SoftmaxTerm(plan, tokens.labels, wanted)], forecast)
    assert results.loss is not None
    loss = results.loss if is_reduced else reduced(head, tokens, reduction, results.loss)[0]
    return loss, results
