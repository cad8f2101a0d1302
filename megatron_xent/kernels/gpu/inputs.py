"""A first look at the labels and the weight. Each is one program that leaves the host a flag."""

import torch
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.constants import BAD, IGNORED
from megatron_xent.kernels.gpu.jit import kernel

_TOKENS = 4096
_SAMPLED_ROWS, _DEPTH = 16, 1024
_LARGE_OFFSET = 2.0  # times the rows' spread; there the drift is a quarter of bf16's rounding


@kernel()
def _read_labels(
    labels: tl.tensor,
    weights: tl.tensor,
    ignore_index: tl.int64,
    vocab_size: tl.tensor,
    out: tl.tensor,
    any_bad: tl.tensor,
    count: tl.tensor,
    mean_factor: tl.tensor,
    N: tl.tensor,
    BM: tl.constexpr,
) -> None:
    bad, counted = tl.zeros((BM,), tl.int32), tl.zeros((BM,), tl.int32)
    total = tl.zeros((BM,), tl.float32)
    for start in range(0, N, BM):
        rows = start + tl.arange(0, BM)
        ids = tl.load(labels + rows, rows < N, other=0).to(tl.int64)
        weight = tl.where((rows < N) & (ids != ignore_index), 1.0, 0.0)
        if weights is not None:
            weight = tl.load(weights + rows, weight != 0, other=0.0)
        ids = tl.where(weight == 0, IGNORED, tl.where((ids >= 0) & (ids < vocab_size), ids, BAD))
        tl.store(out + rows, ids, rows < N)
        bad |= (ids == BAD).to(tl.int32)
        counted += (ids != IGNORED).to(tl.int32)
        total += weight
    tl.store(any_bad, tl.max(bad))
    tl.store(count, tl.sum(counted))
    summed = tl.sum(total).to(tl.float64)
    tl.store(mean_factor, tl.where(summed == 0, 0.0, 1.0 / summed))


def read_labels(
    labels: Tensor, weights: Tensor | None, ignore_index: int, vocab_size: int, like: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ids = torch.empty_like(labels, dtype=torch.int64)
    (any_bad, count), mean_factor = (
        like.new_empty(2, dtype=torch.int32).unbind(),
        like.new_empty(()),
    )
    _read_labels[(1,)](
        labels,
        weights,
        ignore_index,
        vocab_size,
        ids,
        any_bad,
        count,
        mean_factor,
        len(labels),
        _TOKENS,
        num_warps=16,
    )
    return ids, any_bad, count, mean_factor


@kernel("w", "w_strides", "H")
def _has_large_offset(
    w: tl.tensor,
    w_strides: tl.tuple,
    out: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    RATIO: tl.constexpr,
    BV: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    rows = tl.arange(0, BV).to(tl.int64) * V // BV
    excess = tl.zeros((BH,), tl.float32)
    for start in range(0, H, BH):
        depths = (start + tl.arange(0, BH)).to(tl.int64)[None, :]
        at = w + rows[:, None] * w_strides[0] + depths * w_strides[1]
        sample = tl.load(at, depths < H, other=0.0).to(tl.float32)
        mean = tl.sum(sample, 0) / BV
        variance = tl.sum(sample * sample, 0) / BV - mean * mean
        excess += mean * mean - RATIO * RATIO * variance
    tl.store(out, (tl.sum(excess) > 0).to(tl.int32))


def has_large_offset(weight: Tensor) -> Tensor | None:
    flag = weight.new_empty((), dtype=torch.int32)
    _has_large_offset[(1,)](
        weight, weight.stride(), flag, *weight.shape, _LARGE_OFFSET, _SAMPLED_ROWS, _DEPTH
    )
    return flag
