"""The two products of a sparse G, by gathering rows. No sum depends on timing.

Programs that run together take the same strip of H, so the rows that they gather stay in L2.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.gemm import aligned_rows
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.sparse import Entries


class GatherTile(NamedTuple):
    sums: int  # that a program forms side by side
    terms: int  # of each, that it loads at a time
    depth: int  # the width of a strip
    warps: int


# The fastest on an H200. W has far more rows than X, so its strips must be narrower to fit L2.
HIDDEN_TILE, WEIGHT_TILE = GatherTile(2, 8, 128, 1), GatherTile(1, 2, 512, 1)
_SHORTEST_WINDOW, _MOST_WINDOWS = 256, 4096
_SORTED_ENTRIES, _BIAS_TERMS = 1024, 128


class Matrix(NamedTuple):
    """The rows that a kernel gathers from."""

    start: Any
    row_stride: Any
    column_stride: Any
    H: Any


@triton.jit
def _sum_rows(
    matrix: Matrix,
    ids: tl.tensor,
    values: tl.tensor,
    first_id: tl.tensor,
    count: tl.tensor,
    firsts: tl.tensor,
    lengths: tl.tensor,
    depths: tl.tensor,
    BK: tl.constexpr,
) -> tl.tensor:
    """For each run of entries, the sum of value * matrix[id - first_id], among `count` rows.

    Without `ids` and `values`, it sums the runs of the matrix's own rows.
    """
    total = tl.zeros((firsts.shape[0], depths.shape[0]), tl.float32)
    along = depths[None, None, :]
    for start in range(0, tl.max(lengths), BK):
        terms = start + tl.arange(0, BK)[None, :]
        rows, is_listed = firsts[:, None] + terms, terms < lengths[:, None]
        if ids is not None:
            factors = tl.load(values + rows, is_listed, other=0.0)
            rows = tl.load(ids + rows, is_listed, other=-1) - first_id
            is_listed = (rows >= 0) & (rows < count)
        starts = matrix.start + rows.to(tl.int64) * matrix.row_stride
        at = starts[:, :, None] + along * matrix.column_stride
        gathered = tl.load(at, is_listed[:, :, None] & (along < matrix.H), other=0.0).to(tl.float32)
        if ids is not None:
            gathered *= tl.where(is_listed, factors, 0.0)[:, :, None]
        total += tl.sum(gathered, 1)
    return total


@triton.jit
def _sums_and_depths(BM: tl.constexpr, BH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    sums = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    return sums, (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64)


@kernel("w", "centre", "out")
def _hidden_product(
    w: Matrix,
    ids: tl.tensor,
    values: tl.tensor,
    first_id: tl.tensor,
    scales: tl.tensor,
    lengths: tl.tensor,
    factors: tl.tensor,
    centre: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    ADD: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    rows, depths = _sums_and_depths(BM, BH)
    scale = tl.where(rows < N, 1.0, 0.0)
    if scales is not None:
        scale = tl.load(scales + rows, rows < N, other=0.0)
    counts = tl.where(scale != 0, K if lengths is None else tl.load(lengths + rows, rows < N), 0)
    total = _sum_rows(w, ids, values, first_id, V, rows * K, counts, depths, BK)
    if centre is not None:
        total += tl.load(factors + rows, rows < N)[:, None] * tl.load(centre + depths, depths < w.H)
    total = tl.where(scale[:, None] != 0, total * scale[:, None], 0.0)
    at, inside = out + rows[:, None] * w.H + depths, (rows < N)[:, None] & (depths < w.H)
    if ADD:
        total += tl.load(at, inside).to(tl.float32)
    tl.store(at, total, inside, eviction_policy="evict_first")


def sparse_hidden_product(
    out: Tensor,
    entries: Entries,
    weight: Tensor,
    add: bool,
    rank_one: tuple[Tensor, Tensor] | None = None,
) -> None:
    operands = _matrix(weight), *entries, *(rank_one or (None, None)), out
    sizes = *entries.ids.shape, weight.shape[0]
    _launch(_hidden_product, HIDDEN_TILE, out.shape, *operands, *sizes, add)


@kernel()
def _in_order(
    order: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    BN: tl.constexpr,
) -> None:
    """Each sorted entry's token and gradient."""
    places = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    entries = tl.load(order + places, places < count, other=0).to(tl.int32)
    token, gradient = entries // K, tl.load(values + entries)
    is_live = gradient != 0
    if scales is not None:
        scale = tl.load(scales + token)
        gradient, is_live = gradient * scale, scale != 0
    # A token without a gradient may have a NaN hidden state.
    tl.store(tokens + places, tl.where(is_live, token, -1), places < count)
    tl.store(gradients + places, tl.where(is_live, gradient, 0.0), places < count)


