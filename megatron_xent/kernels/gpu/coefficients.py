"""Turns each token's upstream gradients into the coefficients of its row of G, in fp64."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.constants import (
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
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.rows import times
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.sparse import Sample
from megatron_xent.kernels.tables import (
    SAFE_SCALE,
    USUAL_UPSTREAM,
    VOTE_ROWS,
    Coefficient,
    Results,
    Wanted,
)

_ROWS, _RESCALED_COLUMNS = VOTE_ROWS, tl.constexpr(2048)
_COEFFICIENT_FIELDS = len(Coefficient)
_LEAST_USUAL, _MOST_USUAL = map(tl.constexpr, USUAL_UPSTREAM)
_SAFE_SCALE = tl.constexpr(SAFE_SCALE)
# Logits of a smaller standard deviation are flat: from a bf16 E, their entropy's gradient is off by
# 1.6e-3 over it.
_FLAT_SPREAD = tl.constexpr(0.2)
_MANY_IDS = tl.constexpr(2.77)  # the entropy of 16 equally likely ones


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


@triton.jit
def _excess(size: tl.tensor) -> tl.tensor:
    """The power of two by which an upstream gradient is beyond the usual range."""
    power = (size.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)
    usual = tl.where(power < _LEAST_USUAL, _LEAST_USUAL, power)
    usual = tl.where(power > _MOST_USUAL, _MOST_USUAL, usual)
    return tl.where((size > 0) & (size < INF), power / usual, 1.0)


@triton.jit
def _flatness(
    top_log_prob: tl.tensor, gap: tl.tensor, vocab_size: tl.tensor, N: tl.tensor
) -> tl.tensor:
    """A row's vote. One that is flat over many ids outweighs all others.

    Ties among a few ids are common in real text, where their gradient is lost among the others'.
    So those win only from a quarter of the rows on.
    """
    entropy, others = gap - top_log_prob, 1.0 - tl.exp(top_log_prob)
    # Normal logits lose half their variance in entropy.
    is_flat = 2 * (tl.log(vocab_size.to(tl.float64)) - entropy) < _FLAT_SPREAD * _FLAT_SPREAD
    # Where only some ids are possible: the top of n is about sqrt(2 log n) deviations up.
    is_flat |= (others > 0.25) & (gap < others * _FLAT_SPREAD * tl.sqrt(2 * entropy))
    # Equal logits have no gradient, which E gets right.
    return tl.where(is_flat & (gap > 0), tl.where(entropy > _MANY_IDS, N, 3), -1)


@triton.jit
def _rescale_rows(
    kept: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    factors: tl.tensor,
    N: tl.tensor,
    BM: tl.constexpr,
) -> None:
    """Multiply this program's rows by their factors. Those are 1 in all but extreme calls."""
    first_row = tl.program_id(0).to(tl.int64) * BM
    for place in range(BM * tl.max((factors != 1).to(tl.int32))):
        factor = tl.sum(tl.where(tl.arange(0, BM) == place, factors, 0.0))
        if (factor != 1) & (first_row + place < N):
            for start in range(0, columns, _RESCALED_COLUMNS):
                along = start + tl.arange(0, _RESCALED_COLUMNS)
                at = kept + (first_row + place) * stride + along
                tl.store(at, tl.load(at, along < columns).to(tl.float32) * factor, along < columns)
    tl.debug_barrier()  # another thread fills a row's slot


