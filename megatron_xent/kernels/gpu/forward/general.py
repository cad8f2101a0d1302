"""The forward pass: statistics of each tile of logits, as a GEMM's epilogue or from memory."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product, Wanted, ceil_div
from megatron_xent.kernels.gpu import tile_table as _tile_table
from megatron_xent.kernels.gpu.constants import FLOOR, INF, LOG2E
from megatron_xent.kernels.gpu.forward.anchors import base_of, find_anchors
from megatron_xent.kernels.gpu.gemm import (
    destination,
    gemm_launch,
    product_tile,
    store_tile,
    suits_warpgroups,
    tile_position,
)
from megatron_xent.kernels.gpu.instructions import round_to
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import (
    allowed_columns,
    capped,
    label_columns,
    load_values,
    row_and_start,
    times_slope,
)
from megatron_xent.kernels.gpu.merge import TileTable, merge_tiles, tile_fields


@triton.jit
def _summarize_tile(
    z: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    to_log2: tl.tensor,
    anchor: tl.tensor,
    label: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    label_logits: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    gaps: tl.tensor,
    argmaxes: tl.tensor,
    totals: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Store a tile's statistics. Returns z with -inf for all but the rest, E, and E's row sums."""
    BN: tl.constexpr = z.shape[1]
    places, inside = tl.arange(0, BN)[None, :], rows < N
    at = (start // BN).to(tl.int64) * N + rows
    if totals is not None:
        tl.store(totals + at, tl.sum(z, 1), inside)
    if bits is not None:
        z = tl.where(allowed_columns(bits, words, rows, N, start, BN), z, -INF)
    # The label stays out of the sums, so that 1 - p is a sum and not a difference.
    # Most tiles hold neither a label nor the vocabulary's end, and skip this.
    has_label = (label >= start) & (label < start + BN)
    if (tl.max(has_label.to(tl.int32)) > 0) | (start + BN > V):
        at_label = places == (label - start)[:, None]
        tl.store(label_logits + rows, tl.sum(tl.where(at_label, z, 0.0), 1), has_label)
        z = tl.where(at_label | (places >= V - start), -INF, z)

    top = tl.max(z, 1)
    powers = tl.exp2(tl.fma(z, to_log2[:, None], -base_of(top * to_log2, anchor)[:, None]))
    total = tl.sum(powers, 1)
    tl.store(tops + at, top, inside)
    tl.store(sums + at, total, inside)
    if gaps is not None:
        below = tl.minimum(tl.maximum(top, FLOOR)[:, None] - z, -FLOOR)
        tl.store(gaps + at, tl.sum(powers * below, 1), inside)
    if argmaxes is not None:
        first = tl.min(tl.where(z == top[:, None], places, BN), 1)
        tl.store(argmaxes + at, first.to(tl.float32), inside)
    return z, powers, total


@kernel("x", "x_strides", "w", "w_strides", "exponentials", "values", "bounds", "H")
def _summarize_product(
    x: tl.tensor,
    x_strides: tl.tuple,
    w: tl.tensor,
    w_strides: tl.tuple,
    bias: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    anchors: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    exponentials: tl.tensor,
    values: tl.tensor,
    bounds: tl.tuple,
    label_logits: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    residuals: tl.tensor,
    gaps: tl.tensor,
    argmaxes: tl.tensor,
    totals: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
    FLATTEN: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(N, BM), tl.cdiv(V, BN)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=FLATTEN):
        m, n = tile_position(tile, tiles_m, tiles_n, GROUP)
        row, start = m * BM, n * BN
        rows = row + tl.arange(0, BM)
        # Loaded first, so that they arrive during the GEMM.
        to_log2 = tl.load(scales + rows, rows < N, other=1.0) * LOG2E
        anchor = tl.load(anchors + rows, rows < N, other=0.0)
        label = label_columns(labels, rows, N, first_id, V)
        raw = product_tile(
            x, x_strides, w, w_strides, bias, row, start, N, V, H, BM, BN, BK, PRECISION
        )
        if values is not None:
            store_tile(values, bounds, row, start, N, raw)
        z, powers, total = _summarize_tile(
            capped(raw, softcap), rows, start, to_log2, anchor, label, bits, words,
            label_logits, tops, sums, gaps, argmaxes, totals, N, V,
        )  # fmt: skip
        if exponentials is not None:
            if softcap is not None:
                powers = times_slope(powers, z, softcap)
                total = tl.sum(powers, 1)
            rounded, widened = round_to(powers, DTYPE)
            residual = tl.sum(widened, 1) - total
            tl.store(residuals + n.to(tl.int64) * N + rows, residual, rows < N)
            store_tile(exponentials, bounds, row, start, N, rounded)


@kernel("values", "strides", "V")
def _summarize_values(
    values: tl.tensor,
    strides: tl.tuple,
    order: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    label_logits: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    residuals: tl.tensor,
    gaps: tl.tensor,
    argmaxes: tl.tensor,
    totals: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BN: tl.constexpr,
    PROBABILITIES: tl.constexpr,
) -> None:
    row, start = row_and_start(V, BN)
    rows = row + tl.arange(0, 1)
    raw = load_values(
        values, strides, order, row, start + tl.arange(0, BN)[None, :], V, PROBABILITIES
    )
    to_log2, anchor = tl.load(scales + rows) * LOG2E, tl.full((1,), -INF, tl.float32)
    label = label_columns(labels, rows, N, first_id, V)
    _summarize_tile(
        capped(raw, softcap), rows, start, to_log2, anchor, label, bits, words,
        label_logits, tops, sums, gaps, argmaxes, totals, N, V,
    )  # fmt: skip


def summary_bytes(weight: Tensor | None, wanted: Wanted) -> Callable[[int], int]:
    fields, width = sum(tile_fields(wanted, keeps=weight is not None)), _tile_columns(weight)
    return lambda columns: 4 * fields * ceil_div(columns, width)


def summarize(
    block: Block,
    labels: Tensor,
    bits: Tensor | None,
    wanted: Wanted,
    out: Tensor,
    *,
    exponentials: Tensor | None = None,
    values: Tensor | None = None,
) -> None:
    width = _tile_columns(block.weight if isinstance(block, Product) else None)
    table = TileTable.new(block, width, wanted, exponentials is not None)
    words = 0 if bits is None else bits.shape[1]
    shared = {"labels": labels, "bits": bits, "words": words, **table._asdict()}
    anchors = None
    if isinstance(block, Product):
        anchors, tile = find_anchors(block, labels, bits), _tile_table.gemm_tile(block.weight)
        if bits is None and values is None and suits_warpgroups(block, tile):
            from megatron_xent.kernels.gpu.forward.hopper import (
                summarize_on_hopper,  # it needs Gluon
            )

            summarize_on_hopper(block, tile, labels, anchors, exponentials, table)
        else:
            grid, arguments = gemm_launch(block, tile)
            assert exponentials is None or values is None
            stored, bounds = destination(values if exponentials is None else exponentials, tile)
            _summarize_product[grid](
                anchors=anchors,
                exponentials=None if exponentials is None else stored,
                values=None if values is None else stored,
                bounds=bounds,
                **arguments,
                **shared,
            )
    else:
        _summarize_values[(table.tops.numel(),)](
            block.values,
            block.values.stride(),
            block.order,
            block.scale,
            block.softcap,
            first_id=block.first_id,
            N=block.shape[0],
            V=block.shape[1],
            BN=width,
            PROBABILITIES=block.are_probabilities,
            num_warps=_tile_table.SUMMARY_TILE.warps,
            enable_fp_fusion=False,
            **shared,
        )
    merge_tiles(block, labels, anchors, table, width, out, exponentials)


def _tile_columns(weight: Tensor | None) -> int:
    return (_tile_table.SUMMARY_TILE if weight is None else _tile_table.gemm_tile(weight)).columns
