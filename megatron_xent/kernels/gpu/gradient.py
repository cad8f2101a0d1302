"""G, a softmax's gradient: from a second GEMM, from dense logits, or from what forward kept."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.constants import COEFFICIENT, LOG2E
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
from megatron_xent.kernels.gpu.instructions import fast_log2, round_to
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.kept_logits import unpacked_logits
from megatron_xent.kernels.gpu.logit_tiles import (
    Stored,
    allowed_columns,
    beyond,
    label_columns,
    load_values,
    row_and_start,
    stored_arguments,
    with_words,
)
from megatron_xent.kernels.gpu.softcap import capped, caps_quickly, times_slope
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.tables import TOP_TOLERANCE

_UNDERFLOW = tl.constexpr(-1024.0)  # any exponent whose power is 0


@triton.jit
def _field(
    table: tl.tensor, stride: tl.tensor, field: tl.constexpr, rows: tl.tensor, N: tl.tensor
) -> tl.tensor:
    return tl.load(table + field * stride.to(tl.int64) + rows, rows < N, other=0.0)


@triton.jit
def _from_powers(
    powers: tl.tensor,
    exponents: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    TOLERANCE: tl.constexpr,
) -> tl.tensor:
    """`TOLERANCE` is None where the coefficients LOG and CONSTANT are 0."""
    linear = _field(table, stride, COEFFICIENT.LINEAR, rows, N)[:, None]
    if TOLERANCE is None:
        gradient = powers * linear
    else:
        below = exponents - _field(table, stride, COEFFICIENT.TOP, rows, N)[:, None]
        # A confident row's gradient is smaller than the rounding error of its top exponent.
        below = tl.where(below > -TOLERANCE, 0.0, tl.maximum(below, _UNDERFLOW))
        factor = tl.fma(below, _field(table, stride, COEFFICIENT.LOG, rows, N)[:, None], linear)
        constant = _field(table, stride, COEFFICIENT.CONSTANT, rows, N)[:, None]
        gradient = tl.fma(powers, factor, constant)
    return gradient


@triton.jit
def _exponents(
    z: tl.tensor, table: tl.tensor, stride: tl.tensor, rows: tl.tensor, N: tl.tensor
) -> tl.tensor:
    to_log2 = _field(table, stride, COEFFICIENT.TO_LOG2, rows, N)
    base = _field(table, stride, COEFFICIENT.BASE, rows, N)
    return tl.fma(z, to_log2[:, None], -base[:, None])


@triton.jit
def _from_logits(
    z: tl.tensor,
    softcap: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    TOLERANCE: tl.constexpr,
) -> tl.tensor:
    exponents = _exponents(z, table, stride, rows, N)
    gradient = _from_powers(tl.exp2(exponents), exponents, table, stride, rows, N, TOLERANCE)
    return times_slope(gradient, z, softcap)


@triton.jit
def _without_skipped(
    gradient: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    label: tl.tensor,
    is_dead: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
) -> tl.tensor:
    """Selects, and doesn't multiply: what is skipped may be inf or NaN."""
    BN: tl.constexpr = gradient.shape[1]
    if bits is not None:
        gradient = tl.where(allowed_columns(bits, words, rows, N, start, BN), gradient, 0.0)
    is_special = is_dead | ((label >= start) & (label < start + BN))
    if (tl.max(is_special.to(tl.int32)) > 0) | (start + BN > V):
        places, end = tl.arange(0, BN)[None, :], tl.where(is_dead, 0, V - start)[:, None]
        at_label = beyond(places, (label - start)[:, None]) == 0
        gradient = tl.where(at_label | (beyond(places, end) >= 0), 0.0, gradient)
    return gradient


