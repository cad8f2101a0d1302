"""Labels, token weights and the reduction over tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_xent._arguments import (
    FLOATS,
    INTEGERS,
    check_integer,
    check_no_gradient,
    check_tensor,
)
from megatron_xent._blocks import BAD, IGNORED, NO_LABEL
from megatron_xent._head import Head
from megatron_xent._value_checks import ValueChecks

REDUCTIONS = ("none", "sum", "mean")


@dataclass(frozen=True)
class Tokens:
    labels: Tensor  # [N] int64: a global id, NO_LABEL, IGNORED or BAD
    weights: Tensor | None
    shape: tuple[int, ...]

    @property
    def counted(self) -> Tensor:
        return self.labels != IGNORED

    def spoiled(self, bad: Tensor) -> "Tokens":
        """The same tokens, with NaN results for the counted ones among `bad`."""
        return replace(self, labels=self.labels.masked_fill(bad & self.counted, BAD))

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        """Weight and reduce `losses`, which are 0 for ignored tokens."""
        if self.weights is not None:
            losses = losses * self.weights
        if reduction == "none":
            return losses.view(self.shape)
        if reduction == "sum":
            return losses.sum()
        if self.weights is None:
            return losses.sum() / self.counted.sum().clamp(min=1)
        weight = self.weights.where(self.counted, 0).sum()
        return losses.sum() / weight.masked_fill(weight == 0, torch.inf)


def make_tokens(
    head: Head,
    checks: ValueChecks,
    labels: Tensor | None,
    ignore_index: int,
    loss_mask: Tensor | None = None,
) -> Tokens:
    shape, device, vocab_size = head.shape, head.source.device, head.shard.vocab_size
    check_integer("ignore_index", ignore_index)
    weights = ignored = None
    if loss_mask is not None:
        dtypes = (torch.bool, *FLOATS, *INTEGERS)
        check_tensor("loss_mask", loss_mask, dtypes, shape=shape, device=device)
        check_no_gradient("loss_mask", loss_mask)
        weights = loss_mask.to(head.scale.dtype)
        ignored, weights = weights == 0, weights.reshape(-1)

    if labels is None:
        ids = torch.full(shape, NO_LABEL, device=device)
    else:
        check_tensor("labels", labels, INTEGERS, shape=shape, device=device)
        labels = labels.long()
        ignored = labels == ignore_index if ignored is None else ignored | (labels == ignore_index)
        ids = labels.masked_fill(labels.clamp(0, vocab_size - 1) != labels, BAD)
    if ignored is not None:
        ids.masked_fill_(ignored, IGNORED)
    if labels is not None:
        rule = f"must be in [0, {vocab_size}) or equal ignore_index ({ignore_index})"
        checks.add("labels", rule, labels, ids == BAD)
    return Tokens(ids.contiguous().view(-1), weights, shape)
