"""Arithmetic on one number a token, in fp64: one launch for what torch would do in dozens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Coefficient, Softmax, Statistics, Wanted, ceil_div
from megatron_xent.kernels.gpu.constants import (
    BAD,
    COEFFICIENT_BASE,
    COEFFICIENT_CONSTANT,
    COEFFICIENT_LINEAR,
    COEFFICIENT_LOG,
    COEFFICIENT_SCALE,
    COEFFICIENT_SLOT,
    COEFFICIENT_TOP,
    IGNORED,
    INF,
    LN2,
    LOG2E,
    SLOT_RANGE,
    SOFTMAX_GAP,
    SOFTMAX_LABEL,
    SOFTMAX_LOGSUMEXP,
    SOFTMAX_REST,
    SOFTMAX_TOP,
    SUMMARY_ARGMAX,
    SUMMARY_BASE,
    SUMMARY_GAP,
    SUMMARY_LABEL,
    SUMMARY_REST,
    SUMMARY_TOP,
    SUMMARY_TOTAL,
)
from megatron_xent.kernels.gpu.jit import kernel

_ROWS = 128


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A maximum that keeps NaN."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def _log_add_exp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    top = _larger(a, b)
    small = tl.exp(-tl.abs(a - b))
    return tl.where(top == -INF, top, top + tl.where(small < 1e-8, small, tl.log(1.0 + small)))


@triton.jit
def _times(probability: tl.tensor, log: tl.tensor) -> tl.tensor:
    return tl.where(probability == 0, 0.0, probability * log)


@kernel()
def _combine(
    summaries: tl.tensor,
    rank_stride: tl.tensor,
    ranks: tl.tensor,
    labels: tl.tensor,
    softmax: tl.tensor,
    log_probs: tl.tensor,
    logsumexps: tl.tensor,
    entropies: tl.tensor,
    totals: tl.tensor,
    argmaxes: tl.tensor,
    count: tl.tensor,
    BM: tl.constexpr,
) -> None:
    N = count.to(tl.int64)
    # Lanes past the end repeat the last row, which spares every load and store a mask.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)
    ids, zero = tl.load(labels + rows), tl.zeros((BM,), tl.float64)
    rest, label, top = zero - INF, zero - INF, zero - INF
    summary = summaries + rows
    for _ in range(ranks):
        rest = _log_add_exp(rest, tl.load(summary + SUMMARY_REST * N))
        label = _larger(label, tl.load(summary + SUMMARY_LABEL * N))
        top = _larger(top, tl.load(summary + SUMMARY_TOP * N))
        summary += rank_stride
    rest = tl.where(ids == BAD, zero * INF, rest)
    logsumexp, top = _log_add_exp(rest, label), _larger(top, label)
    logsumexp = tl.where(logsumexp == INF, zero * INF, logsumexp)  # an overflow reaches everything
    # From the rest alone, so that it is never positive. The first term carries NaN over.
    log_prob = (logsumexp - logsumexp) - _log_add_exp(rest - label, zero)

    gap, total = _times(tl.exp(label - logsumexp), top - label), zero
    argmax = tl.where((label == top) & (ids >= 0), ids.to(tl.float64), INF)
    summary = summaries + rows
    for _ in range(ranks):
        its_top = tl.load(summary + SUMMARY_TOP * N)
        share = tl.exp(tl.load(summary + SUMMARY_REST * N) - logsumexp)
        gap += _times(share, tl.load(summary + SUMMARY_GAP * N) + (top - its_top))
        total += tl.load(summary + SUMMARY_TOTAL * N)
        its_argmax = tl.load(summary + SUMMARY_ARGMAX * N)
        argmax = tl.where((its_top == top) & (its_argmax < argmax), its_argmax, argmax)
        summary += rank_stride

    tl.store(softmax + SOFTMAX_LOGSUMEXP * N + rows, logsumexp)
    tl.store(softmax + SOFTMAX_REST * N + rows, rest)
    tl.store(softmax + SOFTMAX_LABEL * N + rows, label)
    tl.store(softmax + SOFTMAX_TOP * N + rows, top)
    tl.store(softmax + SOFTMAX_GAP * N + rows, gap)
    counted = ids != IGNORED
    tl.store(log_probs + rows, tl.where(counted, log_prob, 0.0))
    tl.store(logsumexps + rows, tl.where(counted, logsumexp, 0.0))
    if entropies is not None:
        tl.store(entropies + rows, tl.where(counted, _larger(logsumexp - top + gap, zero), 0.0))
    if totals is not None:
        tl.store(totals + rows, tl.where(counted, total, 0.0))
    if argmaxes is not None:
        has_one = counted & (tl.abs(logsumexp) < INF)
        tl.store(argmaxes + rows, tl.where(has_one, argmax, -1.0).to(tl.int64))


@triton.jit
def _optional(vector: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if vector is None:
        loaded = tl.zeros(rows.shape, tl.float64)
    else:
        loaded = tl.load(vector + rows).to(tl.float64)
    return loaded


@kernel()
def _coefficients(
    summary: tl.tensor,
    softmax: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    of_log_probs: tl.tensor,
    of_logsumexps: tl.tensor,
    of_entropies: tl.tensor,
    of_totals: tl.tensor,
    largest_slots: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    BM: tl.constexpr,
    DEFERS_SCALE: tl.constexpr,
) -> None:
    N = count.to(tl.int64)
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)
    ids, scale = tl.load(labels + rows), tl.load(scales + rows).to(tl.float64)
    of_log_prob, of_logsumexp = _optional(of_log_probs, rows), _optional(of_logsumexps, rows)
    of_entropy, of_total = _optional(of_entropies, rows), _optional(of_totals, rows)
    largest = _optional(largest_slots, rows)
    size = tl.abs(of_log_prob) + tl.abs(of_logsumexp) + tl.abs(of_entropy) + tl.abs(of_total)
    is_live = (size + largest != 0) & (ids != IGNORED)

    logsumexp = tl.load(softmax + SOFTMAX_LOGSUMEXP * N + rows)
    label = tl.load(softmax + SOFTMAX_LABEL * N + rows)
    top = tl.load(softmax + SOFTMAX_TOP * N + rows)
    gap = tl.load(softmax + SOFTMAX_GAP * N + rows)
    hit = tl.exp(label - logsumexp)
    miss = tl.exp(tl.load(softmax + SOFTMAX_REST * N + rows) - logsumexp)
    slot = of_log_prob * miss + of_logsumexp * hit + of_total
    on_p = of_logsumexp - of_log_prob
    if of_entropies is not None:
        slot -= of_entropy * _times(hit, label - top + gap)
        on_p -= of_entropy * gap
    if softcap is not None:
        tanh = label / (scale * softcap)
        slot *= tl.maximum(1.0 - tanh * tanh, 0.0)
    slot = tl.where(ids >= 0, slot * scale, 0.0)

    base = tl.load(summary + SUMMARY_BASE * N + rows)
    own_rest = tl.load(summary + SUMMARY_REST * N + rows)
    unit = tl.where(own_rest == -INF, 0.0, tl.exp(base * LN2 - logsumexp)) * scale
    row_scale, linear = tl.full((BM,), 1.0, tl.float64), on_p * unit
    if DEFERS_SCALE:
        # The factor on p can be 0 while the label's gradient is not, and the slot divides by it.
        mass = tl.maximum(tl.exp(own_rest - base * LN2), 2.0**-32)
        least = tl.maximum(tl.abs(slot), largest) / (mass * SLOT_RANGE)
        row_scale, linear = tl.where(tl.abs(linear) < least, least, linear), row_scale
    rounded_scale = tl.where(is_live, row_scale, 0.0).to(tl.float32)

    table += rows
    tl.store(table + COEFFICIENT_SCALE * N, rounded_scale)
    tl.store(table + COEFFICIENT_SLOT * N, tl.where(rounded_scale != 0, slot / row_scale, 0.0))
    tl.store(table + COEFFICIENT_LINEAR * N, linear)
    tl.store(table + COEFFICIENT_LOG * N, -of_entropy * LN2 * unit)
    tl.store(table + COEFFICIENT_CONSTANT * N, of_total * scale)
    tl.store(table + COEFFICIENT_TOP * N, top * LOG2E - base)
    tl.store(table + COEFFICIENT_BASE * N, base)


def combine(
    summaries: Tensor, labels: Tensor, like: Tensor, wanted: Wanted
) -> tuple[Tensor, Statistics]:
    rows = len(labels)
    softmax = summaries.new_empty(len(Softmax), rows)
    log_prob, logsumexp, entropy, total = [
        like.new_empty(rows) if exists else None
        for exists in (True, True, wanted.entropy, wanted.total)
    ]
    argmax = torch.empty_like(labels) if wanted.argmax else None
    if rows:
        _combine[(ceil_div(rows, _ROWS),)](
            summaries,
            summaries.stride(0),
            len(summaries),
            labels,
            softmax,
            log_prob,
            logsumexp,
            entropy,
            total,
            argmax,
            rows,
            _ROWS,
            enable_fp_fusion=False,
        )
    return softmax, Statistics(log_prob, logsumexp, entropy, total, argmax)


def coefficients(
    summary: Tensor,
    softmax: Tensor,
    labels: Tensor,
    scale: Tensor,
    softcap: float | None,
    upstream: Statistics,
    largest_slot: Tensor | None,
    defers_scale: bool,
) -> Tensor:
    rows = len(labels)
    table = scale.new_empty(len(Coefficient), rows)
    given = upstream.log_prob, upstream.logsumexp, upstream.entropy, upstream.total
    if rows:
        _coefficients[(ceil_div(rows, _ROWS),)](
            summary,
            softmax,
            labels,
            scale,
            softcap,
            *(None if gradient is None else gradient.contiguous() for gradient in given),
            largest_slot,
            table,
            rows,
            _ROWS,
            defers_scale,
        )
    return table
