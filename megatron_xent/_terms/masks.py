"""Restrictions of a softmax to some columns. Kernels read them as bits, one block at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Rows, as_rows, take_rows, within
from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.sizes import SLAB_STEP, round_up

# A row of bits covers whole tiles, so that a kernel needs no bounds check.
MASK_BYTES = SLAB_STEP // 8, SLAB_STEP


class BoolMask(NamedTuple):
    allowed: Tensor  # [..., this rank's columns], as the caller gave it
    unrestricted: Tensor  # [N]: rows that allow everything
    first_id: int
    rows: Rows | None = None  # which of those N tokens the blocks hold, if not all

    def pick(self, rows: Rows) -> "BoolMask":
        return self._replace(rows=within(self.rows, rows))

    def bits(self, kernels: Kernels, rows: slice, block: Block) -> Tensor:
        start, own, bits = block.first_id - self.first_id, within(self.rows, rows), _new_bits(block)
        allowed, order = take_rows(*as_rows(self.allowed), own)
        columns = slice(start, start + block.shape[1])
        kernels.pack_bits(allowed[:, columns], order, self.unrestricted[own], bits)
        return bits


class ListMask(NamedTuple):
    """Row i allows `ids[starts[i]:stops[i]]`."""

    ids: Tensor
    starts: Tensor
    stops: Tensor

    def pick(self, rows: Rows) -> "ListMask":
        return self._replace(starts=self.starts[rows], stops=self.stops[rows])

    def bits(self, kernels: Kernels, rows: slice, block: Block) -> Tensor:
        bits, lists = _new_bits(block), (self.ids, self.starts[rows], self.stops[rows])
        kernels.mark_bits(*lists, block.first_id, block.shape[1], bits)
        return bits


class UnlistedMask(NamedTuple):
    """Each row allows everything but its [N, K] ids."""

    ids: Tensor

    def pick(self, rows: Rows) -> "UnlistedMask":
        return UnlistedMask(self.ids[rows])

    def bits(self, kernels: Kernels, rows: slice, block: Block) -> Tensor:
        bits = _new_bits(block)
        kernels.mark_unlisted(self.ids[rows], block.first_id, block.shape[1], bits)
        return bits


Mask = BoolMask | ListMask | UnlistedMask


def _new_bits(block: Block) -> Tensor:
    rows, columns = block.shape
    return block.scale.new_empty(rows, round_up(columns, SLAB_STEP) // 32, dtype=torch.int32)
