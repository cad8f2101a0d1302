"""Arithmetic on one number a token, in fp64: one launch for what torch would do in dozens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.constants import (
    BAD,
    IGNORED,
    INF,
    SOFTMAX,
    SUMMARY,
)
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.tables import Results, Softmax, Wanted

_ROWS, _SUMMED_ROWS = 128, 4096
_SOFTMAX_FIELDS = len(Softmax)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A maximum that keeps NaN."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    top = larger(a, b)
    small = tl.exp(-tl.abs(a - b))
    return tl.where(top == -INF, top, top + tl.where(small < 1e-8, small, tl.log(1.0 + small)))


@triton.jit
def times(probability: tl.tensor, log: tl.tensor) -> tl.tensor:
    return tl.where(probability == 0, 0.0, probability * log)


@kernel(**SAME_BITS)
def _combine(
    summaries: tl.tensor,
    rank_stride: tl.tensor,
    ranks: tl.tensor,
    labels: tl.tensor,
    softmax: tl.tensor,
    log_probs: tl.tensor,
    logsumexps: tl.tensor,
    entropies: tl.tensor,
    argmaxes: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    vocab_size: tl.tensor,
    count: tl.tensor,
    BM: tl.constexpr,
    NEGATE: tl.constexpr,
) -> None:
    N = count.to(tl.int64)
    # Lanes past the end repeat the last row, which spares every load and store a mask.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)
    ids, zero = tl.load(labels + rows), tl.zeros((BM,), tl.float64)
    rest, label, top = zero - INF, zero - INF, zero - INF
    summary = summaries + rows
    for _ in range(ranks):
        rest = log_add_exp(rest, tl.load(summary + SUMMARY.REST * N))
        label = larger(label, tl.load(summary + SUMMARY.LABEL * N))
        top = larger(top, tl.load(summary + SUMMARY.TOP * N))
        summary += rank_stride
    rest = tl.where(ids == BAD, zero * INF, rest)
    logsumexp, top = log_add_exp(rest, label), larger(top, label)
    logsumexp = tl.where(logsumexp == INF, zero * INF, logsumexp)  # an overflow reaches everything
    # log p = -log(1 + rest / label), which is never positive. x - x passes a NaN on.
    log_prob = (logsumexp - logsumexp) - log_add_exp(rest - label, zero)

    gap, total = times(tl.exp(label - logsumexp), top - label), zero
    argmax = tl.where((label == top) & (ids >= 0), ids.to(tl.float64), INF)
    summary = summaries + rows
    for _ in range(ranks):
        its_top = tl.load(summary + SUMMARY.TOP * N)
        share = tl.exp(tl.load(summary + SUMMARY.REST * N) - logsumexp)
        gap += times(share, tl.load(summary + SUMMARY.GAP * N) + (top - its_top))
        total += tl.load(summary + SUMMARY.TOTAL * N)
        its_argmax = tl.load(summary + SUMMARY.ARGMAX * N)
        argmax = tl.where((its_top == top) & (its_argmax < argmax), its_argmax, argmax)
        summary += rank_stride

    tl.store(softmax + SOFTMAX.LOGSUMEXP * N + rows, logsumexp)
    tl.store(softmax + SOFTMAX.REST * N + rows, rest)
    tl.store(softmax + SOFTMAX.LABEL * N + rows, label)
    tl.store(softmax + SOFTMAX.TOP * N + rows, top)
    tl.store(softmax + SOFTMAX.GAP * N + rows, gap)
    counted = ids != IGNORED
    first = 0.0 - log_prob if NEGATE else log_prob
    if smoothing is not None:
        first = (1.0 - smoothing) * first + smoothing * (logsumexp - total / vocab_size)
    if z_loss is not None:
        first += z_loss * logsumexp * logsumexp
    tl.store(log_probs + rows, tl.where(counted, first, 0.0))
    tl.store(logsumexps + rows, tl.where(counted, logsumexp, 0.0))
    if entropies is not None:
        tl.store(entropies + rows, tl.where(counted, larger(logsumexp - top + gap, zero), 0.0))
    if argmaxes is not None:
        has_one = counted & (tl.abs(logsumexp) < INF)
        tl.store(argmaxes + rows, tl.where(has_one, argmax, -1.0).to(tl.int64))


def combine(
    summaries: Tensor,
    labels: Tensor,
    like: Tensor,
    wanted: Wanted,
    vocab_size: int = 1,
) -> tuple[Tensor, Results]:
    count = labels.shape[0]
    softmax = summaries.new_empty(_SOFTMAX_FIELDS, count)
    first, logsumexp = like.new_empty(count), like.new_empty(count)
    entropy = like.new_empty(count) if wanted.entropy else None
    ranks = summaries.shape[0] if summaries.dim() == 3 else 1
    argmax = torch.empty_like(labels) if wanted.argmax else None
    if count:
        _combine(
            ceil_div(count, _ROWS), summaries, summaries.stride(0), ranks, labels,
            softmax, first, logsumexp, entropy, argmax, wanted.label_smoothing or None,
            wanted.z_loss or None, vocab_size, count, _ROWS, wanted.loss,
        )  # fmt: skip
    loss, log_prob = (first, None) if wanted.loss else (None, first)
    return softmax, Results(loss, log_prob, logsumexp, entropy, argmax)


@kernel(num_warps=8)
def _weighted_sum(
    values: tl.tensor,
    weights: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    BM: tl.constexpr,
) -> None:
    sums = tl.zeros((BM,), tl.float64)
    for start in range(0, N, BM):
        rows = start + tl.arange(0, BM)
        loaded = tl.load(values + rows, rows < N, other=0.0)
        if weights is not None:
            loaded *= tl.load(weights + rows, rows < N, other=0.0)
        sums += loaded.to(tl.float64)
    total = tl.sum(sums)
    if factor is not None:
        total *= tl.load(factor).to(tl.float64)
    tl.store(out, total)


def weighted_sum(values: Tensor, weights: Tensor | None, factor: Tensor | None) -> Tensor:
    out = values.new_empty(size=())
    _weighted_sum(1, values, weights, factor, out, values.shape[0], _SUMMED_ROWS)
    return out
