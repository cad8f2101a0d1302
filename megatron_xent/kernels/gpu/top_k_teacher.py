"""A divergence from a teacher's top K ids and its rest, or the gradient, in fp64."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels import listed
from megatron_xent.kernels.divergences import Objective
from megatron_xent.kernels.gpu.constants import FLOOR, IGNORED, INF, KINDS, LOG2E, SOFTMAX
from megatron_xent.kernels.gpu.divergence_terms import divergence_terms
from megatron_xent.kernels.gpu.exponents import in_nats
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.rows import larger, log_add_exp
from megatron_xent.kernels.gpu.softcap import capped, is_quick_cap, times_slope
from megatron_xent.kernels.listed import TopKGradient, TopKLogits, TopKRows
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.tables import Results

_ROWS, _IDS = 4, 64
_NO_MASS = tl.constexpr(listed.NO_MASS)
_EMPTY_REST, _MASKED_REST = tl.constexpr(listed.EMPTY_REST), tl.constexpr(listed.MASKED_REST)


@triton.jit
def _floored(logits: tl.tensor, FINITE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logits, from NO_MASS up if `FINITE`, and which were under it. A NaN stays."""
    is_raised = logits - _NO_MASS < 0
    if FINITE:
        logits = tl.where(is_raised, _NO_MASS, logits)
    return logits, is_raised


