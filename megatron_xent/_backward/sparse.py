"""The two products of a G that has few entries in a row: a sample, or listed ids.

A sampled id takes 8 bytes until backward. inf and NaN reach the gradient through a sample too,
except from an id of probability 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.sparse import Entries

_GROUP = 256
_SUMMED_ROWS = 8192  # at a time, which bounds their copy in fp32


class SparseGradient(NamedTuple):
    """The gradient of the raw logits is `entries`, plus scale * constant in every column."""

    kernels: Kernels
    entries: Entries
    constant: Tensor | None = None  # [N]: label smoothing's
    rows: Tensor | None = None  # the tokens it covers, if not all
    may_wait: bool = False  # in the queue of deferred dW, whose limit counts softmaxes alone

    def write_hidden_product(self, out: Tensor, weight: Tensor) -> None:
        rank_one = None
        if self.constant is not None:
            rank_one = self.constant, _sum_of_rows(weight, self.constant.dtype)
        self.kernels.sparse_hidden_product(out, self.entries, weight, False, rank_one)

    def add_weight_product(
        self, out: Tensor | None, hidden: Tensor, add: bool, bias_out: Tensor | None = None
    ) -> None:
        """out (+)= G' X, and bias_out += the sums of G's columns."""
        shared_row, scale = None, self.entries.scale
        if self.constant is not None:
            assert scale is not None
            constant = (self.constant * scale).masked_fill_(scale == 0, 0)
            if bias_out is not None:
                bias_out += constant.sum()
            if out is not None:
                shared_row = self._weighted_sum(hidden, constant)
        self.kernels.sparse_weight_product(out, bias_out, self.entries, hidden, add, shared_row)

    def _weighted_sum(self, hidden: Tensor, weights: Tensor) -> Tensor:
        """Not a GEMV, since a token of weight 0 may have a NaN hidden state."""
        total = weights.new_zeros(hidden.shape[1])
        for rows in spans(len(hidden), _SUMMED_ROWS):
            scaled = weights.new_empty(hidden[rows].shape)
            self.kernels.scale_rows(hidden[rows], weights[rows], scaled)
            total += _sum_of_rows(scaled, scaled.dtype)
        return total

    def for_later(self) -> "SparseGradient":
        """With copies of the scale and the constant, which are rows of a larger table."""
        scale, constant = (
            x if x is None else x.clone() for x in (self.entries.scale, self.constant)
        )
        return self._replace(entries=self.entries._replace(scale=scale), constant=constant)

    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.entries, self.constant) if isinstance(x, Tensor)]


def _sum_of_rows(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """In two stages, since PyTorch takes up to 128 MiB to sum a tall matrix in one."""
    groups, rest = divmod(len(matrix), _GROUP)
    grouped = matrix[rest:].unflatten(0, (groups, _GROUP)).sum(1, dtype=dtype)
    return grouped.sum(0) + matrix[:rest].sum(0, dtype=dtype)
