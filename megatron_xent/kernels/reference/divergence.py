"""A divergence between two blocks of logits in memory, and its gradient."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Values
from megatron_xent.kernels.divergences import Kind, Objective, divergence_terms, log_ratio, times
from megatron_xent.kernels.reference.tiles import capped_logits, is_label, raw_logits, tiles
from megatron_xent.kernels.tables import Match


def divergence(
    student: Values, teacher: Values, labels: Tensor, match: Tensor, objective: Objective,
    sums: bool, gradient: Tensor | None, residual: Tensor,
) -> Tensor | None:  # fmt: skip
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
        ratio = log_ratio(kind, ours, theirs, beta) if kind.is_centred else None
        if sums:
            totals[0, rows] += divergence_terms(kind, ours, theirs, beta).sum(1)
            if ratio is not None:
                totals[1, rows] += times(p, ratio).sum(1)
        if gradient is None or columns.start >= gradient.shape[1]:
            continue
        if ratio is None:
            direction = p - theirs.exp()
        else:
            direction = times(p, ratio - table[Match.CENTRE]) * (1 - beta * (kind == Kind.JSD))
        at_label = is_label(labels[rows], student.first_id, columns)
        tile = times(table[Match.DIVERGENCE_WEIGHT], direction)
        tile += times(table[Match.LABEL_WEIGHT], p.where(~at_label, -table[Match.LABEL_MISS]))
        tile = times(tile, slope) if isinstance(slope, Tensor) else tile
        target = gradient[rows, columns]
        target.copy_(tile[:, : target.shape[1]])
    if gradient is not None:
        residual.zero_()
    return totals if sums else None