@kernel("x", "out")
def _window_sums(
    x: Matrix,
    tokens: tl.tensor,
    gradients: tl.tensor,
    ids: tl.tensor,
    first_id: tl.tensor,
    out: tl.tensor,
    windows: tl.tensor,
    window: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    """Sums each window of sorted entries that holds one id alone.

    In real text a common id has an entry in thousands of rows, too many for one program.
    """
    own, depths = _sums_and_depths(BM, BH)
    firsts = own * window
    first = tl.load(ids + firsts, own < windows, other=-1)
    is_whole = first == tl.load(ids + firsts + window - 1, own < windows, other=-1)
    is_whole &= (first >= first_id) & (first - first_id < V)
    total = _sum_rows(x, tokens, gradients, 0, N, firsts, tl.where(is_whole, window, 0), depths, BK)
    tl.store(out + own[:, None] * x.H + depths, total, is_whole[:, None] & (depths < x.H))


@kernel("x", "window_sums", "shared_row", "out", "out_strides")
def _weight_product(
    x: Matrix,
    tokens: tl.tensor,
    gradients: tl.tensor,
    bounds: tl.tensor,
    window_sums: Matrix,
    window: tl.tensor,
    shared_row: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    N: tl.tensor,
    V: tl.tensor,
    ADD: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    columns, depths = _sums_and_depths(BM, BH)
    first = tl.load(bounds + columns, columns < V, other=0)
    stop = tl.load(bounds + columns + 1, columns < V, other=0)
    at = out + columns[:, None] * out_strides[0] + depths * out_strides[1]
    is_written = (stop > first) if ADD and shared_row is None else (columns < V)
    inside = is_written[:, None] & (depths < x.H)
    if ADD:  # first, so that it arrives meanwhile
        before = tl.load(at, inside, eviction_policy="evict_first")

    # An id's entries are those before its first whole window, those windows, and the rest.
    first_window, stop_window = tl.cdiv(first, window), stop // window
    windows = tl.maximum(stop_window - first_window, 0)
    leading = tl.where(windows > 0, first_window * window, stop) - first
    total = _sum_rows(x, tokens, gradients, 0, N, first, leading, depths, BK)
    if tl.max(windows) > 0:
        total += _sum_rows(window_sums, None, None, 0, 0, first_window, windows, depths, 2)
        rest = tl.where(windows > 0, stop - stop_window * window, 0)
        total += _sum_rows(x, tokens, gradients, 0, N, stop - rest, rest, depths, BK)
    if shared_row is not None:
        total += tl.load(shared_row + depths, depths < x.H)
    if ADD:
        total += before.to(tl.float32)
    tl.store(at, total, inside, eviction_policy="evict_first")


@kernel(num_warps=1)
def _add_bias_product(
    gradients: tl.tensor, bounds: tl.tensor, out: tl.tensor, BK: tl.constexpr
) -> None:
    column = tl.program_id(0)
    stop, total = tl.load(bounds + column + 1), tl.zeros((BK,), tl.float32)
    before = tl.load(out + column)
    for start in range(tl.load(bounds + column), stop, BK):
        places = start + tl.arange(0, BK)
        total += tl.load(gradients + places, places < stop, other=0.0)
    tl.store(out + column, before + tl.sum(total))


def sparse_weight_product(
    out: Tensor | None,
    bias_out: Tensor | None,
    entries: Entries,
    hidden: Tensor,
    add: bool,
    shared_row: Tensor | None = None,
) -> None:
    target = bias_out if out is None else out
    assert target is not None
    (rows, each), first_id, columns = entries.ids.shape, entries.first_id, target.shape[0]
    ids, order = entries.ids.int().view(-1).sort(stable=True)
    count = rows * each
    tokens, gradients = torch.empty_like(ids), entries.values.new_empty(count)
    given = order, entries.values, entries.scale
    _in_order(
        ceil_div(count, _SORTED_ENTRIES), *given, tokens, gradients, count, each, _SORTED_ENTRIES
    )
    del order, given
    edges = torch.arange(first_id, first_id + columns + 1, device=ids.device, dtype=ids.dtype)
    bounds = torch.searchsorted(ids, edges, out_int32=True)
    if bias_out is not None:
        _add_bias_product(columns, gradients, bounds, bias_out, _BIAS_TERMS)
    if out is None:
        return

    window = max(_SHORTEST_WINDOW, ceil_div(count, _MOST_WINDOWS))
    sums = gradients.new_empty(ceil_div(count, window), hidden.shape[1])
    terms, sizes = (_matrix(aligned_rows(hidden)), tokens, gradients), (rows, columns)
    windows = ids, first_id, sums, count // window, window
    _launch(_window_sums, WEIGHT_TILE, sums.shape, *terms, *windows, *sizes)
    rest = bounds, _matrix(sums), window, shared_row, out, out.stride()
    _launch(_weight_product, WEIGHT_TILE, out.shape, *terms, *rest, *sizes, add)


def _matrix(rows: Tensor) -> Matrix:
    return Matrix(rows, rows.stride(0), rows.stride(1), rows.shape[1])


def _launch(function: Any, tile: GatherTile, shape: torch.Size, *arguments: Any) -> None:
    grid = ceil_div(shape[0], tile.sums), ceil_div(shape[1], tile.depth)
    function(grid, *arguments, tile.sums, tile.terms, tile.depth, num_warps=tile.warps)
