"""The parts of dX and dW that are not rounded to FP8. No sum depends on timing."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.fp8 import MOST_HEAVY, NO_COLUMN, SplitSlab
from megatron_xent.kernels.gpu.gemm import aligned_rows
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.sizes import ceil_div

_NO_COLUMN = tl.constexpr(NO_COLUMN)
_IDS, _DEPTH = 4, 1024
_WINDOW, _ENTRIES, _WINDOW_DEPTH = 16, 32, 128
_ROWS_FOR_A_WINDOW = 2  # sizes the grid; programs take more windows if rows have more heavy entries


@kernel("w", "w_strides", "centre", "out", "H")
def _heavy_hidden_product(
    w: tl.tensor, w_strides: tl.tuple, centre: tl.tensor, sums: tl.tensor, columns: tl.tensor,
    values: tl.tensor, out: tl.tensor, H: tl.tensor, K: tl.constexpr, BK: tl.constexpr,
    BH: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    pieces = tl.cdiv(H, BH)
    row = (tl.program_id(0) // pieces).to(tl.int64)
    depths = (tl.program_id(0) % pieces * BH + tl.arange(0, BH)).to(tl.int64)
    columns, values, out = columns + row * K, values + row * K, out + row * H + depths
    count = tl.sum((tl.load(columns + tl.arange(0, K)) != _NO_COLUMN).to(tl.int32))
    total = tl.load(sums + row) * tl.load(centre + depths, depths < H)
    for start in range(0, count, BK):
        for place in tl.static_range(BK):
            column = tl.load(columns + start + place).to(tl.int64)
            at = w + column * w_strides[0] + depths * w_strides[1]
            gathered = tl.load(at, (column != _NO_COLUMN) & (depths < H), other=0.0)
            total += tl.load(values + start + place) * gathered.to(tl.float32)
    if ADD:
        total += tl.load(out, depths < H)
    tl.store(out, total, depths < H)


def heavy_hidden_product(
    out: Tensor, split: SplitSlab, weight: Tensor, centre: Tensor, add: bool
) -> None:
    rows, depth = out.shape
    _heavy_hidden_product(
        rows * ceil_div(depth, _DEPTH), weight, weight.stride(), centre, split.sums,
        split.heavy_columns, split.heavy_values, out, depth, MOST_HEAVY, _IDS, _DEPTH, add,
    )  # fmt: skip


@triton.jit
def _column_at(columns: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(columns + place, place < count, other=_NO_COLUMN)


@kernel("x", "x_stride", "out", "out_strides", "H", num_warps=2)
def _heavy_weight_product(
    x: tl.tensor, x_stride: tl.tensor, scales: tl.tensor, columns: tl.tensor, order: tl.tensor,
    values: tl.tensor, out: tl.tensor, out_strides: tl.tuple, N: tl.tensor, H: tl.tensor,
    K: tl.constexpr, BW: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the entries, sorted by column, in windows of BW. A window sums the columns that start
    in it, BT entries to an MMA, since in real text a common id is heavy in thousands of rows."""
    pieces, count = tl.cdiv(H, BH), N.to(tl.int64) * K
    depths = (tl.program_id(0) % pieces * BH + tl.arange(0, BH)).to(tl.int64)[None, :]
    places, lanes = tl.arange(0, BW), tl.arange(0, BT)
    window = tl.program_id(0).to(tl.int64) // pieces * BW
    while _column_at(columns, window, count) != _NO_COLUMN:
        own = tl.load(columns + window + places)
        before = tl.load(columns + window + places - 1, window + places > 0, other=-1)
        own = tl.where((own != before) & (own != _NO_COLUMN), own, -1)
        last, first = tl.max(own), window // BT * BT
        total = tl.zeros((BW, BH), tl.float32)
        while _column_at(columns, first, count) <= last:
            theirs, entries = tl.load(columns + first + lanes), tl.load(order + first + lanes)
            is_wanted = (theirs <= last) & (first + lanes >= window)
            at = x + (entries // K)[:, None] * x_stride + depths
            rows = tl.load(at, is_wanted[:, None] & (depths < H), other=0.0)
            gradients = tl.load(values + entries) * tl.load(scales + entries // K)
            exact = tl.where(own[:, None] == theirs[None, :], gradients[None, :], 0.0)
            high = exact.to(tl.bfloat16)  # with the low part, 16 bits
            total = tl.dot(high, rows, total)
            total = tl.dot((exact - high.to(tl.float32)).to(tl.bfloat16), rows, total)
            first += BT
        target = out + own.to(tl.int64)[:, None] * out_strides[0] + depths * out_strides[1]
        touched = (own >= 0)[:, None] & (depths < H)
        tl.store(target, tl.load(target, touched).to(tl.float32) + total, touched)
        window += tl.num_programs(0) // pieces * BW


def add_heavy_weight_product(out: Tensor, split: SplitSlab, hidden: Tensor, scale: Tensor) -> None:
    (rows, depth), hidden = hidden.shape, aligned_rows(hidden)
    columns, order = split.heavy_columns.view(-1).sort(stable=True)
    _heavy_weight_product(
        ceil_div(rows, _ROWS_FOR_A_WINDOW) * ceil_div(depth, _WINDOW_DEPTH), hidden,
        hidden.stride(0), scale, columns, order, split.heavy_values, out, out.stride(), rows, depth,
        MOST_HEAVY, _WINDOW, _ENTRIES, _WINDOW_DEPTH,
    )  # fmt: skip
