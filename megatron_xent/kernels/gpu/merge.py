"""Merges a row's tiles into its summary, and brings its kept exponentials to one base.

Kept logits get their tiles' tops instead.
"""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product
from megatron_xent.kernels.gpu.constants import INF, LN2, LOG2E, SUMMARY
from megatron_xent.kernels.gpu.exponents import in_nats, is_far, is_masked
from megatron_xent.kernels.gpu.forward.tile_statistics import TILE, base_of, plane, rows_to_compute
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.kept_logits import store_tops
from megatron_xent.kernels.gpu.logit_tiles import label_columns
from megatron_xent.kernels.sizes import ceil_div

_ROWS, _TILES = 16, 64
_RESCALED_COLUMNS = tl.constexpr(8192)


@triton.jit
def _rescale_row(
    exponentials: tl.tensor,
    tops: tl.tensor,
    to_log2: tl.tensor,
    anchor: tl.tensor,
    base: tl.tensor,
    is_finite: tl.tensor,
    N: tl.tensor,
    kept_columns: tl.tensor,
    BN: tl.constexpr,
) -> None:
    """Bring a row's E from its tiles' bases to its own. The pointers are to this row."""
    BT: tl.constexpr = _RESCALED_COLUMNS // BN
    columns_end = tl.cdiv(kept_columns, 8) * 8  # for 16-byte accesses; a slab's rows are padded
    for start in range(0, tl.cdiv(kept_columns, BN), BT):
        tiles = start + tl.arange(0, BT)
        top = tl.load(tops + tiles.to(tl.int64) * N, tiles * BN < kept_columns, other=0.0)
        factor = tl.exp2(tl.minimum(base_of(top, to_log2, anchor) - base, 0.0))
        columns = tiles[:, None] * BN + tl.arange(0, BN)[None, :]
        stale = (columns < columns_end) & (((factor != 1) & (top > -INF)) | ~is_finite)[:, None]
        powers = tl.load(exponentials + columns, stale, other=0.0).to(tl.float32) * factor[:, None]
        # Zeros keep an inf or NaN row out of dW if its gradient is 0. If not, its scale is NaN.
        tl.store(exponentials + columns, tl.where(is_finite, powers, 0.0), stale)


