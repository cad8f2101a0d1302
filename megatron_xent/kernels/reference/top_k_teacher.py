"""A divergence from a teacher's top K ids and its rest, and the gradient, in fp64."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent.kernels.divergences import Kind, Objective, derivative, divergence_terms, times
from megatron_xent.kernels.listed import (
    EMPTY_REST,
    MASKED_REST,
    NO_MASS,
    TopKGradient,
    TopKLogits,
    TopKRows,
)
from megatron_xent.kernels.reference.tiles import finish
from megatron_xent.kernels.tables import IGNORED, Results, Softmax


class _LogProbs(NamedTuple):
    entries: Tensor  # [N, K + 2]: the student's at the ids, and of all others
    is_label: Tensor
    has_mass: Tensor
    student: Tensor  # [N, K + 1]: the last two entries share a bucket
    teacher: Tensor


def _log_probs(logits: Tensor, softmax: Tensor, teacher: TopKRows, floor: float) -> _LogProbs:
    """The student's logits are raised to `floor`."""
    ids = torch.nn.functional.pad(teacher.ids, (0, 1), value=-1)
    listed = logits.double().masked_fill(teacher.ids < 0, -torch.inf)
    joined = torch.cat([listed, softmax[Softmax.LOGSUMEXP, :, None]], 1)
    entries = joined.clamp(min=floor).log_softmax(1)
    student = torch.cat([entries[:, :-2], entries[:, -2:].logsumexp(1, keepdim=True)], 1)
    theirs = teacher.buckets.clone()
    is_empty = (theirs[:, -1] < EMPTY_REST) & (student[:, -1] < MASKED_REST)
    theirs[:, -1].masked_fill_(is_empty, -torch.inf)
    is_label = (ids == teacher.labels[:, None]) & (ids >= 0)
    return _LogProbs(entries, is_label, ~(joined < floor), student, theirs)


def top_k_losses(student: TopKLogits, teacher: TopKRows, objective: Objective) -> Results:
    logits, _ = finish(student.raw, student.scale, student.softcap)
    logs = _log_probs(logits, student.softmax, teacher, -torch.inf)
    terms = divergence_terms(objective.kind, logs.student, logs.teacher, objective.beta)
    at_label = logs.entries.where(logs.is_label | logs.entries.isnan(), 0)
    # Rounding can leave the sum just under 0.
    divergence, label_loss = (
        part.masked_fill(teacher.labels == IGNORED, 0).to(student.scale.dtype)
        for part in (terms.sum(1).clamp(min=0), 0 - at_label.sum(1))
    )
    loss = objective.mix(divergence, label_loss)
    return Results(loss, divergence=divergence, label_loss=label_loss)


def top_k_gradient(
    student: TopKLogits, teacher: TopKRows, objective: Objective, upstream: Tensor
) -> TopKGradient:
    logits, slope = finish(student.raw, student.scale, student.softcap)
    logs = _log_probs(logits, student.softmax, teacher, NO_MASS)
    p, kind, beta = logs.student.exp(), objective.kind, objective.beta
    if kind.is_centred:
        by_p = derivative(kind, logs.student, logs.teacher, beta)
        of_buckets = times(p, by_p) * (1 - beta * (kind == Kind.JSD))
    else:
        of_buckets = p - logs.teacher.exp()
    of_buckets = of_buckets - p * of_buckets.sum(1, keepdim=True)
    shares = (logs.entries[:, -2:] - logs.student[:, -1:]).exp()
    of_divergence = torch.cat([of_buckets[:, :-1], of_buckets[:, -1:] * shares], 1)
    gradient = objective.mix(of_divergence, logs.entries.exp() - logs.is_label.double())

    is_live = (upstream != 0) & (teacher.labels != IGNORED)
    gradient = (gradient * upstream[:, None]).where(logs.has_mass & is_live[:, None], 0)
    raw = times(gradient[:, :-1], student.scale[:, None].double() * slope)
    largest = raw.abs().amax(1).nan_to_num(torch.inf, torch.inf)
    return TopKGradient(raw, largest, gradient[:, -1])
