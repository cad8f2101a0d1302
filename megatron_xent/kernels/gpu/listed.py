"""Checks listed ids, and finds their logits by gathering rows."""

import torch
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Values
from megatron_xent.kernels.gpu.constants import BAD, IGNORED, LOG2E
from megatron_xent.kernels.gpu.exponents import in_nats
from megatron_xent.kernels.gpu.gemm import aligned_rows, input_precision
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.logit_tiles import (
    Stored,
    load_values,
    row_and_start,
    stored_arguments,
)
from megatron_xent.kernels.gpu.softcap import capped, caps_quickly
from megatron_xent.kernels.listed import Faults
from megatron_xent.kernels.sizes import ceil_div

_MMA_IDS, _MMA_BYTES, _FINISHED = 64, 256, 128
_IDS, _DEPTH = 8, 512
_READ_ROWS, _READ_IDS = 8, 64


def new_faults(ids: Tensor, labels: Tensor, kinds: int) -> Faults:
    return Faults(labels.new_empty(ids.shape, dtype=torch.int8), labels.new_zeros(kinds))


@kernel()
def _read_ids(
    given: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    out_labels: tl.tensor,
    faults: tl.tensor,
    flag: tl.tensor,
    vocab_size: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    label, found = tl.load(labels + rows, rows < N, other=IGNORED), tl.zeros((BM, BK), tl.int32)
    for start in range(0, K, BK):
        places = start + tl.arange(0, BK)[None, :]
        at, inside = rows * K + places, (rows < N) & (places < K)
        ids = tl.load(given + at, inside, other=0).to(tl.int64)
        ids = tl.where(label == IGNORED, -1, ids)
        bad = ((ids < -1) | (ids >= vocab_size)).to(tl.int32)
        tl.store(out + at, tl.where(bad != 0, 0, ids), inside)
        tl.store(faults + at, bad, inside)
        found |= bad
    is_bad = tl.max(found, 1, keep_dims=True) != 0
    tl.store(out_labels + rows, tl.where(is_bad, BAD, label), rows < N)
    tl.store(flag, 1, tl.max(found) != 0)


def read_ids(ids: Tensor, labels: Tensor, vocab_size: int) -> tuple[Tensor, Tensor, Faults]:
    rows, count, faults = labels.shape[0], ids.shape[-1], new_faults(ids, labels, 1)
    out, out_labels = labels.new_empty(rows, count), labels.new_empty(rows)
    if rows:
        _read_ids(
            ceil_div(rows, _READ_ROWS), ids.contiguous(), labels, out, out_labels, *faults,
            vocab_size, rows, count, _READ_ROWS, _READ_IDS,
        )  # fmt: skip
    return out, out_labels, faults


@kernel("x", "x_stride", "w", "w_strides", "H", **SAME_BITS)
def _listed_logits(
    x: tl.tensor,
    x_stride: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    bias: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
    BH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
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


@kernel("stored")
def _listed_values(
    stored: Stored,
    order: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    V: tl.tensor,
    K: tl.tensor,
    BK: tl.constexpr,
) -> None:
    row, start = row_and_start(K, BK)
    places = start + tl.arange(0, BK)
    columns = tl.load(ids + row * K + places, places < K, other=-1) - first_id
    raw = load_values(stored, order, row, tl.where(columns < 0, V, columns), V, False)
    tl.store(out + row * K + places, raw, places < K)


def _from_values(block: Values, ids: Tensor) -> Tensor:
    (rows, count), (stored, order, scale) = ids.shape, stored_arguments(block)
    out, grid = scale.new_empty(rows, count), rows * ceil_div(count, _FINISHED)
    _listed_values(grid, stored, order, block.first_id, ids, out, block.shape[1], count, _FINISHED)
    return out


def listed_logits(block: Block, ids: Tensor, like_gemm: bool = False) -> Tensor:
    if isinstance(block, Values):
        return _from_values(block, ids)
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
    raw: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    out: tl.tensor,
    K: tl.tensor,
    QUICK_CAP: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row, start = row_and_start(K, BK)
    places = start + tl.arange(0, BK)
    z = capped(tl.load(raw + row * K + places, places < K, other=0.0), softcap, QUICK_CAP)
    tl.store(out + row * K + places, in_nats(z, tl.load(scales + row) * LOG2E), places < K)


def finished_logits(block: Block, raw: Tensor) -> Tensor:
    (rows, count), out = raw.shape, raw.new_empty(raw.shape, dtype=torch.float64)
    _finished_logits(
        rows * ceil_div(count, _FINISHED), raw.contiguous(), block.scale, block.softcap, out, count,
        caps_quickly(block), _FINISHED,
    )  # fmt: skip
    return out
