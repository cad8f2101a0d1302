"""Logits at listed ids, by gathering rows."""

import torch
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.gpu.constants import LOG2E
from megatron_xent.kernels.gpu.exponents import in_nats
from megatron_xent.kernels.gpu.gemm import aligned_rows, input_precision
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.logit_tiles import row_and_start
from megatron_xent.kernels.gpu.softcap import capped, caps_quickly
from megatron_xent.kernels.sizes import ceil_div

_MMA_IDS, _MMA_BYTES, _FINISHED = 64, 256, 128
_IDS, _DEPTH = 8, 512


@kernel("x", "x_stride", "w", "w_strides", "H", **SAME_BITS)
def _listed_logits(
    x: tl.tensor, x_stride: tl.tensor, w: tl.tensor, w_strides: tl.tuple, bias: tl.tensor,
    first_id: tl.tensor, ids: tl.tensor, out: tl.tensor, V: tl.tensor, H: tl.tensor, K: tl.tensor,
    BK: tl.constexpr, BH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """On tensor cores at the GEMM's PRECISION; or, if that is None, as a tree of fp32 sums."""
    ON_MMA: tl.constexpr = PRECISION is not None
    pieces = tl.cdiv(K, BK)
    row = (tl.program_id(0) // pieces).to(tl.int64)
    places = tl.program_id(0) % pieces * BK + tl.arange(0, BK)
    columns = tl.load(ids + row * K + places, places < K, other=-1).to(tl.int64) - first_id
    listed = (columns >= 0) & (columns < V)
    lanes = tl.arange(0, 16 if ON_MMA else 1)  # an MMA takes 16 tokens: this one, and zeros
    products = tl.zeros((BK, 16 if ON_MMA else BH), tl.float32)
    for start in range(0, H * tl.max(listed.to(tl.int32)), BH):
        depths = (start + tl.arange(0, BH)).to(tl.int64)[None, :]
        at = w + columns[:, None] * w_strides[0] + depths * w_strides[1]
        left = tl.load(at, listed[:, None] & (depths < H), other=0.0)
        at = x + (row + lanes[:, None]) * x_stride + depths
        right = tl.load(at, (lanes[:, None] == 0) & (depths < H), other=0.0)
        if ON_MMA:
            products = tl.dot(left, right.T, products, input_precision=PRECISION)
        else:
            products += left.to(tl.float32) * right.to(tl.float32)
    raw = tl.sum(tl.where(lanes[None, :] == 0, products, 0.0) if ON_MMA else products, 1)
    if bias is not None:
        raw += tl.load(bias + columns, listed, other=0.0)
    tl.store(out + row * K + places, tl.where(listed, raw, 0.0), places < K)


def listed_logits(block: Block, ids: Tensor, like_gemm: bool = False) -> Tensor:
    if isinstance(block, Values):
        columns = ids - block.first_id
        nearest = columns.clamp(0, block.shape[1] - 1)
        rows = torch.arange(len(ids), device=ids.device) if block.order is None else block.order
        return block.values[rows[:, None], nearest].float().masked_fill_(nearest != columns, 0)
    hidden, weight = aligned_rows(block.hidden), block.weight
    out = block.scale.new_empty(ids.shape)
    count, depth = (_MMA_IDS, _MMA_BYTES // weight.itemsize) if like_gemm else (_IDS, _DEPTH)
    _listed_logits(
        len(ids) * ceil_div(ids.shape[1], count), hidden, hidden.stride(0), weight,
        weight.stride(), block.bias, block.first_id, ids, out, *weight.shape, ids.shape[1],
        count, depth, input_precision(weight) if like_gemm else None,
    )  # fmt: skip
    return out


@kernel(**SAME_BITS)
def _finished_logits(
    raw: tl.tensor, scales: tl.tensor, softcap: tl.tensor, out: tl.tensor, K: tl.tensor,
    QUICK_CAP: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    row, start = row_and_start(K, BK)
    places = start + tl.arange(0, BK)
    z = capped(tl.load(raw + row * K + places, places < K, other=0.0), softcap, QUICK_CAP)
    tl.store(out + row * K + places, in_nats(z, tl.load(scales + row) * LOG2E), places < K)


def finished_logits(block: Block, raw: Tensor) -> Tensor:
    (rows, count), out = raw.shape, raw.new_empty(raw.shape, dtype=torch.float64)
    _finished_logits(
        rows * ceil_div(count, _FINISHED), raw.contiguous(), block.scale, block.softcap, out, count,
        isinstance(block, Product) and caps_quickly(block), _FINISHED,
    )  # fmt: skip
    return out