@triton.jit
def _logits(
    student: tl.tuple,
    places: tl.tensor,
    K: tl.tensor,
    QUICK_CAP: tl.constexpr,
    FINITE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The ids at these places, their capped logits, and what `_floored` makes of the finished."""
    listed_ids, raw, softcap, to_log2 = student
    ids = tl.load(listed_ids + places, places <= K, other=-1)
    z = capped(tl.load(raw + places, ids >= 0, other=0.0), softcap, QUICK_CAP)
    logits, is_raised = _floored(tl.where(ids >= 0, in_nats(z, to_log2), -INF), FINITE)
    return ids, z, logits, is_raised


@triton.jit
def _compare(
    log_p: tl.tensor,
    buckets: tl.tensor,
    places: tl.tensor,
    K: tl.tensor,
    beta: tl.tensor,
    KIND: tl.constexpr,
    CENTRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each bucket's p, its term of the divergence, and the term's slope in `log_p`."""
    log_t = tl.load(buckets + places, places <= K, other=-INF)
    is_zero = (log_t == -INF) | ((places == K) & (log_t < _EMPTY_REST) & (log_p < _MASKED_REST))
    log2_p = tl.where(places <= K, _floored(log_p, CENTRED)[0] * LOG2E, FLOOR)
    log2_t = tl.where(is_zero, FLOOR, log_t * LOG2E)
    p, t, terms, by_p = divergence_terms(log2_p, log2_t, is_zero, beta, KIND)
    slope = p * by_p if CENTRED else p - t
    if KIND == KINDS.JSD:
        slope *= 1.0 - beta
    return p, terms, slope


@triton.jit
def _mix(divergence: tl.tensor, label_loss: tl.tensor, label_weight: tl.tensor) -> tl.tensor:
    """A part of weight 0 is left out even where it is not finite."""
    first = tl.where(label_weight == 1, 0.0, (1.0 - label_weight) * divergence)
    return first + tl.where(label_weight == 0, 0.0, label_weight * label_loss)


@kernel(**SAME_BITS)
def _top_k_teacher(
    raw: tl.tensor,
    softmax: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    listed_ids: tl.tensor,
    buckets: tl.tensor,
    labels: tl.tensor,
    given_beta: tl.float64,
    given_label_weight: tl.float64,
    upstream: tl.tensor,
    upstream_stride: tl.tensor,
    first_out: tl.tensor,
    second_out: tl.tensor,
    third_out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    KIND: tl.constexpr,
    CENTRED: tl.constexpr,
    QUICK_CAP: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Writes the loss, the divergence and the label loss; or with `upstream`, a `TopKGradient`."""
    # Lanes past the end repeat the last row, which spares every load and store a mask.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)[:, None]
    lanes, first, zero = tl.arange(0, BK)[None, :], rows * (K + 1), tl.zeros((BM, 1), tl.float64)
    beta, label_weight = zero + given_beta, zero + given_label_weight
    label, scale = tl.load(labels + rows), tl.load(scales + rows)
    student = listed_ids + first, raw + first, softcap, scale * LOG2E
    buckets += first
    FINITE: tl.constexpr = upstream is not None  # a loss may be infinite, but not its gradient

    # 1. The student's softmax over the listed ids and the rest.
    rest = tl.load(softmax + SOFTMAX.LOGSUMEXP * N.to(tl.int64) + rows)
    rest, rest_is_raised = _floored(rest, FINITE)
    top = rest
    for start in range(0, K + 1, BK):
        logits = _logits(student, start + lanes, K, QUICK_CAP, FINITE)[2]
        top = larger(top, tl.max(logits, 1, keep_dims=True))
    total = tl.exp(rest - top)
    for start in range(0, K + 1, BK):
        logits = _logits(student, start + lanes, K, QUICK_CAP, FINITE)[2]
        total += tl.sum(tl.where(start + lanes <= K, tl.exp(logits - top), 0.0), 1, keep_dims=True)
    log_total = tl.log(total)
    # A label outside the top K has its own logit. For the divergence, that joins the rest.
    log_rest = rest - top - log_total
    log_last = log_add_exp(_logits(student, K, K, QUICK_CAP, FINITE)[2] - top - log_total, log_rest)

    # 2. The sums over the buckets.
    divergence, centre, label_loss = zero, zero, log_total - log_total  # which passes a NaN on
    for start in range(0, K + 1, BK):
        places = start + lanes
        ids, z, logits, is_raised = _logits(student, places, K, QUICK_CAP, FINITE)
        log_p = logits - top - log_total
        log_bucket = tl.where(places == K, log_last, log_p)
        p, terms, slope = _compare(log_bucket, buckets, places, K, beta, KIND, CENTRED)
        divergence += tl.sum(terms, 1, keep_dims=True)
        centre += tl.sum(slope, 1, keep_dims=True)
        label_loss -= tl.sum(tl.where((ids == label) & (ids >= 0), log_p, 0.0), 1, keep_dims=True)

    if upstream is None:
        # Rounding can leave the sum just under 0.
        divergence = tl.where((label == IGNORED) | (divergence <= 0), 0.0, divergence)
        label_loss = tl.where(label == IGNORED, 0.0, label_loss)
        tl.store(first_out + rows, _mix(divergence, label_loss, label_weight))
        tl.store(second_out + rows, divergence)
        tl.store(third_out + rows, label_loss)
    else:
        # 3. Back through the softmax. The last bucket's gradient is shared out by probability.
        given = tl.load(upstream + rows * upstream_stride).to(tl.float64)
        is_dead, largest, of_last = (given == 0) | (label == IGNORED), zero, zero
        for start in range(0, K + 1, BK):
            places = start + lanes
            ids, z, logits, is_raised = _logits(student, places, K, QUICK_CAP, FINITE)
            log_p = logits - top - log_total
            log_bucket = tl.where(places == K, log_last, log_p)
            p, terms, slope = _compare(log_bucket, buckets, places, K, beta, KIND, CENTRED)
            of_bucket = slope - p * centre
            of_last += tl.sum(tl.where(places == K, of_bucket, 0.0), 1, keep_dims=True)
            of_label = tl.exp(log_p) - tl.where(ids == label, 1.0, 0.0)
            gradient = _mix(of_bucket * tl.exp(log_p - log_bucket), of_label, label_weight)
            gradient = times_slope(gradient * given * scale, z, softcap)
            gradient = tl.where(is_dead | is_raised, 0.0, gradient)
            tl.store(first_out + first + places, gradient, places <= K)
            largest = larger(largest, tl.max(tl.abs(gradient), 1, keep_dims=True))
        of_rest = _mix(of_last * tl.exp(log_rest - log_last), tl.exp(log_rest), label_weight)
        of_rest *= given
        # `max` drops a NaN, here and in the coefficients, which would lose the row.
        largest = tl.where(largest + of_rest * 0.0 < INF, largest, INF)
        tl.store(second_out + rows, tl.where(is_dead, 0.0, largest))
        tl.store(third_out + rows, tl.where(is_dead | rest_is_raised, 0.0, of_rest))


def _launch(
    student: TopKLogits,
    teacher: TopKRows,
    objective: Objective,
    upstream: Tensor | None,
    out: tuple[Tensor, Tensor, Tensor],
) -> None:
    (rows, width), kind = teacher.ids.shape, objective.kind
    if rows:
        _top_k_teacher(
            ceil_div(rows, _ROWS), *student[:4], teacher.ids, teacher.buckets, teacher.labels,
            objective.beta, objective.label_weight, upstream,
            0 if upstream is None else upstream.stride(0), *out, rows, width - 1, int(kind),
            kind.is_centred, is_quick_cap(student.softcap, student.weight), _ROWS, _IDS,
        )  # fmt: skip


def top_k_losses(student: TopKLogits, teacher: TopKRows, objective: Objective) -> Results:
    new, rows = student.scale.new_empty, student.scale.shape[0]
    out = new(rows), new(rows), new(rows)
    _launch(student, teacher, objective, None, out)
    return Results(out[0], divergence=out[1], label_loss=out[2])


def top_k_gradient(
    student: TopKLogits, teacher: TopKRows, objective: Objective, upstream: Tensor
) -> TopKGradient:
    new, (rows, width) = teacher.buckets.new_empty, teacher.buckets.shape
    out = TopKGradient(new(rows, width), new(rows), new(rows))
    _launch(student, teacher, objective, upstream, out)
    return out
