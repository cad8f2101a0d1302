"""A slab's two products, its heavy entries exact and its tail in FP8: see docs/design.md.

- The GEMM adds to an fp32 total every 128 terms, since the tensor cores' own accumulator truncates.
- The tail is in e5m2, which reaches 2e-12 of a row's sum. e4m3 would flush the entries of rare
  tokens to 0. The gradient's norm doesn't show that, but Adam amplifies it.
- Rows are rescaled, since rounding to nearest shrinks a tail by about 0.3%. In a row of equal
  entries, as under a zero head, all would round one way.
- What rounding takes from the tail is credited to the centre, so that must be near the likely ids.
- The split writes the tail in both layouts, since Hopper's FP8 MMAs can't transpose.

A row of dW in which no token is heavy is off by about 6%. dW loses its tail under upstream
gradients of 1e-30, and over 128 tied top logits at a temperature of 1e-20 give NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import LogitGradient
from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import scattered_rows
from megatron_xent.kernels.fp8 import HEAVY_SHARE, LEAST_TOP, NO_COLUMN, SplitSlab
from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.sparse import Entries

_SAMPLED, _FEWEST_ROWS = 512, 32
_NO_THRESHOLD = 2.0**126  # so high that a row has no heavy entry, and its tail rounds to 0


class Fp8Slab(NamedTuple):
    kernels: Kernels
    split: SplitSlab
    scale: Tensor
    centre: Tensor | None  # None if dX is not needed
    operand_columns: int

    def add_hidden_product(self, out: Tensor, weight: Tensor, add: bool) -> None:
        """out (+)= G W. A part common to W's rows would use up e4m3's few bits. So the tail meets
        W less the centre, and the centre meets the tail's exact sum."""
        kernels, split, centre = self.kernels, self.split, self.centre
        assert centre is not None
        lengths = (split.heavy_columns != NO_COLUMN).sum(1, dtype=torch.int32)
        heavy = Entries(split.heavy_columns, split.heavy_values, 0, lengths=lengths)
        kernels.sparse_hidden_product(out, heavy, weight, add, (split.sums, centre))
        for columns in spans(len(weight), self.operand_columns):
            operand = kernels.fp8_operand(weight[columns], centre, None)
            kernels.add_tail_hidden_product(out, split.tail[:, columns], split.units, operand)
            del operand  # the budget has room for one

    def add_weight_product(self, out: Tensor, hidden: Tensor, add: bool) -> None:
        """out (+)= G' (diag(scale) X)."""
        kernels, split = self.kernels, self.split
        operand = kernels.fp8_operand(hidden, None, self.scale * split.units)
        kernels.tail_weight_product(out, split.tail, operand, add)
        del operand
        heavy = Entries(split.heavy_columns, split.heavy_values, 0, self.scale)
        kernels.sparse_weight_product(out, None, heavy, hidden, True)

    def for_later(self) -> "Fp8Slab":
        """With what dW needs, and a copy of the scale, which is a row of a larger table."""
        return self._replace(scale=self.scale.clone(), centre=None)

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.split, self.scale


class Fp8Splitter:
    """Holds what all slabs of one gradient share."""

    def __init__(self, head: Head, gradient: LogitGradient, weight: Tensor) -> None:
        """`weight` is this rank's real rows."""
        assert gradient.mass is not None
        self._kernels, self._scale = head.kernels, gradient.scale
        self._operand_columns = gradient.plan.operand_columns
        is_idle = gradient.scale == 0
        thresholds = (gradient.mass / HEAVY_SHARE).clamp_(min=LEAST_TOP)
        self._thresholds = thresholds.masked_fill_(is_idle, _NO_THRESHOLD)
        self._centre = None
        if head.needed[0]:
            columns = (gradient.labels - head.shard.first_id).masked_fill_(is_idle, -1)
            self._centre = _centre(weight, columns)

    def __call__(self, slab: Tensor) -> Fp8Slab:
        """Overwrites the slab."""
        if ForcedFp8.current is not None:
            ForcedFp8.current.slabs += 1
        split = self._kernels.split_slab(slab, self._thresholds)
        return Fp8Slab(self._kernels, split, self._scale, self._centre, self._operand_columns)


def _centre(weight: Tensor, labels: Tensor) -> Tensor:
    """A mean of W's rows near those that the tail's mass is on: the rows of some tokens' labels.

    So that no outlier can dominate, each counts once, and evenly spaced rows make up for too few.
    """
    count, device = len(weight), weight.device
    wanted = labels[scattered_rows(_SAMPLED, len(labels), device)].sort().values
    rows = wanted.clamp(0, count - 1)
    is_used = rows == wanted
    is_used[1:] &= wanted[1:] != wanted[:-1]
    places = torch.arange(_FEWEST_ROWS, device=device)
    rows = torch.cat([rows, places * count // _FEWEST_ROWS])
    is_used = torch.cat([is_used, places >= is_used.sum()])
    return (weight[rows] * is_used[:, None]).sum(0, dtype=torch.float32) / is_used.sum()