@kernel("x", "w", "linear", "out", "bounds", **SAME_BITS)
def _product_gradient(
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
    table: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    bounds: tl.tuple,
    residuals: tl.tensor,
    TOLERANCE: tl.constexpr,
    WHOLE_SUMS: tl.constexpr,
    QUICK_CAP: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(N, BM), tl.cdiv(V, BN)
    tile, lanes = tl.program_id(0), tl.arange(0, THREADS)
    while tile < tiles_m * tiles_n:
        if claims is not None:
            ticket = claim(claims, lanes)
        m, n = tile_position(tile, tiles_m, tiles_n, GROUP)
        row, start = m * BM, n * BN
        rows = row + tl.arange(0, BM)
        label = label_columns(labels, rows, N, first_id, V)
        is_dead = _field(table, stride, COEFFICIENT.SCALE, rows, N) == 0
        raw = product_tile(x, w, linear, row, start, N, V, BM, BN, BK, PRECISION)
        z = capped(raw, linear.softcap, QUICK_CAP)
        gradient = _from_logits(z, linear.softcap, table, stride, rows, N, TOLERANCE)
        gradient = _without_skipped(gradient, rows, start, label, is_dead, bits, words, N, V)
        rounded, widened = round_to(gradient, DTYPE)
        residual = tl.sum(widened if WHOLE_SUMS else widened - gradient, 1)
        tl.store(residuals + n.to(tl.int64) * N + rows, residual, rows < N)
        store_tile(out, bounds, row, start, N, rounded)
        tile = NO_TILE if claims is None else claimed_tile(ticket, lanes)


@kernel("stored", "out", "out_stride", "V")
def _values_gradient(
    stored: Stored,
    order: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    bits: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    residuals: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BN: tl.constexpr,
    TOLERANCE: tl.constexpr,
    ADD: tl.constexpr,
    WHOLE_SUMS: tl.constexpr,
) -> None:
    row, start = row_and_start(V, BN)
    rows, columns = row + tl.arange(0, 1), start + tl.arange(0, BN)[None, :]
    z = capped(load_values(stored, order, row, columns, V, False), stored.softcap)
    gradient = _from_logits(z, stored.softcap, table, stride, rows, N, TOLERANCE)
    label = label_columns(labels, rows, N, first_id, V)
    is_dead = _field(table, stride, COEFFICIENT.SCALE, rows, N) == 0
    gradient = _without_skipped(gradient, rows, start, label, is_dead, bits, words, N, V)
    at = out + row * out_stride + columns
    if ADD:
        gradient += tl.load(at, columns < V, other=0.0).to(tl.float32)
    rounded, widened = round_to(gradient, out.dtype.element_ty)
    tl.store(at, rounded, columns < V)
    if residuals is not None:
        residual = tl.sum(widened if WHOLE_SUMS else widened - gradient, 1)
        tl.store(residuals + (start // BN).to(tl.int64) * N + rows, residual)


def softmax_gradient(
    block: Block,
    labels: Tensor,
    bits: Tensor | None,
    coefficients: Tensor,
    is_plain: bool,
    out: Tensor,
    add: bool,
    residual: Tensor | None,
    whole_sums: bool,
) -> None:
    tolerance = None if is_plain else TOP_TOLERANCE[torch.float32]
    if isinstance(block, Product):
        assert residual is not None and not add
        tile = tile_table.gemm_tile(block.weight)
        residuals = residual.new_empty(ceil_div(out.shape[1], tile.columns), len(out))
        claims = labels.new_zeros(1, dtype=torch.int32)
        launch_gemm(
            _product_gradient, block, tile, out, claims, labels, *with_words(bits), coefficients,
            coefficients.stride(0), *destination(out, tile), residuals,
            tolerance, whole_sums, caps_quickly(block),
        )  # fmt: skip
        torch.sum(residuals, 0, out=residual)
        return
    (rows, columns), piece = block.shape, tile_table.GRADIENT_TILE
    pieces = ceil_div(columns, piece.columns)
    sums = None if residual is None else residual.new_empty(pieces, rows)
    stored, order, _ = stored_arguments(block)
    _values_gradient(
        rows * pieces, stored, order, labels, block.first_id, *with_words(bits),
        coefficients, coefficients.stride(0), out, out.stride(0), sums, rows, columns,
        piece.columns, tolerance, add, whole_sums, num_warps=piece.warps,
    )  # fmt: skip
    if sums is not None:
        torch.sum(sums, 0, out=residual)


@kernel("slab", "row_stride")
def _kept_gradient(
    slab: tl.tensor,
    row_stride: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    labels: tl.tensor,
    first_id: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    residuals: tl.tensor,
    summed_columns: tl.tensor,
    fills_slot: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    BN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOLERANCE: tl.constexpr,
    WHOLE_SUMS: tl.constexpr,
) -> None:
    """One program a row. WIDTH is that of forward's tiles if it kept logits, and None for E."""
    row = tl.program_id(0).to(tl.int64)
    slab += row * row_stride
    rows = row + tl.arange(0, 1)
    label, to_log2 = label_columns(labels, rows, N, first_id, V), tl.load(scales + row) * LOG2E
    is_dead = _field(table, stride, COEFFICIENT.SCALE, rows, N) == 0
    end = tl.cdiv(V, 8) * 8  # for 16-byte accesses; a slab's rows are padded
    sums = tl.zeros((1, BN), tl.float32)
    for start in range(0, V, BN):
        columns = start + tl.arange(0, BN)[None, :]
        entries = tl.load(slab + columns, columns < end, other=0.0)
        if WIDTH is None:
            powers = entries.to(tl.float32)
            exponents = tl.log2(powers) if entries.dtype == tl.float32 else fast_log2(powers)
        else:
            tops, depths = unpacked_logits(entries, slab, start, V, WIDTH)
            exponents = _exponents(tops, table, stride, rows, N) - depths
            powers = tl.exp2(exponents)
        gradient = _from_powers(powers, exponents, table, stride, rows, N, TOLERANCE)
        if softcap is not None:
            gradient = times_slope(gradient, tl.fma(depths, -1.0 / to_log2, tops), softcap)
        gradient = _without_skipped(gradient, rows, start, label, is_dead, None, 0, N, V)
        rounded, widened = round_to(gradient, slab.dtype.element_ty)
        tl.store(slab + columns, rounded, columns < end)
        sums += widened if WHOLE_SUMS else widened - gradient

    residual = tl.sum(sums, 1)
    if WHOLE_SUMS:
        has_label = label_columns(labels, rows, N, first_id, summed_columns) >= 0
        others = summed_columns - has_label.to(tl.int32)
        residual -= _field(table, stride, COEFFICIENT.SUM, rows, N)
        residual -= _field(table, stride, COEFFICIENT.CONSTANT, rows, N) * others
    slot = _field(table, stride, COEFFICIENT.SLOT, rows, N)
    rounded_slot, has_slot = slot.to(slab.dtype.element_ty), (label >= 0) & (fills_slot != 0)
    tl.debug_barrier()  # another thread has written 0 there
    tl.store(slab + label, rounded_slot, has_slot)
    residual += tl.where(has_slot, rounded_slot.to(tl.float32) - slot, 0.0)
    tl.store(residuals + rows, residual)


def gradient_from_kept(
    kept: Values,
    labels: Tensor,
    coefficients: Tensor,
    residual: Tensor,
    *,
    holds_e: bool,
    is_plain: bool,
    fills_slot: bool,
    summed_columns: int,
) -> None:
    slab, piece = kept.values, tile_table.KEPT_TILE
    rows, columns = slab.shape
    tolerance = None if is_plain else TOP_TOLERANCE[slab.dtype if holds_e else torch.float32]
    width = None if holds_e else tile_table.gemm_tile(slab).columns
    _kept_gradient(
        rows, slab, slab.stride(0), kept.scale, kept.softcap, labels, kept.first_id,
        coefficients, coefficients.stride(0), residual, summed_columns, int(fills_slot),
        rows, columns, piece.columns, width, tolerance, summed_columns > 0, num_warps=piece.warps,
    )  # fmt: skip
