"""Arithmetic on one number a token, in fp64: one launch for what torch would do in dozens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.constants import (
    BAD,
    COEFFICIENT,
    IGNORED,
    INF,
    LN2,
    LOG2E,
    SLOT_RANGE,
    SOFTMAX,
    SUMMARY,
)
from megatron_xent.kernels.gpu.exponents import factor_near, is_far
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.tables import Coefficient, Results, Softmax, Wanted

_ROWS, _SUMMED_ROWS = 128, 4096
_SOFTMAX_FIELDS, _COEFFICIENT_FIELDS = len(Softmax), len(Coefficient)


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


@kernel(**SAME_BITS)
def _combine(
    summaries: tl.tensor, rank_stride: tl.tensor, ranks: tl.tensor, labels: tl.tensor,
    softmax: tl.tensor, log_probs: tl.tensor, logsumexps: tl.tensor, entropies: tl.tensor,
    totals: tl.tensor, argmaxes: tl.tensor, count: tl.tensor, BM: tl.constexpr,
    NEGATE: tl.constexpr,
) -> None:  # fmt: skip
    N = count.to(tl.int64)
    # Lanes past the end repeat the last row, which spares every load and store a mask.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)
    ids, zero = tl.load(labels + rows), tl.zeros((BM,), tl.float64)
    rest, label, top = zero - INF, zero - INF, zero - INF
    summary = summaries + rows
    for _ in range(ranks):
        rest = _log_add_exp(rest, tl.load(summary + SUMMARY.REST * N))
        label = _larger(label, tl.load(summary + SUMMARY.LABEL * N))
        top = _larger(top, tl.load(summary + SUMMARY.TOP * N))
        summary += rank_stride
    rest = tl.where(ids == BAD, zero * INF, rest)
    logsumexp, top = _log_add_exp(rest, label), _larger(top, label)
    logsumexp = tl.where(logsumexp == INF, zero * INF, logsumexp)  # an overflow reaches everything
    # log p = -log(1 + rest / label), which is never positive. x - x passes a NaN on.
    log_prob = (logsumexp - logsumexp) - _log_add_exp(rest - label, zero)

    gap, total = _times(tl.exp(label - logsumexp), top - label), zero
    argmax = tl.where((label == top) & (ids >= 0), ids.to(tl.float64), INF)
    summary = summaries + rows
    for _ in range(ranks):
        its_top = tl.load(summary + SUMMARY.TOP * N)
        share = tl.exp(tl.load(summary + SUMMARY.REST * N) - logsumexp)
        gap += _times(share, tl.load(summary + SUMMARY.GAP * N) + (top - its_top))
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
    tl.store(log_probs + rows, tl.where(counted, 0.0 - log_prob if NEGATE else log_prob, 0.0))
    tl.store(logsumexps + rows, tl.where(counted, logsumexp, 0.0))
    if entropies is not None:
        tl.store(entropies + rows, tl.where(counted, _larger(logsumexp - top + gap, zero), 0.0))
    if totals is not None:
        tl.store(totals + rows, tl.where(counted, total, 0.0))
    if argmaxes is not None:
        has_one = counted & (tl.abs(logsumexp) < INF)
        tl.store(argmaxes + rows, tl.where(has_one, argmax, -1.0).to(tl.int64))


def combine(
    summaries: Tensor, labels: Tensor, like: Tensor, wanted: Wanted
) -> tuple[Tensor, Results]:
    count = labels.shape[0]
    softmax = summaries.new_empty(_SOFTMAX_FIELDS, count)
    first, logsumexp = like.new_empty(count), like.new_empty(count)
    entropy = like.new_empty(count) if wanted.entropy else None
    total = like.new_empty(count) if wanted.total else None
    argmax = torch.empty_like(labels) if wanted.argmax else None
    if count:
        _combine(
            ceil_div(count, _ROWS), summaries, summaries.stride(0), summaries.shape[0], labels,
            softmax, first, logsumexp, entropy, total, argmax, count, _ROWS, wanted.loss,
        )  # fmt: skip
    loss, log_prob = (first, None) if wanted.loss else (None, first)
    return softmax, Results(loss, log_prob, logsumexp, entropy, total, argmax)


@triton.jit
def _optional(vector: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if vector is None:
        loaded = tl.zeros(rows.shape, tl.float64)
    else:
        loaded = tl.load(vector + rows).to(tl.float64)
    return loaded


@triton.jit
def _as_in_forward(base: tl.tensor, to_log2: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The very factor and base that forward's exponents had. A far base is the row's top."""
    exponent = tl.floor(base * LOG2E + 0.5).to(tl.float32)
    top = (base * LOG2E / to_log2.to(tl.float64)).to(tl.float32)
    factor = factor_near(exponent, to_log2)
    return factor, tl.where(is_far(exponent), top * factor, exponent)


