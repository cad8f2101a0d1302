"""One pass over a slab of G takes its heavy entries out, and rounds the rest to e5m2 in place.

A block's rows have 2 * BLOCK bytes each. Their first halves receive the block in e5m2, for dX, and
their second halves its transpose, for dW. Padding becomes 0.
"""

from enum import IntEnum

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels import fp8
from megatron_xent.kernels.fp8 import SplitSlab
from megatron_xent.kernels.gpu.constants import INF, fields
from megatron_xent.kernels.gpu.fp8.packing import BLOCK, QUARTER, store_transposed, widened
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.sizes import round_up

_TAIL_LIMIT, _MOST_HEAVY = tl.constexpr(fp8.TAIL_LIMIT), tl.constexpr(fp8.MOST_HEAVY)
_NO_COLUMN = tl.constexpr(fp8.NO_COLUMN)
_GROUP = tl.constexpr(8)  # the adjacent entries that one thread loads
# Blocks add to a row's totals in fixed point, where unlike in floats the order doesn't matter.
_FIXED_POINT = tl.constexpr(2.0**24)


class _Total(IntEnum):
    """A row of the totals, which are of the scaled tail."""

    SUM = 0
    SIZE = 1  # the sum of magnitudes
    ROUNDED_SIZE = 2
    UNUSED = 3  # a tensor's dimensions are powers of two


_TOTAL, _TOTALS = fields(_Total), tl.constexpr(len(_Total))


@triton.jit
def _row_sums(groups: tl.tensor) -> tl.tensor:
    return tl.sum(groups.reshape(QUARTER, BLOCK), 1)


@triton.jit
def _interleaved(four: tl.tuple) -> tl.tensor:
    """Four vectors' first elements, then their second, and so on."""
    joined = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
    return joined.reshape(4 * four[0].shape[0])