@kernel()
def _coefficients(
    summary: tl.tensor,
    softmax: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    of_log_probs: tl.tensor,
    log_prob_stride: tl.tensor,
    log_prob_sign: tl.tensor,
    factor: tl.tensor,
    of_logsumexps: tl.tensor,
    of_entropies: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    largest_slots: tl.tensor,
    table: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    kept_columns: tl.tensor,
    first_id: tl.tensor,
    vocab_size: tl.tensor,
    count: tl.tensor,
    BM: tl.constexpr,
    DEFERS_SCALE: tl.constexpr,
    BELOW_TOP: tl.constexpr,
) -> None:
    N = count.to(tl.int64)
    places = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    rows = tl.minimum(places, N - 1)
    ids, scale = tl.load(labels + rows), tl.load(scales + rows).to(tl.float64)
    of_log_prob = _optional(of_log_probs, rows * log_prob_stride) * log_prob_sign
    if factor is not None:
        of_log_prob = (of_log_prob.to(tl.float32) * tl.load(factor)).to(tl.float64)
    of_logsumexp = _optional(of_logsumexps, rows)
    of_entropy, of_total = _optional(of_entropies, rows), tl.zeros((BM,), tl.float64)
    logsumexp = tl.load(softmax + SOFTMAX.LOGSUMEXP * N + rows)
    if z_loss is not None:
        of_logsumexp -= 2.0 * z_loss * times(of_log_prob, logsumexp)
    if smoothing is not None:
        of_total = of_log_prob * smoothing / vocab_size
        of_logsumexp -= of_log_prob * smoothing
        of_log_prob *= 1.0 - smoothing
    largest = _optional(largest_slots, rows)
    size = tl.abs(of_log_prob) + tl.abs(of_logsumexp) + tl.abs(of_entropy) + tl.abs(of_total)
    is_live = (size + largest != 0) & (ids != IGNORED)

    label = tl.load(softmax + SOFTMAX.LABEL * N + rows)
    top = tl.load(softmax + SOFTMAX.TOP * N + rows)
    gap = tl.load(softmax + SOFTMAX.GAP * N + rows)
    hit = tl.exp(label - logsumexp)
    miss = tl.exp(tl.load(softmax + SOFTMAX.REST * N + rows) - logsumexp)
    slot = of_log_prob * miss + of_logsumexp * hit + of_total
    on_p = of_logsumexp - of_log_prob
    if of_entropies is not None:
        # Beside a larger gradient, the error is no more than the rounding of that.
        votes = is_live & (places < N) & (tl.abs(of_entropy) > tl.abs(on_p))
        flatness = tl.where(votes, _flatness(top - logsumexp, gap, vocab_size, N), 0)
        tl.store(table + COEFFICIENT.FLATNESS * N + tl.program_id(0), tl.sum(flatness))
        slot -= of_entropy * times(hit, label - top + gap)
        on_p -= of_entropy * gap
    if softcap is not None:
        tanh = label / (scale * softcap)
        slot *= tl.maximum(1.0 - tanh * tanh, 0.0)
    slot = tl.where(ids >= 0, slot * scale, 0.0)

    base = tl.load(summary + SUMMARY.BASE * N + rows)
    own_rest = tl.load(summary + SUMMARY.REST * N + rows)
    unit = tl.where(own_rest == -INF, 0.0, tl.exp(base - logsumexp)) * scale
    row_scale, linear = tl.full((BM,), 1.0, tl.float64), on_p * unit
    log, constant = -of_entropy * LN2 * unit, of_total * scale
    if DEFERS_SCALE:
        excess = _excess(tl.where(is_live, size * scale + largest, 0.0))
        if of_entropies is None and smoothing is None:
            # The slot divides by the factor on p, which can be 0 while the slot is not.
            mass = tl.maximum(tl.exp(own_rest - base), 2.0**-32)
            least = tl.maximum(tl.abs(slot), largest) / (mass * SLOT_RANGE)
            row_scale = tl.where(tl.abs(linear) < least, least, linear)
            is_small = (tl.abs(row_scale) * _SAFE_SCALE < 1) & (excess < 1)
            is_large = (tl.abs(row_scale) > _SAFE_SCALE) & (excess > 1)
            linear = tl.where(is_small | is_large, excess, 1.0)
            row_scale /= linear
        else:
            row_scale = excess
            linear, log, constant = linear / excess, log / excess, constant / excess
    rounded_scale = tl.where(is_live, row_scale, 0.0).to(tl.float32)
    slot = tl.where(rounded_scale != 0, slot / row_scale, 0.0).to(tl.float32)
    residual = tl.load(summary + SUMMARY.RESIDUAL * N + rows).to(tl.float32)
    if kept is not None:
        _rescale_rows(kept, kept_stride, kept_columns, linear.to(tl.float32), N, BM)
        residual *= linear.to(tl.float32)
        if largest_slots is None:
            columns, rounded = ids - first_id, slot.to(kept.dtype.element_ty)
            is_kept = (columns >= 0) & (columns < kept_columns)
            tl.store(kept + rows * kept_stride + columns, rounded, is_kept)
            residual += tl.where(is_kept, rounded.to(tl.float32) - slot, 0.0)

    table += rows
    tl.store(table + COEFFICIENT.SCALE * N, rounded_scale)
    tl.store(table + COEFFICIENT.SLOT * N, slot)
    tl.store(table + COEFFICIENT.LINEAR * N, linear)
    tl.store(table + COEFFICIENT.LOG * N, log)
    tl.store(table + COEFFICIENT.CONSTANT * N, constant)
    tl.store(table + COEFFICIENT.TOP * N, (top - base) * LOG2E)
    to_log2, subtracted = _as_in_forward(base, scale.to(tl.float32) * LOG2E)
    tl.store(table + COEFFICIENT.TO_LOG2 * N, to_log2)
    tl.store(table + COEFFICIENT.BASE * N, subtracted)
    tl.store(table + COEFFICIENT.RESIDUAL * N, residual)
    if of_entropies is not None or smoothing is not None or BELOW_TOP:
        # With the coefficients as G gets them.
        linear, log = linear.to(tl.float32).to(tl.float64), log.to(tl.float32).to(tl.float64)
        own_top, own_mass = tl.load(summary + SUMMARY.TOP * N + rows), tl.exp(own_rest - base)
        depth = LOG2E * (tl.load(summary + SUMMARY.GAP * N + rows) + top - own_top)
        from_depth = times(own_mass, log * depth)
        tl.store(table + COEFFICIENT.SUM * N, times(own_mass, linear) - from_depth)
        if BELOW_TOP:
            under = tl.exp(tl.load(summary + SUMMARY.BELOW_TOP * N + rows) - base)
            under = tl.where(own_top == top, under, own_mass)
            tl.store(table + COEFFICIENT.SUM_BELOW_TOP * N, times(under, linear) - from_depth)


