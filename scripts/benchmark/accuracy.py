"""Errors of a cross-entropy head against fp64, on a few tokens so that it stays cheap."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from scripts.benchmark.inputs import Inputs

SAMPLE_TOKENS = 1024

# From inputs and a reduction, "mean" or "none", to the loss. One without per-token losses gives
# the mean for both.
Head = Callable[[Inputs, str], Tensor]


class Reference:
    """The first tokens of a batch, with its whole weight."""

    def __init__(self, inputs: Inputs) -> None:
        hidden = inputs.hidden.detach()[:SAMPLE_TOKENS].clone().requires_grad_()
        self._sample = Inputs(hidden, inputs.weight, inputs.labels[:SAMPLE_TOKENS])

    @cached_property
    def _exact(self) -> list[Tensor]:
        """Losses, dX and dW. Held as fp32, whose rounding is far below any bf16 head's error."""
        sample = self._sample
        hidden, weight = (it.detach().double() for it in (sample.hidden, sample.weight))
        exact = Inputs(hidden.requires_grad_(), weight.requires_grad_(), sample.labels)
        losses = torch.nn.functional.cross_entropy(
            hidden @ weight.T, exact.labels, reduction="none"
        )
        return [losses.detach(), *(grad.float() for grad in exact.gradients(losses.mean()))]

    def errors(self, head: Head) -> dict[str, float]:
        """The worst token's absolute error, and the gradients' errors relative to their norms."""
        exact_losses, *exact_grads = self._exact
        errors: dict[str, float] = {"error_tokens": len(exact_losses)}
        losses = head(self._sample, "none").detach()
        if losses.dim():
            errors["loss_error"] = (losses - exact_losses).abs().max().item()
        grads = self._sample.gradients(head(self._sample, "mean"))
        for name, grad, exact in zip(("dx_error", "dw_error"), grads, exact_grads, strict=True):
            errors[name] = ((grad - exact).norm() / exact.norm()).item()
        return errors
