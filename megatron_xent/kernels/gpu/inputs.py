"""A call's first launch. One program sorts out the labels, and another samples the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.constants import BAD, CENSUS, IGNORED, SKIP_ONE_IN
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.interface import Labels
from megatron_xent.kernels.tables import DIGEST_BITS, DIGEST_FACTOR, Census

_TOKENS, _SAMPLED_ROWS, _DEPTH = tl.constexpr(4096), tl.constexpr(16), tl.constexpr(4096)
# Times the rows' spread. At this ratio, truncation adds a quarter of bf16's rounding error to dX.
_LARGE_OFFSET = tl.constexpr(2.0)
_DIGEST_FACTOR, _DIGEST_BITS = tl.constexpr(DIGEST_FACTOR), tl.constexpr(DIGEST_BITS)
_CENSUS_FIELDS = len(Census)


@triton.jit
def _has_large_offset(w: tl.tensor, w_strides: tl.tuple, V: tl.tensor, H: tl.tensor) -> tl.tensor:
    excess = tl.zeros((_DEPTH,), tl.float32)
    for start in range(0, H, _DEPTH):
        depths = (start + tl.arange(0, _DEPTH)).to(tl.int64)
        sums, squares = tl.zeros_like(excess), tl.zeros_like(excess)
        # Row by row, so that each thread sums its own columns. A 2-D tile would sum across warps.
        for index in tl.static_range(_SAMPLED_ROWS):
            row = index * V.to(tl.int64) // _SAMPLED_ROWS
            sample = tl.load(w + row * w_strides[0] + depths * w_strides[1], depths < H, other=0.0)
            sample = sample.to(tl.float32)
            sums += sample
            squares += sample * sample
        mean = sums / _SAMPLED_ROWS
        variance = squares / _SAMPLED_ROWS - mean * mean
        excess += mean * mean - _LARGE_OFFSET * _LARGE_OFFSET * variance
    return tl.sum(excess) > 0


@kernel("w", "w_strides", "H", num_warps=16)
def _read_labels(
    labels: tl.tensor,
    weights: tl.tensor,
    masked: tl.tensor,
    ignore_index: tl.int64,
    vocab_size: tl.tensor,
    out: tl.tensor,
    ones: tl.tensor,
    mean_factor: tl.tensor,
    census: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    N: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
) -> None:
    if tl.program_id(0) == 0:
        bad, counted = tl.zeros((_TOKENS,), tl.int32), tl.zeros((_TOKENS,), tl.int32)
        total, digest = tl.zeros((_TOKENS,), tl.float32), tl.zeros((_TOKENS,), tl.int64)
        masks = tl.zeros((_TOKENS,), tl.int32)
        for start in range(0, N, _TOKENS):
            rows = start + tl.arange(0, _TOKENS)
            ids = tl.load(labels + rows, rows < N, other=0).to(tl.int64)
            weight = tl.where((rows < N) & (ids != ignore_index), 1.0, 0.0)
            if weights is not None:
                weight = tl.load(weights + rows, weight != 0, other=0.0)
            ids = tl.where((ids >= 0) & (ids < vocab_size), ids, BAD)
            ids = tl.where(weight == 0, IGNORED, ids)
            tl.store(out + rows, ids, rows < N)
            tl.store(ones + rows, 1.0, rows < N)
            bad |= (ids == BAD).to(tl.int32)
            counted += (ids != IGNORED).to(tl.int32)
            total += weight
            is_masked = tl.zeros((_TOKENS,), tl.int32)
            if masked is not None:
                is_masked = tl.load(masked + rows, ids != IGNORED, other=0).to(tl.int32)
            masks += is_masked
            places = rows.to(tl.int64) * _DIGEST_FACTOR & _DIGEST_BITS
            digest += (2 * ids + is_masked) * (places + 1)
        count, summed = tl.sum(counted).to(tl.int64), tl.sum(total).to(tl.float64)
        skips = (N - count + tl.sum(masks)) * SKIP_ONE_IN >= tl.maximum(N, 1)
        tl.store(census + CENSUS.SKIPS, skips.to(tl.int64))
        tl.store(census + CENSUS.COUNT, count)
        tl.store(census + CENSUS.MASKED, tl.sum(masks))
        tl.store(census + CENSUS.ANY_BAD, tl.max(bad))
        tl.store(census + CENSUS.DIGEST, tl.sum(digest))
        tl.store(census + CENSUS.OVERWRITTEN, 0)
        tl.store(mean_factor, tl.where(summed == 0, 0.0, 1.0 / summed))
    elif w is None:
        tl.store(census + CENSUS.LARGE_OFFSET, 0)
    else:
        tl.store(census + CENSUS.LARGE_OFFSET, _has_large_offset(w, w_strides, V, H).to(tl.int64))


def read_labels(
    labels: Tensor,
    weights: Tensor | None,
    masked: Tensor | None,
    ignore_index: int,
    vocab_size: int,
    dtype: torch.dtype,
    weight: Tensor | None,
) -> Labels:
    tokens = labels.numel()
    ids, ones = labels.new_empty(tokens, dtype=torch.int64), labels.new_empty(tokens, dtype=dtype)
    out = Labels(ids, ones, ones.new_empty(size=()), ids.new_empty(_CENSUS_FIELDS))
    strides, shape = (None, (0, 0)) if weight is None else (weight.stride(), weight.shape)
    _read_labels(
        2, labels, weights, masked, ignore_index, vocab_size, *out, weight, strides, tokens, *shape
    )
    return out
