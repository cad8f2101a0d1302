"""Logits at listed ids and their gradients, by gathering rows. No sum depends on timing."""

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
_TOKENS, _WEIGHT_DEPTH = 4, 1024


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
    columns = tl.load(ids + row * K + places, places < K, other=-1) - first_id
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


@kernel("w", "w_strides", "out", "H")
def _hidden_gradient(
    w: tl.tensor, w_strides: tl.tuple, first_id: tl.tensor, ids: tl.tensor, values: tl.tensor,
    out: tl.tensor, V: tl.tensor, H: tl.tensor, K: tl.tensor, BK: tl.constexpr, BH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    depths = (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64)
    total = tl.zeros((BK, BH), tl.float32)
    for start in range(0, K, BK):
        places = start + tl.arange(0, BK)
        columns = tl.load(ids + row * K + places, places < K, other=-1) - first_id
        listed = (columns >= 0) & (columns < V)
        at = w + columns[:, None] * w_strides[0] + depths[None, :] * w_strides[1]
        rows = tl.load(at, listed[:, None] & (depths < H)[None, :], other=0.0).to(tl.float32)
        total += tl.load(values + row * K + places, listed, other=0.0)[:, None] * rows
    tl.store(out + row * H + depths, tl.sum(total, 0), depths < H)


def listed_hidden_gradient(weight: Tensor, first_id: int, ids: Tensor, values: Tensor) -> Tensor:
    out = values.new_empty(len(ids), weight.shape[1])
    _hidden_gradient(
        (len(ids), ceil_div(weight.shape[1], _DEPTH)), weight, weight.stride(), first_id, ids,
        values, out, *weight.shape, ids.shape[1], _IDS, _DEPTH,
    )  # fmt: skip
    return out


@kernel("x", "x_stride", "out", "out_strides", "H")
def _weight_gradient(
    x: tl.tensor, x_stride: tl.tensor, values: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    out: tl.tensor, out_strides: tl.tuple, bias_out: tl.tensor, H: tl.tensor, K: tl.tensor,
    BT: tl.constexpr, BH: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """One program owns a piece of one id's row, and takes that id's tokens in order."""
    column = tl.program_id(0).to(tl.int64)
    depths = (tl.program_id(1) * BH + tl.arange(0, BH)).to(tl.int64)
    first, stop = tl.load(bounds + column), tl.load(bounds + column + 1)
    total, bias_total = tl.zeros((BT, BH), tl.float32), tl.zeros((BT,), tl.float32)
    for start in range(first, stop, BT):
        places = start + tl.arange(0, BT)
        entries = tl.load(order + places, places < stop, other=0)
        gradients = tl.load(values + entries, places < stop, other=0.0)
        bias_total += gradients
        if out is not None:
            at = x + (entries // K)[:, None] * x_stride + depths[None, :]
            rows = tl.load(at, (places < stop)[:, None] & (depths < H)[None, :], other=0.0)
            total += gradients[:, None] * rows.to(tl.float32)
    if out is not None:
        target, result = out + column * out_strides[0] + depths * out_strides[1], tl.sum(total, 0)
        touched = depths < H
        if ADD:
            touched &= stop > first
            result += tl.load(target, touched, other=0.0).to(tl.float32)
        tl.store(target, result, touched)
    if bias_out is not None:
        tl.store(bias_out + column, tl.sum(bias_total), tl.program_id(1) == 0)


def listed_weight_gradient(
    hidden: Tensor, first_id: int, ids: Tensor, values: Tensor, weight_grad: Tensor | None,
    bias_grad: Tensor | None, add: bool,
) -> None:  # fmt: skip
    hidden, target = aligned_rows(hidden), bias_grad if weight_grad is None else weight_grad
    assert target is not None
    # A token without a gradient may have a NaN hidden state.
    ordered, order = ids.int().masked_fill(values == 0, -1).view(-1).sort(stable=True)
    edges = torch.arange(first_id, first_id + len(target) + 1, device=ids.device, dtype=torch.int32)
    bias_part = None if bias_grad is None else torch.empty_like(bias_grad)
    pieces = 1 if weight_grad is None else ceil_div(hidden.shape[1], _WEIGHT_DEPTH)
    _weight_gradient(
        (len(target), pieces), hidden, hidden.stride(0), values, order,
        torch.searchsorted(ordered, edges), weight_grad,
        None if weight_grad is None else weight_grad.stride(), bias_part, hidden.shape[1],
        ids.shape[1], _TOKENS, _WEIGHT_DEPTH, add,
    )  # fmt: skip
    if bias_grad is not None and bias_part is not None:
        bias_grad += bias_part
