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
from megatron_xent.kernels.gpu.constants import fields
from megatron_xent.kernels.gpu.fp8.packing import BLOCK, QUARTER, store_transposed, widened
from megatron_xent.kernels.gpu.instructions import barrier_in_pipeline
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.sizes import ceil_div, round_up

_TAIL_LIMIT, _MOST_HEAVY = tl.constexpr(fp8.TAIL_LIMIT), tl.constexpr(fp8.MOST_HEAVY)
_NO_COLUMN = tl.constexpr(fp8.NO_COLUMN)
_GROUP = tl.constexpr(8)  # the adjacent entries that one thread loads
_IN_ROW = tl.constexpr(fp8.BLOCK // _GROUP.value)
_SPAN = 4096
# Programs add to a row's totals in fixed point, where unlike in floats the order doesn't matter.
_FIXED_POINT = tl.constexpr(2.0**24)


class _Total(IntEnum):
    """A row of the totals, which are of the scaled tail."""

    SUM = 0
    SIZE = 1  # the sum of magnitudes
    ROUNDED_SIZE = 2
    UNUSED = 3  # a tensor's dimensions are powers of two


_TOTAL, _TOTALS = fields(_Total), tl.constexpr(len(_Total))


@triton.jit
def _interleaved(four: tl.tuple) -> tl.tensor:
    """Four vectors' first elements, then their second, and so on."""
    joined = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
    return joined.reshape(4 * four[0].shape[0])


@triton.jit
def _set_aside(
    entries: tl.tensor, is_flagged: tl.tensor, rows: tl.tensor, columns: tl.tensor, lists: tl.tuple
) -> None:
    """Append each flagged group to its row's list, in whatever order the programs arrive."""
    counts, firsts, groups = lists
    places = tl.atomic_add(counts + rows, 1, is_flagged, sem="relaxed")
    fits, places = is_flagged & (places < _MOST_HEAVY), rows.to(tl.int64) * _MOST_HEAVY + places
    tl.store(firsts + places, columns, fits)
    at = groups + places[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    tl.store(at, entries, fits[:, None])


@triton.jit
def _round_quarter(
    entries: tl.tensor, factors: tl.tensor, totals: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """The tail in e5m2, which groups have a heavy entry, and each group's totals so far."""
    scaled = entries.to(tl.float32) * factors[:, None]
    tail = tl.where(tl.abs(scaled) >= _TAIL_LIMIT, 0.0, scaled)
    rounded = tail.to(tl.float8e5)
    totals = (
        totals[_TOTAL.SUM] + tl.sum(tail, 1),
        totals[_TOTAL.SIZE] + tl.sum(tl.abs(tail), 1),
        totals[_TOTAL.ROUNDED_SIZE] + tl.sum(tl.abs(widened(rounded)), 1),
    )
    return rounded, tl.max(tl.abs(scaled), 1) >= _TAIL_LIMIT, totals


@triton.jit
def _add_totals(totals: tl.tensor, rows_inside: tl.tensor, of_groups: tl.tuple) -> None:
    """`of_groups` has the first quarter's three, then the second's, and so on."""
    of_rows: tl.tuple = ()
    for field in tl.static_range(3):
        quarters: tl.tuple = ()
        for quarter in tl.static_range(4):
            quarters += (tl.sum(of_groups[3 * quarter + field].reshape(QUARTER, _IN_ROW), 1),)
        of_rows += (_interleaved(quarters),)
    of_rows += of_rows[:1]  # for UNUSED
    fixed = (_interleaved(of_rows) * _FIXED_POINT).to(tl.int64)
    places = tl.arange(0, BLOCK * _TOTALS)
    tl.atomic_add(totals + places, fixed, places // _TOTALS < rows_inside, sem="relaxed")


@kernel("slab", "row_stride", "groups", num_warps=16, **SAME_BITS)
def _split(
    slab: tl.tensor, row_stride: tl.tensor, inverses: tl.tensor, counts: tl.tensor,
    firsts: tl.tensor, groups: tl.tensor, totals: tl.tensor, N: tl.tensor, V: tl.tensor,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a row of blocks, SPAN columns long, and loads three blocks ahead.

    It holds each quarter of a block as [groups, _GROUP], one group a thread.
    """
    spans = tl.cdiv(V, SPAN)
    first_row, first = tl.program_id(0) // spans * BLOCK, tl.program_id(0) % spans * SPAN
    numbers = tl.arange(0, QUARTER * _IN_ROW)
    rows, starts = first_row + numbers // _IN_ROW * 4, numbers % _IN_ROW * _GROUP
    row_starts = slab + rows.to(tl.int64)[:, None] * row_stride
    places = starts[:, None] + tl.arange(0, _GROUP)[None, :]
    factors: tl.tuple = ()
    for quarter in tl.static_range(4):
        inverse = tl.load(inverses + rows + quarter, rows + quarter < N, other=0.0)
        factors += (inverse * _TAIL_LIMIT,)
    of_groups: tl.tuple = (tl.zeros(numbers.shape, tl.float32),) * 12

    for column in tl.range(first, tl.minimum(first + SPAN, V), BLOCK, num_stages=4):
        entries: tl.tuple = ()
        for quarter in tl.static_range(4):
            inside = (rows + quarter < N) & (column + starts < V)
            at = row_starts + column + quarter * row_stride + places
            entries += (tl.load(at, inside[:, None], other=0.0),)
        tails: tl.tuple = ()
        flags: tl.tuple = ()
        updated: tl.tuple = ()
        for quarter in tl.static_range(4):
            so_far = of_groups[3 * quarter : 3 * quarter + 3]
            tail, flag, so_far = _round_quarter(entries[quarter], factors[quarter], so_far)
            tails, flags, updated = tails + (tail,), flags + (flag,), updated + so_far
        of_groups = updated

        barrier_in_pipeline()  # a thread overwrites what others load
        as_rows: tl.tuple = ()
        for quarter in tl.static_range(4):
            first_halves = row_starts + column + quarter * row_stride
            tl.store(first_halves.to(tl.pointer_type(tl.float8e5)) + places, tails[quarter])
            as_rows += (tails[quarter].reshape(QUARTER, BLOCK),)
        second_halves = slab + first_row.to(tl.int64) * row_stride + column + BLOCK // 2
        store_transposed(second_halves, row_stride, as_rows, BLOCK)
        # Last, so that no other warp waits while an atomic is on its way.
        for quarter in tl.static_range(4):
            row, lists = rows + quarter, (counts, firsts, groups)
            _set_aside(entries[quarter], flags[quarter], row, column + starts, lists)

    _add_totals(totals + first_row.to(tl.int64) * _TOTALS, N - first_row, of_groups)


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
    overflows = tl.maximum(count, heavy) > _MOST_HEAVY
    tl.store(units + row, tl.where(overflows, float("nan"), unit))


def split_slab(slab: Tensor, thresholds: Tensor) -> SplitSlab:
    (rows, columns), memory = slab.shape, whole_blocks(slab)
    if columns % _GROUP.value:
        memory[:rows, columns : round_up(columns, _GROUP.value)] = 0
    inverses, lists = thresholds.reciprocal(), (rows, fp8.MOST_HEAVY)
    counts = slab.new_zeros(rows, dtype=torch.int32)
    totals = slab.new_zeros(rows, len(_Total), dtype=torch.int64)
    shared = inverses, counts, counts.new_empty(lists), slab.new_empty(*lists, _GROUP.value), totals
    programs = ceil_div(rows, fp8.BLOCK) * ceil_div(columns, _SPAN)
    _split(programs, memory, memory.stride(0), *shared, rows, columns, _SPAN)
    units, sums = torch.empty_like(thresholds), torch.empty_like(thresholds)
    heavy_columns, heavy_values = counts.new_empty(lists), thresholds.new_empty(lists)
    _finish_split(rows, thresholds, *shared, units, sums, heavy_columns, heavy_values)
    return SplitSlab(slab, units, sums, heavy_columns, heavy_values)


def whole_blocks(slab: Tensor) -> Tensor:
    """With its padding. This raises if the slab's memory has none."""
    return slab.as_strided([round_up(size, fp8.BLOCK) for size in slab.shape], slab.stride())
