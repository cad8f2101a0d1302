"""Merges a row's tiles into its summary, and brings its kept exponentials to one base."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Wanted, ceil_div
from megatron_xent.kernels.gpu.constants import (
    EMPTY,
    INF,
    LN2,
    LOG2E,
    SUMMARY_ARGMAX,
    SUMMARY_BASE,
    SUMMARY_GAP,
    SUMMARY_LABEL,
    SUMMARY_RESIDUAL,
    SUMMARY_REST,
    SUMMARY_TOP,
    SUMMARY_TOTAL,
)
from megatron_xent.kernels.gpu.forward.anchors import base_of
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import label_columns

_MERGE_ROWS, _MERGE_TILES = 16, 64
_RESCALED_COLUMNS = 8192


def tile_fields(wanted: Wanted, keeps: bool) -> tuple[bool, ...]:
    """Which of `TileTable`'s per-tile fields exist."""
    return True, True, keeps, wanted.entropy, wanted.argmax, wanted.total


class TileTable(NamedTuple):
    """Statistics of capped, unscaled logits. All but the first are [tiles, rows]."""

    label_logits: Tensor  # written only where the label is in the block
    tops: Tensor
    sums: Tensor  # of E, against the tile's own base
    residuals: Tensor | None
    gaps: Tensor | None  # the sum of E * (top - z)
    argmaxes: Tensor | None
    totals: Tensor | None

    @classmethod
    def new(cls, block: Block, width: int, wanted: Wanted, keeps: bool) -> "TileTable":
        (rows, columns), exists = block.shape, tile_fields(wanted, keeps)
        planes = iter(block.scale.new_empty(sum(exists), ceil_div(columns, width), rows))
        fields = [next(planes) if it_exists else None for it_exists in exists]
        return cls(block.scale.new_empty(rows), *fields)  # type: ignore[arg-type]


