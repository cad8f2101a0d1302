"""Finishes the operands and the results of the backward GEMMs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import label_columns
from megatron_xent.kernels.interface import Correction
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.slots import Replacements

_ROWS, _DEPTH = 4, 1024
_SLOT_ROWS, _SLOTS = 16, 16
_REPLACED_SLOTS, _RECOUNTED_COLUMNS = 128, 4096


def slab_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


@triton.jit
def _over_scale(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if scales is not None:
        scale = tl.load(scales + rows, inside, other=0.0)
        values = tl.where(scale != 0, values.to(tl.float64) / scale, 0.0).to(tl.float32)
    return values


@kernel()
def _add_slots(
    slab: tl.tensor,
    row_stride: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    residuals: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    rounding = tl.zeros((BM, BK), tl.float32)
    for start in range(0, K, BK):
        places = start + tl.arange(0, BK)[None, :]
        entries = rows[:, None] * K + places
        columns = tl.load(ids + entries, (rows < N)[:, None] & (places < K), other=-1) - first_id
        inside = (columns >= 0) & (columns < V)
        at = slab + rows[:, None] * row_stride + columns
        exact = tl.load(at, inside, other=0.0).to(tl.float32)
        added = tl.load(values + entries, inside, other=0.0)
        exact += _over_scale(added, scales, rows[:, None], (rows < N)[:, None])
        rounded = exact.to(slab.dtype.element_ty)
        tl.store(at, rounded, inside)
        rounding += rounded.to(tl.float32) - exact
    if residuals is not None:
        before = tl.load(residuals + rows, rows < N)
        tl.debug_barrier()  # several threads may read a row's residual, and one writes it
        tl.store(residuals + rows, before + tl.sum(rounding, 1), rows < N)


def add_slots(
    slab: Tensor,
    first_id: int,
    ids: Tensor,
    values: Tensor,
    residual: Tensor | None,
    scale: Tensor | None = None,
) -> None:
    _add_slots(
        ceil_div(len(slab), _SLOT_ROWS), slab, slab.stride(0), first_id, ids.contiguous(),
        values.contiguous(), scale, residual, *slab.shape, ids.shape[1], _SLOT_ROWS, _SLOTS,
    )  # fmt: skip


@kernel("slab", "row_stride", "V")
def _replace_slots(
    slab: tl.tensor,
    row_stride: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    changes: tl.tensor,
    scales: tl.tensor,
    restarts: tl.tensor,
    residuals: tl.tensor,
    V: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
    BN: tl.constexpr,
    RECOUNTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slab += row * row_stride
    restart, errors = tl.load(restarts + row), tl.zeros((BK,), tl.float32)
    for start in range(0, K, BK):
        places = start + tl.arange(0, BK)
        columns = tl.load(ids + row * K + places, places < K, other=-1) - first_id
        inside = (columns >= 0) & (columns < V)
        exact = _over_scale(tl.load(values + row * K + places, inside), scales, row, True)
        change = _over_scale(tl.load(changes + row * K + places, inside), scales, row, True)
        old = tl.load(slab + columns, inside).to(tl.float32)
        rounded = exact.to(slab.dtype.element_ty)
        tl.debug_barrier()  # several threads may read an entry, and one writes it
        tl.store(slab + columns, rounded, inside)
        new = rounded.to(tl.float32)
        error = tl.where(restart, -change if RECOUNTS else new - exact, new - (old + change))
        errors += tl.where(inside, error, 0.0)
    if residuals is not None:
        before, sums = tl.where(restart, 0.0, tl.load(residuals + row)), tl.zeros((BN,), tl.float32)
        tl.debug_barrier()  # likewise, and the row's new entries are about to be read
        if RECOUNTS:
            for start in range(0, V * restart.to(tl.int32), BN):
                along = start + tl.arange(0, BN)
                sums += tl.load(slab + along, along < V, other=0.0).to(tl.float32)
        tl.store(residuals + row, before + tl.sum(sums) + tl.sum(errors))


def replace_slots(
    slab: Tensor, first_id: int, slots: Replacements, residual: Tensor | None, recounts: bool
) -> None:
    _replace_slots(
        slab.shape[0], slab, slab.stride(0), first_id, slots.ids, slots.values, slots.changes,
        slots.scale, slots.restarts, residual, slab.shape[1], slots.ids.shape[1], _REPLACED_SLOTS,
        _RECOUNTED_COLUMNS, recounts,
    )  # fmt: skip


@kernel("source", "strides", "out", "second", "second_strides", "second_out", "w", "w_strides", "H")
def _scale_rows(
    source: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    second: tl.tensor,
    second_strides: tl.tuple,
    second_out: tl.tensor,
    residuals: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    labels: tl.tensor,
    first_id: tl.tensor,
    V: tl.tensor,
    scales: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    BM: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    depths = (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64)[None, :]
    inside, at = (rows < N)[:, None] & (depths < H), rows[:, None] * H + depths
    scale = tl.load(scales + rows, rows < N)[:, None]
    tile = tl.load(source + rows[:, None] * strides[0] + depths * strides[1], inside).to(tl.float32)
    if residuals is not None:
        columns = tl.maximum(label_columns(labels, rows, N, first_id, V), 0).to(tl.int64)
        common = tl.load(w + columns[:, None] * w_strides[0] + depths * w_strides[1], inside)
        tile -= tl.load(residuals + rows, rows < N)[:, None] * common.to(tl.float32)
    tl.store(out + at, tl.where(scale == 0, 0.0, tile * scale), inside)
    if second is not None:
        second += rows[:, None] * second_strides[0] + depths * second_strides[1]
        tile = tl.load(second, inside).to(tl.float32)
        tl.store(second_out + at, tl.where(scale == 0, 0.0, tile * scale), inside)


def scale_rows(
    source: Tensor,
    scale: Tensor,
    out: Tensor,
    correction: Correction | None = None,
    second: tuple[Tensor, Tensor] | None = None,
) -> None:
    rows, depth = source.shape
    corrects: tuple = None, None, None, None, 0, 0
    if correction is not None:
        residual, weight, labels, first_id = correction
        corrects = residual, weight, weight.stride(), labels, first_id, weight.shape[0]
    _scale_rows(
        (ceil_div(rows, _ROWS), ceil_div(depth, _DEPTH)), *_copy(source, out),
        *((None, None, None) if second is None else _copy(*second)),
        *corrects, scale, rows, depth, _ROWS, _DEPTH,
    )  # fmt: skip


def _copy(source: Tensor, out: Tensor) -> tuple[Tensor, tuple[int, ...], Tensor]:
    if source.stride(1) != 1:  # that stride may change with N, and must not compile a new kernel
        source = source.contiguous()
    return source, source.stride(), out