@triton.jit
def _set_aside(
    entries: tl.tensor, is_flagged: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    counts: tl.tensor, firsts: tl.tensor, groups: tl.tensor,
) -> None:  # fmt: skip
    """Append each flagged group to its row's list, in whatever order the programs arrive."""
    places = tl.atomic_add(counts + rows, 1, is_flagged, sem="relaxed")
    fits, places = is_flagged & (places < _MOST_HEAVY), rows.to(tl.int64) * _MOST_HEAVY + places
    tl.store(firsts + places, columns, fits)
    at = groups + places[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    tl.store(at, entries, fits[:, None])


# Two programs of 16 warps on an SM come within a tenth of a copy's speed.
@kernel("slab", "row_stride", "groups", num_warps=16, maxnreg=64, **SAME_BITS)
def _split(
    slab: tl.tensor, row_stride: tl.tensor, inverses: tl.tensor, counts: tl.tensor,
    firsts: tl.tensor, groups: tl.tensor, totals: tl.tensor, N: tl.tensor, V: tl.tensor,
) -> None:  # fmt: skip
    """A program takes one block. It holds each quarter as [groups, _GROUP], a group a thread."""
    IN_ROW: tl.constexpr = BLOCK // _GROUP
    blocks = tl.cdiv(V, BLOCK)
    first_row, column = tl.program_id(0) // blocks * BLOCK, tl.program_id(0) % blocks * BLOCK
    numbers = tl.arange(0, QUARTER * IN_ROW)
    rows, starts = first_row + numbers // IN_ROW * 4, numbers % IN_ROW * _GROUP
    block = slab + rows.to(tl.int64)[:, None] * row_stride + column
    places = starts[:, None] + tl.arange(0, _GROUP)[None, :]

    entries: tl.tuple = ()
    factors: tl.tuple = ()
    for quarter in tl.static_range(4):
        inside = (rows + quarter < N) & (column + starts < V)
        entries += (tl.load(block + quarter * row_stride + places, inside[:, None], other=0.0),)
        inverse = tl.load(inverses + rows + quarter, rows + quarter < N, other=0.0)
        factors += (inverse[:, None] * _TAIL_LIMIT,)

    flags: tl.tuple = ()
    tails: tl.tuple = ()
    sums: tl.tuple = ()
    sizes: tl.tuple = ()
    rounded_sizes: tl.tuple = ()
    for quarter in tl.static_range(4):
        scaled = entries[quarter].to(tl.float32) * factors[quarter]
        flags += (tl.max(tl.abs(scaled), 1) >= _TAIL_LIMIT,)
        tail = tl.where(tl.abs(scaled) >= _TAIL_LIMIT, 0.0, scaled)
        tails += (tail.to(tl.float8e5),)
        sums += (_row_sums(tail),)
        sizes += (_row_sums(tl.abs(tail)),)
        rounded_sizes += (_row_sums(tl.abs(widened(tails[quarter]))),)

    by_row = _interleaved(sums), _interleaved(sizes), _interleaved(rounded_sizes)
    fixed = (_interleaved(by_row + by_row[:1]) * _FIXED_POINT).to(tl.int64)
    at = first_row.to(tl.int64) * _TOTALS + tl.arange(0, BLOCK * _TOTALS)
    tl.atomic_add(totals + at, fixed, at < N.to(tl.int64) * _TOTALS, sem="relaxed")
    for quarter in tl.static_range(4):
        row = rows + quarter
        _set_aside(entries[quarter], flags[quarter], row, column + starts, counts, firsts, groups)

    tl.debug_barrier()  # a thread overwrites what others load
    as_rows: tl.tuple = ()
    for quarter in tl.static_range(4):
        first_halves = (block + quarter * row_stride).to(tl.pointer_type(tl.float8e5))
        tl.store(first_halves + places, tails[quarter])
        as_rows += (tails[quarter].reshape(QUARTER, BLOCK),)
    second_halves = slab + first_row.to(tl.int64) * row_stride + column + BLOCK // 2
    store_transposed(second_halves, row_stride, as_rows, BLOCK)


@kernel("groups", num_warps=2, **SAME_BITS)
def _finish_split(
    thresholds: tl.tensor, inverses: tl.tensor, counts: tl.tensor, firsts: tl.tensor,
    groups: tl.tensor, totals: tl.tensor, units: tl.tensor, sums: tl.tensor, columns: tl.tensor,
    values: tl.tensor,
) -> None:  # fmt: skip
    """List a row's heavy entries by column, so that no later sum depends on timing."""
    row = tl.program_id(0).to(tl.int64)
    count, factor = tl.load(counts + row), tl.load(inverses + row) * _TAIL_LIMIT
    places, within = tl.arange(0, _MOST_HEAVY), tl.arange(0, _GROUP)[None, :]
    listed, start = places < count, row * _MOST_HEAVY
    first = tl.load(firsts + start + places, listed, other=0)
    at = groups + (start + places)[:, None] * _GROUP + within
    entries = tl.load(at, listed[:, None], other=0.0).to(tl.float32)
    is_heavy = tl.abs(entries * factor) >= _TAIL_LIMIT
    sizes, before = tl.sum(is_heavy.to(tl.int32), 1), tl.zeros_like(first)
    for other in range(tl.minimum(count, _MOST_HEAVY)):
        is_later = first > tl.load(firsts + start + other)
        before += tl.where(is_later, tl.sum(tl.where(places == other, sizes, 0)), 0)
    ranks = before[:, None] + tl.cumsum(is_heavy.to(tl.int32), 1) - 1
    fits, heavy = is_heavy & (ranks < _MOST_HEAVY), tl.sum(sizes)
    tl.store(columns + start + ranks, first[:, None] + within, fits)
    tl.store(values + start + ranks, entries, fits)
    tl.store(columns + start + places, _NO_COLUMN, places >= heavy)
    tl.store(values + start + places, 0.0, places >= heavy)

    totals += row * _TOTALS
    unit = tl.load(thresholds + row) * (1 / _TAIL_LIMIT)
    tl.store(sums + row, tl.load(totals + _TOTAL.SUM).to(tl.float32) * (1 / _FIXED_POINT) * unit)
    size = tl.load(totals + _TOTAL.SIZE).to(tl.float32)
    rounded_size = tl.load(totals + _TOTAL.ROUNDED_SIZE).to(tl.float32)
    unit *= tl.where(rounded_size != 0, size / rounded_size, 1.0)
    tl.store(units + row, tl.where(tl.maximum(count, heavy) > _MOST_HEAVY, INF * 0, unit))


def split_slab(slab: Tensor, thresholds: Tensor) -> SplitSlab:
    (rows, columns), memory = slab.shape, whole_blocks(slab)
    if columns % _GROUP.value:
        memory[:rows, columns : round_up(columns, _GROUP.value)] = 0
    inverses, lists = thresholds.reciprocal(), (rows, fp8.MOST_HEAVY)
    counts = slab.new_zeros(rows, dtype=torch.int32)
    totals = slab.new_zeros(rows, len(_Total), dtype=torch.int64)
    shared = inverses, counts, counts.new_empty(lists), slab.new_empty(*lists, _GROUP.value), totals
    _split(memory.numel() // fp8.BLOCK**2, memory, memory.stride(0), *shared, rows, columns)
    units, sums = torch.empty_like(thresholds), torch.empty_like(thresholds)
    split = SplitSlab(slab, units, sums, counts.new_empty(lists), thresholds.new_empty(lists))
    _finish_split(rows, thresholds, *shared, *split[1:])
    return split


def whole_blocks(slab: Tensor) -> Tensor:
    """With its padding. This raises if the slab's memory has none."""
    return slab.as_strided([round_up(size, fp8.BLOCK) for size in slab.shape], slab.stride())
