"""W or X in e4m3, transposed, with one scale a channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels import fp8
from megatron_xent.kernels.fp8 import Operand
from megatron_xent.kernels.gpu.fp8.packing import BLOCK, QUARTER, store_transposed
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.sizes import ceil_div, round_up

_OPERAND_LIMIT = tl.constexpr(fp8.OPERAND_LIMIT)
_SEARCHED_ROWS = 256  # by one program, which then needs one atomic a channel


@triton.jit
def _load_exact(
    matrix: tl.tensor, strides: tl.tuple, centre: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    channels: tl.tensor, K: tl.tensor, H: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Centred and scaled, in fp32. 0 out of bounds."""
    at = rows.to(tl.int64)[:, None] * strides[0] + channels.to(tl.int64)[None, :] * strides[1]
    inside = (rows < K)[:, None] & (channels < H)[None, :]
    exact = tl.load(matrix + at, inside, other=0.0).to(tl.float32)
    if centre is not None:
        exact = tl.where(inside, exact - tl.load(centre + channels, channels < H)[None, :], 0.0)
    if scales is not None:
        scale = tl.load(scales + rows, rows < K, other=0.0)[:, None]
        exact = tl.where(scale == 0, 0.0, exact * scale)  # such a row may be NaN
    return exact


@kernel("matrix", "strides", "H", **SAME_BITS)
def _channel_tops(
    matrix: tl.tensor, strides: tl.tuple, centre: tl.tensor, scales: tl.tensor, tops: tl.tensor,
    K: tl.tensor, H: tl.tensor, BK: tl.constexpr,
) -> None:  # fmt: skip
    pieces = tl.cdiv(H, BLOCK)
    channels = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    top = tl.zeros((QUARTER, BLOCK), tl.float32)
    for start in tl.static_range(0, BK, QUARTER):
        rows = tl.program_id(0) // pieces * BK + start + tl.arange(0, QUARTER)
        exact = _load_exact(matrix, strides, centre, scales, rows, channels, K, H)
        top = tl.maximum(top, tl.abs(exact))
    # Positive floats are ordered as their bits are.
    bits = tl.max(top, 0).to(tl.int32, bitcast=True)
    tl.atomic_max(tops + channels, bits, channels < H, sem="relaxed")


@kernel("matrix", "strides", "out", "H", num_warps=8, **SAME_BITS)
def _round_operand(
    matrix: tl.tensor, strides: tl.tuple, centre: tl.tensor, scales: tl.tensor, tops: tl.tensor,
    out: tl.tensor, K: tl.tensor, H: tl.tensor,
) -> None:  # fmt: skip
    pieces = tl.cdiv(H, BLOCK)
    block, first_channel = tl.program_id(0) // pieces, tl.program_id(0) % pieces * BLOCK
    channels = first_channel + tl.arange(0, BLOCK)
    top = tl.load(tops + channels, channels < H, other=1.0)
    factor = tl.div_rn(tl.full((BLOCK,), _OPERAND_LIMIT, tl.float32), top)[None, :]
    quarters: tl.tuple = ()
    for quarter in tl.static_range(4):
        rows = block * BLOCK + 4 * tl.arange(0, QUARTER) + quarter
        exact = _load_exact(matrix, strides, centre, scales, rows, channels, K, H)
        quarters += ((exact * factor).to(tl.float8e4nv),)
    row_stride = tl.cdiv(K, BLOCK) * BLOCK
    out += first_channel.to(tl.int64) * row_stride + block * BLOCK
    store_transposed(out, row_stride, quarters, H - first_channel)


def fp8_operand(matrix: Tensor, centre: Tensor | None, scale: Tensor | None) -> Operand:
    rows, channels = matrix.shape
    if scale is not None and matrix.stride(1) != 1:
        matrix = matrix.contiguous()  # X's stride may change with N, and must compile nothing new
    tops = matrix.new_full((channels,), fp8.LEAST_TOP, dtype=torch.float32)
    values = matrix.new_empty(channels, round_up(rows, fp8.BLOCK), dtype=torch.float8_e4m3fn)
    source, pieces = (matrix, matrix.stride(), centre, scale), ceil_div(channels, fp8.BLOCK)
    _channel_tops(
        ceil_div(rows, _SEARCHED_ROWS) * pieces, *source, tops.view(torch.int32), rows, channels,
        _SEARCHED_ROWS,
    )  # fmt: skip
    _round_operand(ceil_div(rows, fp8.BLOCK) * pieces, *source, tops, values, rows, channels)
    return Operand(values, tops)
