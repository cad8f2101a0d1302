"""A divergence between two blocks of logits in memory, and its gradient. Logs are to base 2."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Values
from megatron_xent.kernels.divergences import Objective
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.constants import FLOOR, INF, KINDS, LOG2E, MATCH
from megatron_xent.kernels.gpu.divergence_terms import divergence_terms
from megatron_xent.kernels.gpu.instructions import round_to
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.logit_tiles import (
    Stored,
    load_values,
    row_and_start,
    stored_arguments,
)
from megatron_xent.kernels.gpu.softcap import capped, times_slope
from megatron_xent.kernels.sizes import ceil_div

_GREEDY, _NEAR_ZERO = tl.constexpr(2.0**13), tl.constexpr(2.0**-14)
_TILES = 64


@triton.jit
def _floor(scale: tl.tensor) -> tl.tensor:
    """Stands for a logit of -inf, and stays finite at a low temperature."""
    return FLOOR / tl.maximum(scale, 1.0)


@triton.jit
def _log_probs(
    raw: tl.tensor,
    softcap: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    logsumexp: tl.tensor,
    FINITE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Capped logits and log-probabilities. `FINITE` raises the logits to `_floor`."""
    z = capped(raw, softcap)
    if FINITE:
        z = tl.where(inside, tl.maximum(z, _floor(scale)), _floor(scale))
    else:
        z = tl.where(inside, z, -INF)
    # In two parts, because logits may have a common offset far larger than their differences.
    shift = logsumexp.to(tl.float64) * LOG2E
    high = shift.to(tl.float32)
    log_p = tl.fma(z, scale * LOG2E, -high) - (shift - high.to(tl.float64)).to(tl.float32)
    # A greedy token's top must get exactly 1: its gradient would magnify any rounding by 1 / T².
    return z, tl.where(log_p > tl.where(scale > _GREEDY, -_NEAR_ZERO, INF), 0.0, log_p)


@kernel("student", "teacher", "out", "out_stride", "V", "kept", **SAME_BITS)
def _divergence(
    student: Stored,
    student_order: tl.tensor,
    student_scales: tl.tensor,
    teacher: Stored,
    teacher_order: tl.tensor,
    teacher_scales: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    match: tl.tensor,
    match_stride: tl.tensor,
    beta: tl.tensor,
    tile_sums: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    V: tl.tensor,
    kept: tl.tensor,
    SUMS: tl.constexpr,
    KIND: tl.constexpr,
    CENTRED: tl.constexpr,
    PROBABILITIES: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """`tile_sums` is [rows, tiles, 3]: each tile's part of the divergence, centre and residual."""
    row, start = row_and_start(V, BN)
    columns, stride = start + tl.arange(0, BN), match_stride.to(tl.int64)
    match += row
    z, log_p = _log_probs(
        load_values(student, student_order, row, columns, V, False),
        student.softcap,
        columns < V,
        tl.load(student_scales + row),
        tl.load(match + MATCH.STUDENT_LOGSUMEXP * stride),
        FINITE=CENTRED,
    )
    teacher_scale = tl.load(teacher_scales + row)
    teacher_z, log_t = _log_probs(
        load_values(teacher, teacher_order, row, columns, V, PROBABILITIES),
        teacher.softcap,
        columns < V,
        teacher_scale,
        tl.load(match + MATCH.TEACHER_LOGSUMEXP * stride),
        FINITE=True,
    )
    t_is_zero = teacher_z == _floor(teacher_scale)
    p, t, terms, by_p = divergence_terms(log_p, log_t, t_is_zero, beta, KIND)

    tile_sums += 3 * tl.program_id(0).to(tl.int64)
    if SUMS:
        tl.store(tile_sums, tl.sum(terms))
        tl.store(tile_sums + 1, tl.sum(p * by_p) if CENTRED else 0.0)
    if out is not None:
        weight = tl.load(match + MATCH.DIVERGENCE_WEIGHT * stride).to(tl.float32)
        label_weight = tl.load(match + MATCH.LABEL_WEIGHT * stride).to(tl.float32)
        gradient = tl.zeros((BN,), tl.float32)
        # Branches, so that a part of weight 0 is left out even where it is NaN.
        if weight != 0:
            if CENTRED:
                centre = tl.load(match + MATCH.CENTRE * stride).to(tl.float32)
                gradient = (
                    p * (by_p - centre) * (weight * (1.0 - beta) if KIND == KINDS.JSD else weight)
                )
            else:
                gradient = (p - t) * weight
        if label_weight != 0:
            at_label = columns == (tl.load(labels + row) - first_id).to(tl.int32)
            miss = tl.load(match + MATCH.LABEL_MISS * stride).to(tl.float32)
            gradient += tl.where(at_label, -miss, p) * label_weight
        gradient = tl.where(columns < kept, times_slope(gradient, z, student.softcap), 0.0)
        rounded, widened = round_to(gradient, out.dtype.element_ty)
        tl.store(out + row * out_stride + columns, rounded, columns < kept)
        tl.store(tile_sums + 2, tl.sum(widened - gradient))


@triton.jit
def _row_total(first: tl.tensor, tiles: tl.tensor, BT: tl.constexpr) -> tl.tensor:
    total = tl.zeros((BT,), tl.float64)
    for start in range(0, tiles, BT):
        places = start + tl.arange(0, BT)
        total += tl.load(first + 3 * places, places < tiles, other=0.0).to(tl.float64)
    return tl.sum(total)


@kernel(num_warps=1)
def _add_tiles(
    tile_sums: tl.tensor, sums: tl.tensor, residuals: tl.tensor, tiles: tl.tensor, BT: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tile_sums += 3 * row * tiles
    if sums is not None:
        tl.store(sums + row, _row_total(tile_sums, tiles, BT))
        tl.store(sums + row + tl.num_programs(0), _row_total(tile_sums + 1, tiles, BT))
    if residuals is not None:
        tl.store(residuals + row, _row_total(tile_sums + 2, tiles, BT))


def divergence(
    student: Values,
    teacher: Values,
    labels: Tensor,
    match: Tensor,
    objective: Objective,
    sums: bool,
    gradient: Tensor | None,
    residual: Tensor,
) -> Tensor | None:
    (rows, columns), tile = student.shape, tile_table.DIVERGENCE_TILE
    tiles = ceil_div(columns, tile.columns)
    tile_sums = residual.new_empty(rows, tiles, 3)
    stride, kept = (0, 0) if gradient is None else (gradient.stride(0), gradient.shape[1])
    _divergence(
        rows * tiles, *stored_arguments(student), *stored_arguments(teacher), labels,
        student.first_id, match, match.stride(0), objective.beta, tile_sums, gradient, stride,
        columns, kept, sums, int(objective.kind), objective.kind.is_centred,
        teacher.are_probabilities, tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    totals = match.new_empty(2, rows) if sums else None
    _add_tiles(rows, tile_sums, totals, None if gradient is None else residual, tiles, _TILES)
    return totals
