"""Draws entries from each row of a slab, and reads only the tiles that its points fall into."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels import sparse
from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.constants import INF, fields
from megatron_xent.kernels.gpu.forward.tile_statistics import rows_to_compute
from megatron_xent.kernels.gpu.gemm import aligned_rows
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.logit_tiles import label_columns, row_and_start
from megatron_xent.kernels.gpu.operands import add_slots
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.sparse import Sample

DRAW, NO_ID = fields(sparse.Draw), tl.constexpr(sparse.NO_ID)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, sparse.HASH_FACTORS)
_HASH_STRIDE = tl.constexpr(sparse.HASH_STRIDE)
_GROUP = tl.constexpr(16)  # a point finds its group of so many columns, and then its column
_BELOW_ONE = tl.constexpr(1 - 2.0**-23)
_SUMMED_TILES, _ROWS, _TILES, _DEPTH, _POINTS, _SETTLED = 16, 8, 128, 512, 16, 128


class Tiles(NamedTuple):
    """What is known of each tile of a slab's rows, as [tiles, N]."""

    tops: Tensor  # ordered as the tiles' largest magnitudes are
    masses: Tensor  # the sums of magnitudes
    sums: Tensor | None = None  # given if entries have signs


def draw_bytes(weight: Tensor) -> tuple[int, int]:
    """`Tiles` in fp32, and the tiles' ends in fp64."""
    return 20, tile_table.gemm_tile(weight).columns


@triton.jit
def _load_entries(
    row: tl.tensor, columns: tl.tensor, is_wanted: tl.tensor, V: tl.tensor
) -> tl.tensor:
    """In 16-byte pieces whatever V is: a slab's rows end in zeros up to a multiple of 8."""
    inside = is_wanted & (columns < tl.cdiv(V, 8) * 8)
    return tl.load(row + columns, inside, other=0.0).to(tl.float32)


