"""What goes into the backward GEMMs, and what comes out of them."""

import torch
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import ceil_div
from megatron_xent.kernels.gpu.gemm import aligned_rows
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import label_columns

_ROWS, _DEPTH = 4, 1024
_SLOT_ROWS, _SLOTS = 16, 16


def slab_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


@kernel()
def _add_slots(
    slab: tl.tensor,
    row_stride: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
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
        exact += tl.load(values + entries, inside, other=0.0)
        rounded = exact.to(slab.dtype.element_ty)
        tl.store(at, rounded, inside)
        rounding += rounded.to(tl.float32) - exact
    if residuals is not None:
        before = tl.load(residuals + rows, rows < N)
        tl.debug_barrier()  # several threads may read a row's residual, and one writes it
        tl.store(residuals + rows, before + tl.sum(rounding, 1), rows < N)


def add_slots(
    slab: Tensor, first_id: int, ids: Tensor, values: Tensor, residual: Tensor | None = None
) -> Tensor | None:
    _add_slots[(ceil_div(len(slab), _SLOT_ROWS),)](
        slab,
        slab.stride(0),
        first_id,
        ids.contiguous(),
        values.contiguous(),
        residual,
        *slab.shape,
        ids.shape[1],
        _SLOT_ROWS,
        _SLOTS,
    )
    return residual


@kernel("source", "strides", "w", "w_strides", "out", "H")
def _scale_rows(
    source: tl.tensor,
    strides: tl.tuple,
    scales: tl.tensor,
    residuals: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    labels: tl.tensor,
    first_id: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    BM: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    depths = (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64)[None, :]
    inside = (rows < N)[:, None] & (depths < H)
    tile = tl.load(source + rows[:, None] * strides[0] + depths * strides[1], inside).to(tl.float32)
    if residuals is not None:
        # A rounded row of G doesn't sum to what it should, so whatever all rows of W have in common
        # leaks into dX. Any row of W holds that part. The label's also undoes its slot's rounding.
        columns = tl.maximum(label_columns(labels, rows, N, first_id, V), 0).to(tl.int64)
        common = tl.load(w + columns[:, None] * w_strides[0] + depths * w_strides[1], inside)
        tile -= tl.load(residuals + rows, rows < N)[:, None] * common.to(tl.float32)
    scale = tl.load(scales + rows, rows < N)[:, None]
    tl.store(out + rows[:, None] * H + depths, tl.where(scale == 0, 0.0, tile * scale), inside)


def scale_rows(hidden: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = hidden.new_empty(hidden.shape, dtype=dtype)
    scale_rows_into(aligned_rows(hidden), scale, None, None, None, 0, out)
    return out


def scale_rows_into(
    product: Tensor,
    scale: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    labels: Tensor | None,
    first_id: int,
    out: Tensor,
) -> None:
    rows, depth = product.shape
    _scale_rows[ceil_div(rows, _ROWS), ceil_div(depth, _DEPTH)](
        product,
        product.stride(),
        scale,
        residual,
        weight,
        None if weight is None else weight.stride(),
        labels,
        first_id,
        out,
        rows,
        0 if weight is None else len(weight),
        depth,
        _ROWS,
        _DEPTH,
    )