@kernel()
def _coefficients(
    summary: tl.tensor, softmax: tl.tensor, labels: tl.tensor, scales: tl.tensor,
    softcap: tl.tensor, of_log_probs: tl.tensor, log_prob_stride: tl.tensor,
    log_prob_sign: tl.tensor, factor: tl.tensor, of_logsumexps: tl.tensor, of_entropies: tl.tensor,
    of_totals: tl.tensor, largest_slots: tl.tensor, table: tl.tensor, kept: tl.tensor,
    kept_stride: tl.tensor, kept_columns: tl.tensor, first_id: tl.tensor, count: tl.tensor,
    BM: tl.constexpr, DEFERS_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    N = count.to(tl.int64)
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)
    ids, scale = tl.load(labels + rows), tl.load(scales + rows).to(tl.float64)
    of_log_prob = _optional(of_log_probs, rows * log_prob_stride) * log_prob_sign
    if factor is not None:
        of_log_prob = (of_log_prob.to(tl.float32) * tl.load(factor)).to(tl.float64)
    of_logsumexp = _optional(of_logsumexps, rows)
    of_entropy, of_total = _optional(of_entropies, rows), _optional(of_totals, rows)
    largest = _optional(largest_slots, rows)
    size = tl.abs(of_log_prob) + tl.abs(of_logsumexp) + tl.abs(of_entropy) + tl.abs(of_total)
    is_live = (size + largest != 0) & (ids != IGNORED)

    logsumexp = tl.load(softmax + SOFTMAX.LOGSUMEXP * N + rows)
    label = tl.load(softmax + SOFTMAX.LABEL * N + rows)
    top = tl.load(softmax + SOFTMAX.TOP * N + rows)
    gap = tl.load(softmax + SOFTMAX.GAP * N + rows)
    hit = tl.exp(label - logsumexp)
    miss = tl.exp(tl.load(softmax + SOFTMAX.REST * N + rows) - logsumexp)
    slot = of_log_prob * miss + of_logsumexp * hit + of_total
    on_p = of_logsumexp - of_log_prob
    if of_entropies is not None:
        slot -= of_entropy * _times(hit, label - top + gap)
        on_p -= of_entropy * gap
    if softcap is not None:
        tanh = label / (scale * softcap)
        slot *= tl.maximum(1.0 - tanh * tanh, 0.0)
    slot = tl.where(ids >= 0, slot * scale, 0.0)

    base = tl.load(summary + SUMMARY.BASE * N + rows)
    own_rest = tl.load(summary + SUMMARY.REST * N + rows)
    unit = tl.where(own_rest == -INF, 0.0, tl.exp(base - logsumexp)) * scale
    row_scale, linear = tl.full((BM,), 1.0, tl.float64), on_p * unit
    if DEFERS_SCALE:
        # The factor on p can be 0 while the label's gradient is not, and the slot divides by it.
        mass = tl.maximum(tl.exp(own_rest - base), 2.0**-32)
        least = tl.maximum(tl.abs(slot), largest) / (mass * SLOT_RANGE)
        row_scale, linear = tl.where(tl.abs(linear) < least, least, linear), row_scale
    rounded_scale = tl.where(is_live, row_scale, 0.0).to(tl.float32)
    slot = tl.where(rounded_scale != 0, slot / row_scale, 0.0).to(tl.float32)
    residual = tl.load(summary + SUMMARY.RESIDUAL * N + rows).to(tl.float32)
    if kept is not None:
        columns, rounded = ids - first_id, slot.to(kept.dtype.element_ty)
        is_kept = (columns >= 0) & (columns < kept_columns)
        tl.store(kept + rows * kept_stride + columns, rounded, is_kept)
        residual += tl.where(is_kept, rounded.to(tl.float32) - slot, 0.0)

    table += rows
    tl.store(table + COEFFICIENT.SCALE * N, rounded_scale)
    tl.store(table + COEFFICIENT.SLOT * N, slot)
    tl.store(table + COEFFICIENT.LINEAR * N, linear)
    tl.store(table + COEFFICIENT.LOG * N, -of_entropy * LN2 * unit)
    tl.store(table + COEFFICIENT.CONSTANT * N, of_total * scale)
    tl.store(table + COEFFICIENT.TOP * N, (top - base) * LOG2E)
    to_log2, subtracted = _as_in_forward(base, scale.to(tl.float32) * LOG2E)
    tl.store(table + COEFFICIENT.TO_LOG2 * N, to_log2)
    tl.store(table + COEFFICIENT.BASE * N, subtracted)
    tl.store(table + COEFFICIENT.RESIDUAL * N, residual)


def coefficients(
    rows: SoftmaxRows, labels: Tensor, scale: Tensor, softcap: float | None, first_id: int,
    upstream: Results, largest_slot: Tensor | None, defers_scale: bool,
    factor: Tensor | None,
) -> Tensor:  # fmt: skip
    count, kept = labels.shape[0], rows.kept
    table = scale.new_empty(_COEFFICIENT_FIELDS, count)
    first, sign = (upstream.log_prob, 1) if upstream.loss is None else (upstream.loss, -1)
    layout = (0, 0) if kept is None else (kept.stride(0), kept.shape[1])
    others = upstream.logsumexp, upstream.entropy, upstream.total
    if count:
        _coefficients(
            ceil_div(count, _ROWS), rows.summary, rows.softmax, labels, scale, softcap,
            first, 0 if first is None or factor is not None else first.stride(0), sign, factor,
            *[None if gradient is None else gradient.contiguous() for gradient in others],
            largest_slot, table, kept, *layout, first_id, count, _ROWS, defers_scale,
        )  # fmt: skip
    return table


@kernel(num_warps=8)
def _weighted_sum(
    values: tl.tensor, weights: tl.tensor, factor: tl.tensor, out: tl.tensor, N: tl.tensor,
    BM: tl.constexpr,
) -> None:  # fmt: skip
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
    out = values.new_empty(())
    _weighted_sum(1, values, weights, factor, out, values.shape[0], _SUMMED_ROWS)
    return out
