"""Statistics of each tile of logits, on any GPU: as a GEMM's epilogue, or from memory."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Product, Values
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.constants import FLOOR, INF, LOG2E
from megatron_xent.kernels.gpu.exponents import factor_near
from megatron_xent.kernels.gpu.forward.tile_statistics import (
    TILE,
    base_of,
    ceiling_of,
    plane,
    rows_to_compute,
    sum_below_top,
    without_label,
)
from megatron_xent.kernels.gpu.gemm import (
    NO_TILE,
    Linear,
    claim,
    claimed_tile,
    destination,
    launch_gemm,
    product_tile,
    store_tile,
    tile_position,
)
from megatron_xent.kernels.gpu.instructions import round_to
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.kept_logits import packed_logits
from megatron_xent.kernels.gpu.logit_tiles import (
    Stored,
    allowed_columns,
    label_columns,
    load_values,
    row_and_start,
    stored_arguments,
    with_words,
)
from megatron_xent.kernels.gpu.softcap import capped, times_slope
from megatron_xent.kernels.gpu.tile_table import GemmTile
from megatron_xent.kernels.sizes import ceil_div


@triton.jit
def _first_at_top(z: tl.tensor, top: tl.tensor) -> tl.tensor:
    """By halves: a Blackwell thread holds half a row, whose places then need no registers."""
    HALF: tl.constexpr = z.shape[1] // 2
    is_top = (z == top[:, None]).reshape(z.shape[0], 2, HALF)
    in_half = tl.min(tl.where(is_top, tl.arange(0, HALF)[None, None, :], 2 * HALF), 2)
    return tl.min(in_half + HALF * tl.arange(0, 2)[None, :], 1).to(tl.float32)


@triton.jit
def _mask_tile(
    z: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    label: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    FIELDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store a tile's total and label. Returns z with -inf where it is left out, and its top."""
    BN: tl.constexpr = z.shape[1]
    start, places = n * BN, tl.arange(0, BN)[None, :]
    if FIELDS & TILE.TOTAL:
        totals = plane(table, FIELDS, TILE.TOTAL, tl.cdiv(V, BN), N)
        tl.store(totals + (n.to(tl.int64) * N + rows), tl.sum(z, 1), rows < N)
    if bits is not None:
        z = tl.where(allowed_columns(bits, words, rows, N, start, BN), z, -INF)
    # Most tiles hold neither a label nor the vocabulary's end, and skip this.
    has_label = (label >= start) & (label < start + BN)
    if (tl.max(has_label.to(tl.int32)) > 0) | (start + BN > V):
        z = without_label(z, places, label - start, V - start, table + N + rows)
    return z, tl.max(z, 1)


