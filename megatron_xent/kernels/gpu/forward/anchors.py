"""Gives each row an anchor before the GEMM starts, so that the GEMM needs no running maximum."""

import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.gpu.constants import INF, LOG2E
from megatron_xent.kernels.gpu.forward.tile_statistics import LIFT, rows_to_compute
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import allowed_columns, label_columns, with_words
from megatron_xent.kernels.gpu.softcap import capped
from megatron_xent.kernels.sizes import ceil_div

_ROWS, _DEPTH = 4, 1024
# This sum rounds unlike the GEMM's. Past either bound, their exponents could be far apart.
_LARGEST_EXPONENT, _LARGEST_FACTOR = tl.constexpr(2.0**14), tl.constexpr(2.0**10)


@kernel("x", "x_stride", "w", "w_strides", "H")
def _anchors(
    x: tl.tensor, x_stride: tl.tensor, w: tl.tensor, w_strides: tl.tuple, bias: tl.tensor,
    scales: tl.tensor, softcap: tl.tensor, labels: tl.tensor, first_id: tl.tensor,
    bits: tl.tensor, words: tl.tensor, out: tl.tensor, claims: tl.tensor, census: tl.tensor,
    obeys: tl.tensor, N: tl.tensor, V: tl.tensor, H: tl.tensor, BM: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(claims, 0, tl.program_id(0) == 0)
    N = rows_to_compute(N, census, obeys)
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    columns = label_columns(labels, rows, N, first_id, V)
    # The label is likely to be near the maximum. If it is masked or on another rank, any will do.
    if bits is None:
        columns = tl.maximum(columns, 0)
    else:
        word = tl.load(bits + rows * words + columns // 32, columns >= 0, other=0)
        allowed = allowed_columns(bits, words, rows, N, 0, 256)
        first = tl.min(tl.where(allowed, tl.arange(0, 256)[None, :], V), 1)
        columns = tl.where((word >> (columns & 31)) & 1 != 0, columns, first)
    found = (rows < N) & (columns < V)

    products = tl.zeros((BM, BH), tl.float32)
    for start in range(0, H, BH):
        depths = (start + tl.arange(0, BH)).to(tl.int64)[None, :]
        inside = found[:, None] & (depths < H)
        left = tl.load(x + rows[:, None] * x_stride + depths, inside, other=0.0)
        at = w + columns.to(tl.int64)[:, None] * w_strides[0] + depths * w_strides[1]
        products += left.to(tl.float32) * tl.load(at, inside, other=0.0).to(tl.float32)
    raw = tl.sum(products, 1)
    if bias is not None:
        raw += tl.load(bias + columns, found, other=0.0)
    to_log2 = tl.load(scales + rows, found, other=0.0) * LOG2E
    exponent = capped(raw, softcap) * to_log2
    is_usable = found & (tl.abs(exponent) < _LARGEST_EXPONENT) & (to_log2 < _LARGEST_FACTOR)
    anchor = tl.where(is_usable, tl.floor(exponent) + LIFT, -INF)
    tl.store(out + rows, anchor, rows < N)


def find_anchors(
    block: Product, labels: Tensor, bits: Tensor | None, table: Tensor, claims: Tensor,
    gate: tuple[Tensor, int],
) -> None:  # fmt: skip
    """-inf for a row without a usable logit, whose tiles then take their own maxima as bases.

    It also zeroes the GEMM's counter of `claims`, which saves a launch.
    """
    hidden, weight, bias, scale, softcap, first_id = block
    rows = hidden.shape[0]
    _anchors(
        ceil_div(rows, _ROWS), hidden, hidden.stride(0), weight, weight.stride(), bias,
        scale, softcap, labels, first_id, *with_words(bits), table, claims, *gate,
        rows, *weight.shape, _ROWS, _DEPTH,
    )  # fmt: skip
