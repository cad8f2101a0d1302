"""Statistics of the main head's tokens, summed on the device and logged by Megatron."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_xent.mcore._labels import TokenLosses
from megatron_xent.patching import wrap_once


class _StepStats:
    """The sums are updated in place, so that a replayed CUDA graph adds to them too."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None  # of weights, hits, logsumexp and z-loss
        self._largest = torch.empty(0)
        self._group: Any = None

    @torch.no_grad()
    def add(
        self, losses: TokenLosses, labels: Tensor, mask: Tensor | None, z_loss: float, group: Any
    ) -> None:
        """Count each token as the loss does. `labels` and `mask` are [b, s]."""
        assert losses.argmax is not None
        labels, logsumexp = labels.t(), losses.logsumexp
        weights = (labels >= 0).double() if mask is None else (labels >= 0) * mask.t().double()
        is_ignored = weights == 0
        hits, z_losses = labels == losses.argmax, z_loss * logsumexp.square()
        values = torch.stack([torch.ones_like(weights), hits, logsumexp, z_losses])
        values.masked_fill_(is_ignored, 0)
        if self._sums is None:
            self._sums, self._largest = values.new_zeros(4), values.new_full((), -torch.inf)
        self._sums += (values * weights).flatten(1).sum(1)
        self._largest.clamp_(min=logsumexp.masked_fill(is_ignored, -torch.inf).max())
        self._group = group

    def take(self) -> dict[str, Tensor]:
        """The figures of all replicas since the last call, still on the device."""
        if self._sums is None:
            return {}
        if self._group is not None:
            dist.all_reduce(self._sums, group=self._group)
            dist.all_reduce(self._largest, dist.ReduceOp.MAX, self._group)
        figures = torch.cat([self._sums[1:] / self._sums[0], self._largest[None]])
        accuracy, mean, z_loss, largest = figures.masked_fill(self._sums[0] == 0, 0).float()
        self._sums.zero_()
        self._largest.fill_(-torch.inf)
        return {
            "token accuracy": accuracy,
            "mean logsumexp": mean,
            "max logsumexp": largest,
            "lm z-loss": z_loss,
        }


STEP_STATS = _StepStats()


def log_with_megatron() -> None:
    """Add the figures to the losses that Megatron's training loop logs after each step."""
    wrap_once(importlib.import_module("megatron.training.training"), "training_log", _log)


def _log(stock: Callable, loss_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    return stock({**loss_dict, **STEP_STATS.take()}, *args, **kwargs)
