"""A divergence's arithmetic on one number a token, in fp64: before its pass, and after."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.divergences import Kind, Objective
from megatron_xent.kernels.gpu.constants import BAD, IGNORED, INF, MATCH, SUMMARY
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.rows import larger, log_add_exp, times
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.tables import Results

_ROWS = 128


@triton.jit
def _own_rows(N: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """Lanes past the end repeat the last row, which spares every load and store a mask."""
    return tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)


@triton.jit
def _merged(
    summary: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    ranks: tl.tensor,
    blocks: tl.tensor,
    N: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The rest's logsumexp and the label's logit, over these blocks of every rank."""
    rest = tl.full(summary.shape, -INF, tl.float64)
    label = tl.full(summary.shape, -INF, tl.float64)
    for rank in range(ranks):
        for block in range(first, stop):
            own = summary + (rank * blocks + block) * SUMMARY.BELOW_TOP * N
            rest = log_add_exp(rest, tl.load(own + SUMMARY.REST * N))
            label = larger(label, tl.load(own + SUMMARY.LABEL * N))
    return rest, label


@triton.jit
def _logsumexp(rest: tl.tensor, label: tl.tensor) -> tl.tensor:
    """NaN for an overflow, so that it reaches everything."""
    total = log_add_exp(rest, label)
    return tl.where(total == INF, total - total, total)


@kernel(**SAME_BITS)
def _match_rows(
    summaries: tl.tensor,
    ranks: tl.tensor,
    blocks: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    divergence_weight: tl.tensor,
    label_weight: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    PROBABILITIES: tl.constexpr,
    NORMALISES: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    N, stride = count.to(tl.int64), out_stride.to(tl.int64)
    rows, zero = _own_rows(N, BM), tl.zeros((BM,), tl.float64)
    ids = tl.load(labels + rows)
    rest, label = _merged(summaries + rows, 0, 1, ranks, blocks, N)
    rest = tl.where(ids == BAD, zero * INF, rest)
    ours = _logsumexp(rest, label)
    label_loss = log_add_exp(rest - label, zero) + (ours - ours)  # x - x passes a NaN on
    teacher_rest, teacher_label = _merged(summaries + rows, 1, blocks, ranks, blocks, N)
    theirs = _logsumexp(teacher_rest, teacher_label)

    counted, factor = ids != IGNORED, zero + 1.0
    if PROBABILITIES:
        mass = tl.exp(theirs)
        factor = tl.where(mass == 0, zero, factor) if NORMALISES else mass
        theirs = tl.where(mass == 0, zero, theirs)
    factor = tl.where(counted, factor, zero)
    scale = tl.where(counted, tl.load(scales + rows), 0.0)
    out += rows
    tl.store(out + MATCH.STUDENT_LOGSUMEXP * stride, ours)
    tl.store(out + MATCH.TEACHER_LOGSUMEXP * stride, theirs)
    tl.store(out + MATCH.DIVERGENCE_WEIGHT * stride, factor * scale * divergence_weight)
    tl.store(out + MATCH.LABEL_WEIGHT * stride, times(label_weight, scale))
    tl.store(out + MATCH.LABEL_MISS * stride, tl.exp(rest - ours))
    tl.store(out + MATCH.LABEL_LOSS * stride, tl.where(counted, label_loss, zero))
    tl.store(out + MATCH.FACTOR * stride, factor)


def match_rows(
    summaries: Tensor,
    labels: Tensor,
    scale: Tensor,
    objective: Objective,
    are_probabilities: bool,
    out: Tensor,
) -> None:
    (ranks, blocks, _, count), weight = summaries.shape, objective.label_weight
    normalises = are_probabilities and objective.kind != Kind.CROSS_ENTROPY
    _match_rows(
        ceil_div(count, _ROWS), summaries, ranks, blocks, labels, scale, 1 - weight, weight, out,
        out.stride(0), count, are_probabilities, normalises, _ROWS,
    )  # fmt: skip


@kernel(**SAME_BITS)
def _finish_divergence(
    sums: tl.tensor,
    ranks: tl.tensor,
    labels: tl.tensor,
    match: tl.tensor,
    match_stride: tl.tensor,
    divergence_weight: tl.tensor,
    label_weight: tl.tensor,
    losses: tl.tensor,
    divergences: tl.tensor,
    label_losses: tl.tensor,
    count: tl.tensor,
    BM: tl.constexpr,
) -> None:
    N, stride = count.to(tl.int64), match_stride.to(tl.int64)
    rows, zero = _own_rows(N, BM), tl.zeros((BM,), tl.float64)
    total, centre = zero, zero
    for rank in range(ranks):
        total += tl.load(sums + 2 * rank * N + rows)
        centre += tl.load(sums + (2 * rank + 1) * N + rows)
    match += rows
    tl.store(match + MATCH.CENTRE * stride, centre)
    total = times(tl.load(match + MATCH.FACTOR * stride), larger(total, zero))
    divergence = tl.where(tl.load(labels + rows) == BAD, zero * INF, total).to(tl.float32)
    label_loss = tl.load(match + MATCH.LABEL_LOSS * stride).to(tl.float32)
    tl.store(divergences + rows, divergence)
    tl.store(label_losses + rows, label_loss)
    tl.store(losses + rows, times(divergence_weight, divergence) + times(label_weight, label_loss))


def finish_divergence(
    sums: Tensor, labels: Tensor, match: Tensor, objective: Objective, out: Results
) -> None:
    (ranks, _, count), weight = sums.shape, objective.label_weight
    _finish_divergence(
        ceil_div(count, _ROWS), sums, ranks, labels, match, match.stride(0), 1 - weight, weight,
        out.loss, out.divergence, out.label_loss, count, _ROWS,
    )  # fmt: skip
