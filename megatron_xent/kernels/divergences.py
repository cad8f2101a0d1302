"""The divergences, column by column, from log-probabilities."""

import math
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

# Stands for the log of a teacher's probability of 0 where the divergence would be infinite.
LOG_OF_ZERO = -104.0


class Kind(IntEnum):
    CROSS_ENTROPY = 0
    FORWARD_KL = 1
    REVERSE_KL = 2
    JSD = 3
    TOTAL_VARIATION = 4

    @property
    def is_centred(self) -> bool:
        """Whether the gradient needs a sum over the whole row first."""
        return self in (Kind.REVERSE_KL, Kind.JSD, Kind.TOTAL_VARIATION)


@dataclass(frozen=True)
class Objective:
    kind: Kind
    beta: float
    label_weight: float

    def mix(self, divergence: Tensor, label_loss: Tensor) -> Tensor:
        """A new tensor, in which a part of weight 0 is left out even if it is infinite."""
        if self.label_weight in (0, 1):
            return (label_loss if self.label_weight else divergence).clone()
        return (1 - self.label_weight) * divergence + self.label_weight * label_loss


def derivative(kind: Kind, student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Of a centred kind's terms by p, without the JSD's factor of 1 - beta.

    A KL's is log(p / q), where q is what the student's own KL is taken against.
    """
    if kind == Kind.TOTAL_VARIATION:
        gap = student - teacher
        return gap.where(gap.isnan(), gap.sign() / 2)
    if kind == Kind.JSD:
        return student - _log_mixture(student, teacher, beta)
    return student - teacher.masked_fill(teacher == -torch.inf, LOG_OF_ZERO)


def divergence_terms(kind: Kind, student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Terms that sum to the divergence.

    Those of a KL include q - p, which sums to 0. That makes each one non-negative, and cancels
    the error of either logsumexp to first order.
    """
    p, t = student.exp(), teacher.exp()
    if kind == Kind.CROSS_ENTROPY:
        return -times(t, student)
    if kind == Kind.FORWARD_KL:
        return times(t, teacher - student) + (p - t)
    if kind == Kind.TOTAL_VARIATION:
        return (p - t).abs() / 2
    students = times(p, derivative(kind, student, teacher, beta))
    if kind == Kind.REVERSE_KL:
        return students + (t - p)
    return beta * times(t, teacher - _log_mixture(student, teacher, beta)) + (1 - beta) * students


def times(probability: Tensor, log: Tensor) -> Tensor:
    """A product in which a probability of 0 beats an infinite log."""
    return probability * log.masked_fill(probability == 0, 0)


def _log_mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