def coefficients(
    rows: SoftmaxRows,
    labels: Tensor,
    scale: Tensor,
    softcap: float | None,
    first_id: int,
    vocab_size: int,
    wanted: Wanted,
    upstream: Results,
    largest_slot: Tensor | None,
    defers_scale: bool,
    factor: Tensor | None,
) -> Tensor:
    count, kept = labels.shape[0], rows.kept
    assert not isinstance(kept, Sample)
    table = scale.new_empty(_COEFFICIENT_FIELDS, count)
    first, sign = (upstream.log_prob, 1) if upstream.loss is None else (upstream.loss, -1)
    layout = (0, 0) if kept is None else (kept.stride(0), kept.shape[1])
    of_logsumexp, of_entropy = upstream.logsumexp, upstream.entropy
    if count:
        _coefficients(
            ceil_div(count, _ROWS), rows.summary, rows.softmax, labels, scale, softcap,
            first, 0 if first is None or not first.dim() else first.stride(0), sign, factor,
            None if of_logsumexp is None else of_logsumexp.contiguous(),
            None if of_entropy is None else of_entropy.contiguous(),
            wanted.label_smoothing or None, wanted.z_loss or None,
            largest_slot, table, kept, *layout, first_id, vocab_size, count, _ROWS, defers_scale,
            wanted.below_top,
        )  # fmt: skip
    return table