@kernel("exponentials", "row_stride", **SAME_BITS)
def _merge(
    table: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    exponentials: tl.tensor,
    row_stride: tl.tensor,
    kept_columns: tl.tensor,
    census: tl.tensor,
    obeys: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    FIELDS: tl.constexpr,
    ANCHORED: tl.constexpr,
    BN: tl.constexpr,
    BM: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    N = rows_to_compute(N, census, obeys)
    first_row = tl.program_id(0).to(tl.int64) * BM
    rows = first_row + tl.arange(0, BM)
    inside, count = rows < N, tl.cdiv(V, BN)
    tops, sums = plane(table, FIELDS, TILE.TOP, count, N), plane(table, FIELDS, TILE.SUM, count, N)
    to_log2 = tl.load(scales + rows, inside, other=1.0) * LOG2E
    anchor = tl.full((BM,), -INF, tl.float32)
    if ANCHORED:
        anchor = tl.load(table + rows, inside, other=0.0)

    highest = tl.full((BT, BM), -INF, tl.float32)
    for start in range(0, count, BT):
        tiles = start + tl.arange(0, BT)[:, None]
        at, present = tiles.to(tl.int64) * N + rows[None, :], (tiles < count) & inside[None, :]
        tile_top = tl.load(tops + at, present, other=-INF)
        highest = tl.maximum(highest, tile_top)
        if FIELDS & TILE.LOGITS:
            is_kept = present & (tiles * BN < kept_columns)
            store_tops(
                exponentials + rows[None, :] * row_stride, kept_columns, tiles, tile_top, is_kept
            )
    top = tl.max(highest, 0)
    base = base_of(top, to_log2, anchor)

    mass, residual = tl.zeros((BT, BM), tl.float32), tl.zeros((BT, BM), tl.float32)
    gap, total = tl.zeros((BT, BM), tl.float32), tl.zeros((BT, BM), tl.float32)
    argmax, under = tl.zeros((BT, BM), tl.int32) + V, tl.zeros((BT, BM), tl.float32)
    for start in range(0, count, BT):
        tiles = start + tl.arange(0, BT)[:, None]
        at, present = tiles.to(tl.int64) * N + rows[None, :], (tiles < count) & inside[None, :]
        tile_top = tl.load(tops + at, present, other=-INF)
        tile_base = base_of(tile_top, to_log2[None, :], anchor[None, :])
        factor = tl.exp2(tl.minimum(tile_base - base[None, :], 0.0))
        tile_mass = tl.load(sums + at, present, other=0.0) * factor
        mass += tile_mass
        if FIELDS & TILE.RESIDUAL:
            residuals = plane(table, FIELDS, TILE.RESIDUAL, count, N)
            is_kept = present & (tiles * BN < kept_columns)
            residual += tl.load(residuals + at, is_kept, other=0.0) * factor
        elif exponentials is not None and not FIELDS & TILE.LOGITS:  # draws go by the tiles' sums
            tl.store(sums + at, tile_mass, present & (factor != 1))
        if FIELDS & TILE.GAP:
            gaps = plane(table, FIELDS, TILE.GAP, count, N)
            gap += tl.load(gaps + at, present, other=0.0) * factor
            gap += tl.where(tile_mass > 0, tile_mass * (top[None, :] - tile_top), 0.0)
        if FIELDS & TILE.ARGMAX:
            argmaxes = plane(table, FIELDS, TILE.ARGMAX, count, N)
            column = tiles * BN + tl.load(argmaxes + at, present, other=0.0).to(tl.int32)
            argmax = tl.minimum(argmax, tl.where(present & (tile_top == top[None, :]), column, V))
        if FIELDS & TILE.TOTAL:
            totals = plane(table, FIELDS, TILE.TOTAL, count, N)
            total += tl.load(totals + at, present, other=0.0)
        if FIELDS & TILE.BELOW_TOP:
            unders = plane(table, FIELDS, TILE.BELOW_TOP, count, N)
            has_top = present & (tile_top == top[None, :])
            under += tl.where(has_top, tl.load(unders + at, has_top, other=0.0) * factor, tile_mass)

    scale, rest = to_log2.to(tl.float64) * LN2, tl.sum(mass, 0).to(tl.float64)
    has_label = label_columns(labels, rows, N, first_id, V) >= 0
    label = tl.load(table + N + rows, has_label, other=-INF)
    label, log_top = tl.where(is_masked(label, to_log2), -INF, label), in_nats(top, to_log2)
    log_base = tl.where(is_far(base), log_top, base.to(tl.float64) * LN2)
    out += rows
    stride = out_stride.to(tl.int64)
    log_rest = log_base + tl.log(rest)
    tl.store(out + SUMMARY.REST * stride, log_rest, inside)
    tl.store(out + SUMMARY.LABEL * stride, in_nats(label, to_log2), inside)
    tl.store(out + SUMMARY.TOP * stride, log_top, inside)
    mean_gap = tl.where(rest > 0, tl.sum(gap, 0).to(tl.float64) * scale / rest, 0.0)
    tl.store(out + SUMMARY.GAP * stride, mean_gap, inside)
    tl.store(out + SUMMARY.ARGMAX * stride, (tl.min(argmax, 0) + first_id).to(tl.float64), inside)
    tl.store(out + SUMMARY.TOTAL * stride, tl.sum(total, 0).to(tl.float64) * scale, inside)
    tl.store(out + SUMMARY.BASE * stride, log_base, inside)
    tl.store(out + SUMMARY.RESIDUAL * stride, tl.sum(residual, 0).to(tl.float64), inside)
    if FIELDS & TILE.BELOW_TOP:
        log_under = log_base + tl.log(tl.sum(under, 0).to(tl.float64))
        tl.store(out + SUMMARY.BELOW_TOP * stride, log_under, inside)

    if exponentials is not None and not FIELDS & TILE.LOGITS:
        # Only the rare rows that left their anchor, or are not finite.
        is_stale = inside & ((base != anchor) | ~(log_rest < INF))
        for place in range(BM * tl.max(is_stale.to(tl.int32))):
            is_it = tl.arange(0, BM) == place
            if tl.max((is_it & is_stale).to(tl.int32)) > 0:
                row = first_row + place
                _rescale_row(
                    exponentials + row * row_stride, tops + row, tl.load(scales + row) * LOG2E,
                    tl.load(table + row), tl.sum(tl.where(is_it, base, 0.0)),
                    tl.max((is_it & (log_rest < INF)).to(tl.int32)) > 0, N, kept_columns, BN,
                )  # fmt: skip


def merge_tiles(
    block: Block,
    labels: Tensor,
    table: Tensor,
    fields: int,
    width: int,
    out: Tensor,
    exponentials: Tensor | None,
    gate: tuple[Tensor, int],
) -> None:
    rows, columns = block.shape
    kept = (0, 0) if exponentials is None else (exponentials.stride(0), exponentials.shape[1])
    _merge(
        ceil_div(rows, _ROWS), table, block.scale, labels, block.first_id, out, out.stride(0),
        exponentials, *kept, *gate, rows, columns, fields, isinstance(block, Product), width,
        _ROWS, _TILES,
    )  # fmt: skip
