"""One row of a case, and the usual ways to make one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import megatron_xent as mx
from megatron_xent._self_check.timing import Step
from scripts.benchmark import peers
from scripts.benchmark.accuracy import Head, Reference
from scripts.benchmark.inputs import Inputs

MIB = 1 << 20
DEFAULT = mx.LinearLogits.memory_budget
ROOMY = 1 << 40
SAMPLES = 128


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[], Step]  # a step returns its gradients, which don't count as memory
    is_peer: bool = False
    errors: Callable[[], dict[str, float]] | None = None
    graphed: bool = False  # timed as a CUDA graph's replay
    counts_launches: bool = False
    working_bytes: Callable[[Step], int] | None = None


def logits_of(inputs: Inputs, budget: int = DEFAULT, **options: Any) -> mx.LinearLogits:
    return mx.LinearLogits(inputs.hidden, inputs.weight, memory_budget=budget, **options)


def fused(budget: int, inputs: Inputs, reduction: str, **options: Any) -> torch.Tensor:
    logits = logits_of(inputs, budget, **options)
    return mx.cross_entropy(logits, inputs.labels, reduction=reduction)


def fused_per_token(budget: int, inputs: Inputs, reduction: str, **options: Any) -> torch.Tensor:
    """Reduces outside the head, which then can't stream."""
    losses = fused(budget, inputs, "none", **options)
    return losses.mean() if reduction == "mean" else losses


def of_loss(name: str, inputs: Inputs, loss: Callable[[], torch.Tensor]) -> Contender:
    return Contender(name, lambda: lambda: inputs.gradients(loss()))


def of_head(name: str, head: Head, inputs: Inputs, reference: Reference | None = None) -> Contender:
    return replace(
        of_loss(name, inputs, partial(head, inputs, "mean")),
        is_peer=name in peers.CROSS_ENTROPY,
        errors=reference and partial(reference.errors, head),
    )
