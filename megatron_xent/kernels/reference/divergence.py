"""A divergence between two blocks of logits in memory, and its gradient."""

from functools import reduce

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Values
from megatron_xent.kernels.divergences import Kind, Objective, derivative, divergence_terms, times
from megatron_xent.kernels.reference.rows import combine
from megatron_xent.kernels.reference.tiles import capped_logits, is_label, raw_logits, tiles
from megatron_xent.kernels.tables import BAD, IGNORED, NO_LABEL, Match, Results, Softmax, Wanted


def match_rows(
    summaries: Tensor,
    labels: Tensor,
    scale: Tensor,
    objective: Objective,
    are_probabilities: bool,
    out: Tensor,
) -> None:
    ours, results = combine(summaries[:, 0], labels, out, Wanted(loss=True))
    of_teacher = summaries[:, 1:].flatten(0, 1)  # each block merges like a rank
    theirs, _ = combine(of_teacher, labels.clamp(min=NO_LABEL), out, Wanted())
    teacher_logsumexp, counted = theirs[Softmax.LOGSUMEXP], labels != IGNORED
    factor = counted.to(out.dtype)
    if are_probabilities:
        mass = teacher_logsumexp.exp()
        factor = mass if objective.kind == Kind.CROSS_ENTROPY else (mass != 0).to(out.dtype)
        factor = factor.where(counted, 0)
        teacher_logsumexp = teacher_logsumexp.masked_fill(mass == 0, 0)
    scale = scale.where(counted, 0)
    assert results.loss is not None
    out[Match.STUDENT_LOGSUMEXP] = ours[Softmax.LOGSUMEXP]
    out[Match.TEACHER_LOGSUMEXP] = teacher_logsumexp
    out[Match.DIVERGENCE_WEIGHT] = factor * scale * (1 - objective.label_weight)
    out[Match.LABEL_WEIGHT] = scale * objective.label_weight if objective.label_weight else 0
    out[Match.LABEL_MISS] = (ours[Softmax.REST] - ours[Softmax.LOGSUMEXP]).exp()
    out[Match.LABEL_LOSS] = results.loss
    out[Match.FACTOR] = factor


def finish_divergence(
    sums: Tensor, labels: Tensor, match: Tensor, objective: Objective, out: Results
) -> None:
    assert out.loss is not None and out.divergence is not None and out.label_loss is not None
    total, match[Match.CENTRE] = reduce(torch.add, sums)
    total = times(match[Match.FACTOR], total.clamp(min=0))
    out.divergence.copy_(total.masked_fill(labels == BAD, torch.nan))
    out.label_loss.copy_(match[Match.LABEL_LOSS])
    out.loss.copy_(objective.mix(out.divergence, out.label_loss))


def divergence(
    student: Values,
    teacher: Values,
    labels: Tensor,
    match: Tensor,
    objective: Objective,
    sums: bool,
    gradient: Tensor | None,
    residual: Tensor,
) -> Tensor | None:
    kind, beta = objective.kind, objective.beta
    totals = match.new_zeros(2, len(labels), dtype=torch.float64)
    for rows, columns in tiles(*student.shape):
        table = match[:, rows, None]
        ours, slope = capped_logits(student, rows, raw_logits(student, rows, columns))
        theirs, _ = capped_logits(teacher, rows, raw_logits(teacher, rows, columns))
        ours = (ours - table[Match.STUDENT_LOGSUMEXP]).to(ours.dtype)
        theirs = (theirs - table[Match.TEACHER_LOGSUMEXP]).to(ours.dtype)
        table = table.to(ours.dtype)
        p = ours.exp()
        by_p = derivative(kind, ours, theirs, beta) if kind.is_centred else None
        if sums:
            totals[0, rows] += divergence_terms(kind, ours, theirs, beta).sum(1)
            if by_p is not None:
                totals[1, rows] += times(p, by_p).sum(1)
        if gradient is None or columns.start >= gradient.shape[1]:
            continue
        if by_p is None:
            direction = p - theirs.exp()
        else:
            direction = times(p, by_p - table[Match.CENTRE]) * (1 - beta * (kind == Kind.JSD))
        at_label = is_label(labels[rows], student.first_id, columns)
        tile = times(table[Match.DIVERGENCE_WEIGHT], direction)
        tile += times(table[Match.LABEL_WEIGHT], p.where(~at_label, -table[Match.LABEL_MISS]))
        tile = times(tile, slope) if isinstance(slope, Tensor) else tile
        target = gradient[rows, columns]
        target.copy_(tile[:, : target.shape[1]])
    if gradient is not None:
        residual.zero_()
    return totals if sums else None
