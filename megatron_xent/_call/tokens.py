"""Labels, token weights and the reduction over tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_xent._call.arguments import (
    FLOATS,
    INTEGERS,
    check_integer,
    check_no_gradient,
    check_tensor,
)
from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.head import Head
from megatron_xent.kernels.blocks import BAD, IGNORED, NO_LABEL

REDUCTIONS = ("none", "sum", "mean")
_MASK_DTYPES = (torch.bool, *FLOATS, *INTEGERS)


@dataclass(frozen=True)
class Tokens:
    labels: Tensor  # [N] int64: a global id, NO_LABEL, IGNORED or BAD
    weights: Tensor | None
    mean_factor: Tensor  # 1 over the summed weight of the counted tokens, or 0 if there is none
    count: Tensor  # of the tokens that are not ignored
    shape: tuple[int, ...]

    @property
    def counted(self) -> Tensor:
        return self.labels != IGNORED

    def spoiled(self, bad: Tensor) -> "Tokens":
        """The same tokens, with NaN results for the counted ones among `bad`."""
        return replace(self, labels=self.labels.masked_fill(bad & self.counted, BAD))

    def upstream(self, reduction: str) -> Tensor | None:
        """Each token's share of the reduced loss. None where that is up to the caller."""
        if reduction == "none":
            return None
        factor = self.mean_factor if reduction == "mean" else torch.ones_like(self.mean_factor)
        return factor.expand(len(self.labels)) if self.weights is None else self.weights * factor

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        """Weight and reduce `losses`, which are 0 for ignored tokens."""
        if self.weights is not None:
            losses = losses * self.weights
        if reduction == "none":
            return losses.view(self.shape)
        if reduction == "sum":
            return losses.sum()
        return losses.sum() * self.mean_factor


def make_tokens(
    head: Head,
    checks: ValueChecks,
    labels: Tensor,
    ignore_index: int,
    loss_mask: Tensor | None = None,
) -> Tokens:
    shape, device, vocab_size = head.shape, head.source.device, head.shard.vocab_size
    check_tensor("labels", labels, INTEGERS, shape=shape, device=device)
    check_integer("ignore_index", ignore_index)
    weights = None
    if loss_mask is not None:
        check_tensor("loss_mask", loss_mask, _MASK_DTYPES, shape=shape, device=device)
        check_no_gradient("loss_mask", loss_mask)
        weights = (
            loss_mask.to(head.scale.dtype, copy=loss_mask.is_inference()).contiguous().view(-1)
        )
    with torch.cuda.device_of(labels):
        ids, any_bad, count, mean_factor = head.backend.read_labels(
            labels.contiguous().view(-1), weights, int(ignore_index), vocab_size, head.scale
        )
    rule = f"must be in [0, {vocab_size}) or equal ignore_index ({ignore_index})"
    checks.add_flag("labels", rule, labels, lambda: ids.view(shape) == BAD, any_bad)
    return Tokens(ids, weights, mean_factor, count, shape)


def make_unlabelled_tokens(head: Head, loss_mask: Tensor | None) -> Tokens:
    zeros = head.scale.new_zeros(head.shape, dtype=torch.int64)
    tokens = make_tokens(head, ValueChecks(head.shard), zeros, -1, loss_mask)
    return replace(tokens, labels=tokens.labels.clamp(max=NO_LABEL))