@triton.jit
def _summarize_tile(
    z: tl.tensor,
    top: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    to_log2: tl.tensor,
    anchor: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    FIELDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store a masked tile's other statistics `at` their places. Returns E and its row sums."""
    tiles = tl.cdiv(V, z.shape[1])
    # What needs z comes first: registers can't hold both z and E across a reduction.
    if FIELDS & TILE.ARGMAX:
        first = _first_at_top(z, top)
        tl.store(plane(table, FIELDS, TILE.ARGMAX, tiles, N) + at, first, inside)
    factor, base = factor_near(top * to_log2, to_log2), base_of(top, to_log2, anchor)
    if FIELDS & TILE.BELOW_TOP:
        under = sum_below_top(z, top, factor, base)
        tl.store(plane(table, FIELDS, TILE.BELOW_TOP, tiles, N) + at, under, inside)
    powers = tl.exp2(tl.fma(z, factor[:, None], -base[:, None]))
    if FIELDS & TILE.GAP:
        below = tl.minimum(top[:, None] - z, -FLOOR)  # also drops the NaN of a tile of -inf
        tl.store(plane(table, FIELDS, TILE.GAP, tiles, N) + at, tl.sum(powers * below, 1), inside)
    tl.store(plane(table, FIELDS, TILE.TOP, tiles, N) + at, top, inside)
    total = tl.sum(powers, 1)
    tl.store(plane(table, FIELDS, TILE.SUM, tiles, N) + at, total, inside)
    return powers, total


@kernel("x", "w", "linear", "out", "bounds", "values", "values_bounds", **SAME_BITS)
def _summarize_product(
    x: tl.tensor,
    w: tl.tensor,
    linear: Linear,
    scales: tl.tensor,
    first_id: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
    THREADS: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    claims: tl.tensor,
    labels: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    bounds: tl.tuple,
    values: tl.tensor,
    values_bounds: tl.tuple,
    table: tl.tensor,
    census: tl.tensor,
    obeys: tl.tensor,
    FIELDS: tl.constexpr,
    QUICK_CAP: tl.constexpr,
) -> None:
    """`out` receives what is kept, and `values` the raw logits."""
    tiles_m, tiles_n = tl.cdiv(rows_to_compute(N, census, obeys), BM), tl.cdiv(V, BN)
    tile, lanes = tl.program_id(0), tl.arange(0, THREADS)
    while tile < tiles_m * tiles_n:
        if claims is not None:
            ticket = claim(claims, lanes)
        m, n = tile_position(tile, tiles_m, tiles_n, GROUP)
        row, start = m * BM, n * BN
        rows = row + tl.arange(0, BM)
        # Loaded first, so that they arrive during the GEMM.
        to_log2 = tl.load(scales + rows, rows < N, other=1.0) * LOG2E
        anchor = tl.load(table + rows, rows < N, other=0.0)
        label = label_columns(labels, rows, N, first_id, V)
        raw = product_tile(x, w, linear, row, start, N, V, BM, BN, BK, PRECISION)
        if values is not None:
            store_tile(values, values_bounds, row, start, N, raw)
        z = capped(raw, linear.softcap, QUICK_CAP)
        # Before the mask's branch: after it, Triton 3.8 spills more on Blackwell.
        at, inside = n.to(tl.int64) * N + rows, rows < N
        z, top = _mask_tile(z, rows, n, label, bits, words, table, N, V, FIELDS)
        if FIELDS & TILE.LOGITS:
            entries = packed_logits(z, ceiling_of(top)[:, None], to_log2[:, None], DTYPE)
            store_tile(out, bounds, row, start, N, entries)
        powers, total = _summarize_tile(z, top, at, inside, to_log2, anchor, table, N, V, FIELDS)
        if FIELDS & TILE.RESIDUAL:
            if linear.softcap is not None:
                powers = times_slope(powers, z, linear.softcap)
                total = tl.sum(powers, 1)
            rounded, widened = round_to(powers, DTYPE)
            residuals = plane(table, FIELDS, TILE.RESIDUAL, tiles_n, N) + n.to(tl.int64) * N + rows
            tl.store(residuals, tl.sum(widened, 1) - total, inside)
            store_tile(out, bounds, row, start, N, rounded)
        elif out is not None and not FIELDS & TILE.LOGITS:
            store_tile(out, bounds, row, start, N, round_to(powers, DTYPE)[0])
        tile = NO_TILE if claims is None else claimed_tile(ticket, lanes)


def summarize_product(
    block: Product,
    tile: GemmTile,
    labels: Tensor,
    bits: Tensor | None,
    exponentials: Tensor | None,
    values: Tensor | None,
    table: Tensor,
    claims: Tensor,
    fields: int,
    gate: tuple[Tensor, int],
    quick_cap: bool,
) -> None:
    sharers = 1 if exponentials is None or values is None else 2
    stored = *destination(exponentials, tile, sharers), *destination(values, tile, sharers)
    own = labels, *with_words(bits), *stored, table, *gate, fields, quick_cap
    launch_gemm(_summarize_product, block, tile, exponentials, claims, *own)


@kernel("stored", "V", **SAME_BITS)
def _summarize_values(
    stored: Stored,
    order: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BN: tl.constexpr,
    PROBABILITIES: tl.constexpr,
    FIELDS: tl.constexpr,
) -> None:
    row, start = row_and_start(V, BN)
    rows = row + tl.arange(0, 1)
    raw = load_values(stored, order, row, start + tl.arange(0, BN)[None, :], V, PROBABILITIES)
    to_log2, anchor = tl.load(scales + rows) * LOG2E, tl.full((1,), -INF, tl.float32)
    label, z = label_columns(labels, rows, N, first_id, V), capped(raw, stored.softcap)
    z, top = _mask_tile(z, rows, start // BN, label, bits, words, table, N, V, FIELDS)
    at = (start // BN).to(tl.int64) * N + rows
    _summarize_tile(z, top, at, rows < N, to_log2, anchor, table, N, V, FIELDS)


def summarize_values(
    block: Values, labels: Tensor, bits: Tensor | None, table: Tensor, fields: int
) -> None:
    (rows, columns), tile = block.shape, tile_table.SUMMARY_TILE
    _summarize_values(
        rows * ceil_div(columns, tile.columns), *stored_arguments(block), labels, block.first_id,
        *with_words(bits), table, rows, columns, tile.columns, block.are_probabilities, fields,
        num_warps=tile.warps,
    )  # fmt: skip