@kernel()
def _merge(
    label_logits: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    residuals: tl.tensor,
    gaps: tl.tensor,
    argmaxes: tl.tensor,
    totals: tl.tensor,
    scales: tl.tensor,
    anchors: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    kept_tiles: tl.tensor,
    BN: tl.constexpr,
    BM: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    inside, count = rows < N, tl.cdiv(V, BN)
    to_log2 = tl.load(scales + rows, inside, other=1.0) * LOG2E
    anchor = tl.full((BM,), -INF, tl.float32)
    if anchors is not None:
        anchor = tl.load(anchors + rows, inside, other=0.0)

    highest = tl.full((BT, BM), -INF, tl.float32)
    for start in range(0, count, BT):
        tiles = start + tl.arange(0, BT)[:, None]
        at, present = tiles.to(tl.int64) * N + rows[None, :], (tiles < count) & inside[None, :]
        highest = tl.maximum(highest, tl.load(tops + at, present, other=-INF))
    top = tl.max(highest, 0)
    base = base_of(top * to_log2, anchor)

    mass, residual = tl.zeros((BT, BM), tl.float32), tl.zeros((BT, BM), tl.float32)
    gap, total = tl.zeros((BT, BM), tl.float32), tl.zeros((BT, BM), tl.float32)
    argmax = tl.zeros((BT, BM), tl.int32) + V
    for start in range(0, count, BT):
        tiles = start + tl.arange(0, BT)[:, None]
        at, present = tiles.to(tl.int64) * N + rows[None, :], (tiles < count) & inside[None, :]
        tile_top = tl.load(tops + at, present, other=-INF)
        tile_base = base_of(tile_top * to_log2[None, :], anchor[None, :])
        factor = tl.exp2(tl.minimum(tile_base - base[None, :], 0.0))
        tile_mass = tl.load(sums + at, present, other=0.0) * factor
        mass += tile_mass
        if residuals is not None:
            residual += tl.load(residuals + at, present & (tiles < kept_tiles), other=0.0) * factor
        if gaps is not None:
            gap += tl.load(gaps + at, present, other=0.0) * factor
            gap += tl.where(tile_mass > 0, tile_mass * (top[None, :] - tile_top), 0.0)
        if argmaxes is not None:
            column = tiles * BN + tl.load(argmaxes + at, present, other=0.0).to(tl.int32)
            argmax = tl.minimum(argmax, tl.where(present & (tile_top == top[None, :]), column, V))
        if totals is not None:
            total += tl.load(totals + at, present, other=0.0)

    # The label's logit gets exactly the factor that the exponentials got.
    scale, rest = to_log2.to(tl.float64) * LN2, tl.sum(mass, 0).to(tl.float64)
    has_label = label_columns(labels, rows, N, first_id, V) >= 0
    label = tl.load(label_logits + rows, has_label, other=-INF).to(tl.float64) * scale
    out += rows
    stride = out_stride.to(tl.int64)
    tl.store(out + SUMMARY_REST * stride, base.to(tl.float64) * LN2 + tl.log(rest), inside)
    tl.store(out + SUMMARY_LABEL * stride, tl.where(label * LOG2E <= EMPTY, -INF, label), inside)
    tl.store(out + SUMMARY_TOP * stride, top.to(tl.float64) * scale, inside)
    mean_gap = tl.where(rest > 0, tl.sum(gap, 0).to(tl.float64) * scale / rest, 0.0)
    tl.store(out + SUMMARY_GAP * stride, mean_gap, inside)
    tl.store(out + SUMMARY_ARGMAX * stride, (tl.min(argmax, 0) + first_id).to(tl.float64), inside)
    tl.store(out + SUMMARY_TOTAL * stride, tl.sum(total, 0).to(tl.float64) * scale, inside)
    tl.store(out + SUMMARY_BASE * stride, base.to(tl.float64), inside)
    tl.store(out + SUMMARY_RESIDUAL * stride, tl.sum(residual, 0).to(tl.float64), inside)


@kernel("exponentials", "row_stride")
def _rescale(
    exponentials: tl.tensor,
    row_stride: tl.tensor,
    tops: tl.tensor,
    scales: tl.tensor,
    anchors: tl.tensor,
    summary: tl.tensor,
    summary_stride: tl.tensor,
    N: tl.tensor,
    kept_columns: tl.tensor,
    BN: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """Touches only the rare rows that left their anchor, or are not finite."""
    row, stride = tl.program_id(0).to(tl.int64), summary_stride.to(tl.int64)
    anchor = tl.load(anchors + row)
    base = tl.load(summary + SUMMARY_BASE * stride + row).to(tl.float32)
    is_finite = tl.load(summary + SUMMARY_REST * stride + row) < INF
    if (base != anchor) | ~is_finite:
        to_log2 = tl.load(scales + row) * LOG2E
        # Whole 16-byte pieces: the row's stride leaves room for them.
        columns_end = tl.cdiv(kept_columns, 8) * 8
        for start in range(0, tl.cdiv(kept_columns, BN), BT):
            tiles = start + tl.arange(0, BT)
            top = tl.load(tops + tiles.to(tl.int64) * N + row, tiles * BN < kept_columns, other=0.0)
            factor = tl.exp2(tl.minimum(base_of(top * to_log2, anchor) - base, 0.0))
            columns = tiles[:, None] * BN + tl.arange(0, BN)[None, :]
            at = exponentials + row * row_stride + columns
            stale = (columns < columns_end) & (((factor != 1) & (top > -INF)) | ~is_finite)[:, None]
            powers = tl.load(at, stale, other=0.0).to(tl.float32) * factor[:, None]
            # Zeros keep such a row out of dW when its gradient is 0. Otherwise its scale is NaN.
            tl.store(at, tl.where(is_finite, powers, 0.0), stale)


def merge_tiles(
    block: Block,
    labels: Tensor,
    anchors: Tensor | None,
    table: TileTable,
    width: int,
    out: Tensor,
    exponentials: Tensor | None,
) -> None:
    rows, columns = block.shape
    kept_columns = 0 if exponentials is None else exponentials.shape[1]
    _merge[(ceil_div(rows, _MERGE_ROWS),)](
        *table,
        block.scale,
        anchors,
        labels,
        block.first_id,
        out,
        out.stride(0),
        rows,
        columns,
        ceil_div(kept_columns, width),
        width,
        _MERGE_ROWS,
        _MERGE_TILES,
        enable_fp_fusion=False,
    )
    if exponentials is not None:
        _rescale[(rows,)](
            exponentials,
            exponentials.stride(0),
            table.tops,
            block.scale,
            anchors,
            out,
            out.stride(0),
            rows,
            kept_columns,
            width,
            _RESCALED_COLUMNS // width,
        )
