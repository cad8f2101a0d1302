"""Each quantity twice: from a matrix of logits in the inputs' dtype, and fused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import megatron_xent as mx

TEMPERATURE = 0.6
TEACHER_NOISE = 0.5  # the standard deviation of its logits from the student's
Loss = Callable[..., Tensor]  # of hidden, weight and any per-token targets
Ranking = Callable[[Tensor, Tensor, int], mx.TopK]


def plain_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))


def plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(plain_logits(hidden, weight), labels, reduction="none")


def fused_loss(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return mx.cross_entropy(mx.LinearLogits(hidden, weight, **options), labels, reduction="none")


def plain_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    log_probs = (plain_logits(hidden, weight) / TEMPERATURE).log_softmax(1)
    return -(log_probs.exp() * log_probs).sum(1)


def fused_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    logits = mx.LinearLogits(hidden, weight, temperature=TEMPERATURE, **options)
    return mx.token_stats(logits, labels, entropy=True).entropy


def plain_kl(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor) -> Tensor:
    teacher = plain_logits(teacher_hidden.to(hidden), weight.detach()).log_softmax(1)
    return (teacher.exp() * (teacher - plain_logits(hidden, weight).log_softmax(1))).sum(1)


def fused_kl(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, **options: Any) -> Tensor:
    student, teacher = (
        mx.LinearLogits(hidden, weight, **options),
        mx.LinearLogits(teacher_hidden, weight.detach()),
    )
    return mx.distillation_loss(student, teacher, reduction="none").loss


def plain_log_probs(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return plain_logits(hidden, weight).log_softmax(1).gather(1, ids)


def fused_log_probs(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return mx.token_stats(mx.LinearLogits(hidden, weight), None, log_probs_at=ids).log_probs_at


def plain_truncated_kl(hidden: Tensor, weight: Tensor, ids: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.exp() * (teacher - plain_log_probs(hidden, weight, ids))).sum(1)


def fused_truncated_kl(hidden: Tensor, weight: Tensor, ids: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.exp() * (teacher - fused_log_probs(hidden, weight, ids))).sum(1)


def plain_top(hidden: Tensor, weight: Tensor, k: int) -> mx.TopK:
    log_probs, ids = plain_logits(hidden, weight).log_softmax(1).topk(k)
    return mx.TopK(ids, log_probs)


def fused_top(hidden: Tensor, weight: Tensor, k: int) -> mx.TopK:
    return mx.token_stats(mx.LinearLogits(hidden, weight), None, top_k=k).top_k