@kernel("slab", "row_stride", **SAME_BITS)
def _sum_tiles(
    slab: tl.tensor,
    row_stride: tl.tensor,
    tops: tl.tensor,
    masses: tl.tensor,
    sums: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BT: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, start = row_and_start(V, BT * BN)
    tiles = start // BN + tl.arange(0, BT)
    columns, inside = tiles[:, None] * BN + tl.arange(0, BN)[None, :], tiles * BN < V
    entries = _load_entries(slab + row * row_stride, columns, inside[:, None], V)
    at = tiles.to(tl.int64) * N + row
    tl.store(tops + at, tl.max(tl.abs(entries), 1), inside)
    tl.store(masses + at, tl.sum(tl.abs(entries), 1), inside)
    tl.store(sums + at, tl.sum(entries, 1), inside)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * _FIRST_FACTOR
    words = (words ^ words >> 13) * _SECOND_FACTOR
    return words ^ words >> 16


@triton.jit
def _bits(numbers: tl.tensor) -> tl.tensor:
    return numbers.to(tl.float32).to(tl.uint32, bitcast=True)


@triton.jit
def _hash_rows(rows: tl.tensor, inside: tl.tensor, H: tl.tensor, BH: tl.constexpr) -> tl.tensor:
    """`rows` points to each one's start."""
    hashes = tl.zeros(rows.shape, tl.uint32)
    for start in range(0, H, BH):
        depths = start + tl.arange(0, BH)[None, :]
        numbers = tl.load(rows[:, None] + depths, inside[:, None] & (depths < H), other=0.0)
        words = _mix(_bits(numbers) + depths.to(tl.uint32) * _HASH_STRIDE)
        hashes += tl.sum(tl.where(depths < H, words, 0), 1).to(tl.uint32)
    return hashes


@triton.jit
def _take_largest(
    rows: tl.tensor,
    tops: tl.tensor,
    is_wanted: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BT: tl.constexpr,
    BN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Zero each row's largest entry. Returns its column, its value and its tile's remaining mass.

    `rows` and `tops` point to each row's first.
    """
    best, tile = tl.full(rows.shape, -INF, tl.float32), tl.zeros(rows.shape, tl.int32)
    for start in range(0, tl.cdiv(V, BN), BT):
        tiles = start + tl.arange(0, BT)[:, None]
        present = (tiles * BN < V) & is_wanted[None, :]
        own = tl.load(tops[None, :] + tiles.to(tl.int64) * N, present, other=-INF)
        top = tl.max(own, 0)
        tile = tl.where(top > best, tl.min(tl.where(own == top[None, :], tiles, V), 0), tile)
        best = tl.where(top > best, top, best)
    places = tl.arange(0, BN)[None, :]
    entries = _load_entries(rows[:, None], tile[:, None] * BN + places, is_wanted[:, None], V)
    sizes = tl.abs(entries)
    largest = tl.max(sizes, 1)
    place = tl.min(tl.where(sizes == largest[:, None], places, BN), 1)
    place = tl.where(largest > 0, place, 0)  # among NaNs, the largest could be the padding's 0
    is_it = places == place[:, None]
    value, rest = tl.sum(tl.where(is_it, entries, 0.0), 1), tl.sum(tl.where(is_it, 0.0, sizes), 1)
    tl.store(rows + tile * BN + place, 0.0, is_wanted)
    return tile * BN + place, value, rest


@kernel("slab", "row_stride", "x", "x_stride", "H", **SAME_BITS)
def _lay_out(
    slab: tl.tensor,
    row_stride: tl.tensor,
    ends: tl.tensor,
    draws: tl.tensor,
    draws_stride: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    census: tl.tensor,
    obeys: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    K: tl.tensor,
    BN: tl.constexpr,
    tops: tl.tensor,
    masses: tl.tensor,
    sums: tl.tensor,
    labels: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    H: tl.tensor,
    BM: tl.constexpr,
    BT: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    """Each row's balancing id, its `Draw` table, and where each of its tiles ends on its mass.

    The ends are in fp64, or the points could not tell the ids of a light tile apart.
    """
    N, count = rows_to_compute(N, census, obeys), tl.cdiv(V, BN)
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    inside, balancing = rows < N, label_columns(labels, rows, N, first_id, V)
    lacks_label = inside & (balancing < 0)
    largest, rest = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)
    if tl.max(lacks_label.to(tl.int32)) > 0:
        starts = slab + rows * row_stride
        column, largest, rest = _take_largest(starts, tops + rows, lacks_label, N, V, BT, BN)
        balancing = tl.where(lacks_label, column, balancing)
    lightened = tl.where(lacks_label, balancing // BN, -1)

    mass, total = tl.zeros((BM,), tl.float64), tl.zeros((BM,), tl.float64)
    for start in range(0, count, BT):
        tiles = start + tl.arange(0, BT)[:, None]
        at, present = tiles.to(tl.int64) * N + rows[None, :], (tiles < count) & inside[None, :]
        own = tl.load(masses + at, present, other=0.0)
        signed = own if sums is None else tl.load(sums + at, present, other=0.0)
        total += tl.sum(signed.to(tl.float64), 0)
        own = tl.where(tiles == lightened[None, :], rest[None, :], own).to(tl.float64)
        tl.store(ends + rows[None, :] * count + tiles, mass[None, :] + tl.cumsum(own, 0), present)
        mass += tl.sum(own, 0)
    # A row that is not finite has an E of 0, but needs some id for its NaN to reach dW.
    is_empty = lacks_label & (largest == 0) & (tl.abs(total) < INF)
    tl.store(ids + rows * (K + 1), tl.where(is_empty, NO_ID, balancing + first_id), inside)
    tl.store(values + rows * (K + 1), largest, inside)

    # The row's own bits are its seed: there is no state, and its place in the batch has no say.
    seeds = _hash_rows(x + rows * x_stride, inside, H, BH)
    seeds = _mix(seeds + tl.load(labels + rows, inside, other=0).to(tl.uint32))
    seeds = _mix(_mix(seeds + first_id.to(tl.uint32)) + _bits(mass))
    offset, thinning = _mix(seeds).to(tl.float64), _mix(seeds + _HASH_STRIDE).to(tl.float64)
    stride = draws_stride.to(tl.int64)
    tl.store(draws + DRAW.OFFSET * stride + rows, offset * 2.0**-32, inside)
    tl.store(draws + DRAW.THINNING * stride + rows, thinning * 2.0**-32, inside)
    tl.store(draws + DRAW.STEP * stride + rows, mass / K, inside)
    tl.store(draws + DRAW.SUM * stride + rows, total, inside)


@triton.jit
def _place_among(sizes: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of its `sizes` each point falls into, at this share of their sum, and how far in."""
    ends, places = tl.cumsum(sizes, 1), tl.arange(0, sizes.shape[1])[None, :]
    point = tl.minimum(tl.maximum(share, 0.0), _BELOW_ONE) * tl.max(ends, 1)
    is_before = ends <= point[:, None]
    place = tl.minimum(tl.sum(is_before.to(tl.int32), 1), sizes.shape[1] - 1)
    own = tl.sum(tl.where(places == place[:, None], sizes, 0.0), 1)
    return place, (point - tl.max(tl.where(is_before, ends, 0.0), 1)) / own


@kernel("slab", "row_stride", num_warps=1, **SAME_BITS)
def _pick(
    slab: tl.tensor,
    row_stride: tl.tensor,
    ends: tl.tensor,
    draws: tl.tensor,
    draws_stride: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    census: tl.tensor,
    obeys: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    K: tl.tensor,
    BN: tl.constexpr,
    longest_jump: tl.tensor,
    BK: tl.constexpr,
) -> None:
    """The entry under each point: its tile by bisection, then its group, then its column."""
    row, start = row_and_start(K, BK)
    if row >= rows_to_compute(N, census, obeys):
        return
    points, count, stride = start + tl.arange(0, BK), tl.cdiv(V, BN), draws_stride.to(tl.int64)
    is_wanted, offset = points < K, tl.load(draws + DRAW.OFFSET * stride + row)
    reach = (points + offset) * tl.load(draws + DRAW.STEP * stride + row)

    ends += row * count
    tiles, jump = tl.zeros((BK,), tl.int32), longest_jump
    while jump > 0:
        is_inside = is_wanted & (tiles + jump < count)
        is_past = is_inside & (tl.load(ends + tiles + jump - 1, is_inside, other=0.0) <= reach)
        tiles += tl.where(is_past, jump, 0)
        jump //= 2
    low = tl.load(ends + tiles - 1, tiles > 0, other=0.0)
    share = (reach - low).to(tl.float32) / (tl.load(ends + tiles) - low).to(tl.float32)

    slab += row * row_stride
    lanes, firsts = tl.arange(0, _GROUP), tiles * BN
    in_tile = tl.arange(0, BN // _GROUP)[None, :, None] * _GROUP + lanes[None, None, :]
    entries = _load_entries(slab, firsts[:, None, None] + in_tile, is_wanted[:, None, None], V)
    group, share = _place_among(tl.sum(tl.abs(entries), 2), share)
    firsts += group * _GROUP
    members = _load_entries(slab, firsts[:, None] + lanes[None, :], is_wanted[:, None], V)
    place, _ = _place_among(tl.abs(members), share)
    value = tl.sum(tl.where(lanes[None, :] == place[:, None], members, 0.0), 1)

    at = row * (K + 1) + 1 + points
    tl.store(ids + at, tl.where(tl.abs(value) > 0, first_id + firsts + place, NO_ID), is_wanted)
    tl.store(values + at, value, is_wanted)


def draw(block: Product, labels: Tensor, slab: Tensor, sample: Sample) -> None:
    (rows, columns), width = slab.shape, tile_table.gemm_tile(block.weight).columns
    if columns % 8:
        slab.as_strided(
            (rows, -columns % 8), slab.stride(), slab.storage_offset() + columns
        ).zero_()
    tiles = Tiles(*block.scale.new_empty(3, ceil_div(columns, width), rows))
    pieces = rows * ceil_div(columns, _SUMMED_TILES * width)
    _sum_tiles(pieces, slab, slab.stride(0), *tiles, rows, columns, _SUMMED_TILES, width)
    draw_from_tiles(block, labels, slab, sample, tiles, (labels, 0))
    add_slots(slab, block.first_id, sample.ids[:, :1], sample.values[:, :1], None)  # put them back


def draw_from_tiles(
    block: Product,
    labels: Tensor,
    slab: Tensor,
    sample: Sample,
    tiles: Tiles,
    gate: tuple[Tensor, int],
) -> None:
    """It takes each row's balancing entry out of the slab, and leaves it first in the sample."""
    (rows, columns), hidden, draws = slab.shape, aligned_rows(block.hidden), sample.draws
    count, points = tiles.masses.shape[0], sample.ids.shape[1] - 1
    shared = slab, slab.stride(0), draws.new_empty(rows, count), draws, draws.stride(0)
    sizes = rows, columns, points, tile_table.gemm_tile(block.weight).columns
    both = *shared, block.first_id, sample.ids, sample.values, *gate, *sizes
    seeds = labels, hidden, hidden.stride(0), hidden.shape[1]
    _lay_out(ceil_div(rows, _ROWS), *both, *tiles, *seeds, _ROWS, _TILES, _DEPTH)
    programs, longest_jump = rows * ceil_div(points, _POINTS), 1 << count.bit_length() - 1
    _pick(programs, *both, longest_jump, _POINTS)


@kernel(num_warps=1, **SAME_BITS)
def _settle(
    ids: tl.tensor,
    values: tl.tensor,
    draws: tl.tensor,
    shares: tl.tensor,
    out_ids: tl.tensor,
    out_values: tl.tensor,
    lengths: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
) -> None:
    row, stride = tl.program_id(0).to(tl.int64), N.to(tl.int64)
    first = row * (K + 1)
    own_step = tl.load(draws + DRAW.STEP * stride + row)
    if shares is not None:
        step = own_step / tl.load(shares + row)
        reach = tl.load(draws + DRAW.THINNING * stride + row)
    kept, total = 0, tl.zeros((BK,), tl.float32)
    for start in range(1, K + 1, BK):
        places = start + tl.arange(0, BK)
        own = tl.load(ids + first + places, places <= K, other=NO_ID)
        before = tl.load(ids + first + places - 1, places <= K, other=NO_ID)
        value = tl.load(values + first + places, places <= K, other=0.0)
        is_kept = (own != NO_ID) & (own != before)
        sizes = tl.maximum(tl.abs(value), own_step.to(tl.float32))
        if shares is not None:
            chances = tl.where(is_kept, tl.minimum(sizes.to(tl.float64) / step, 1.0), 0.0)
            ends = reach + tl.cumsum(chances, 0)
            is_kept &= (chances == 1) | (tl.floor(ends) > tl.floor(ends - chances))
            sizes, reach = tl.maximum(sizes, step.to(tl.float32)), reach + tl.sum(chances)
        value = tl.where(is_kept, tl.where(value < 0, -sizes, sizes), 0.0)
        # The kept ones fill the row from its start, and the others from its end.
        rank = kept + tl.cumsum(is_kept.to(tl.int32), 0)
        at = first + tl.where(is_kept, rank, K + 1 - (places - rank))
        tl.store(out_ids + at, tl.where(is_kept, own, NO_ID), places <= K)
        tl.store(out_values + at, value, places <= K)
        kept, total = kept + tl.sum(is_kept.to(tl.int32)), total + value
    tl.store(out_ids + first, tl.load(ids + first))
    balance = tl.load(draws + DRAW.SUM * stride + row) - tl.sum(total.to(tl.float64))
    tl.store(out_values + first, balance)
    tl.store(lengths + row, 1 + kept)


def settle(sample: Sample, shares: Tensor | None) -> Sample:
    rows, places = sample.ids.shape
    ids, values = torch.empty_like(sample.ids), torch.empty_like(sample.values)
    lengths = ids.new_empty(rows)
    if rows:
        _settle(rows, *sample[:3], shares, ids, values, lengths, rows, places - 1, _SETTLED)
    return Sample(ids, values, sample.draws, lengths)
