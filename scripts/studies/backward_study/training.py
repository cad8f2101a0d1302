"""The training loop that every regime shares."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_xent._plan.fp8_offer import ForcedFp8
from scripts.backward_study.heads import EXACT, Head
from scripts.backward_study.model import Gpt
from scripts.backward_study.regimes import Recipe

EVALUATIONS = 10
WEIGHT_DECAY = 0.1


class Objective(NamedTuple):
    """One batch, after the model's layers: any head can finish it."""

    hidden: Tensor
    loss: Callable[[Head], Tensor]


class Task(Protocol):
    """A seed fixes a task's initial weights and its batches, whatever the head."""

    model: Gpt
    facts: dict[str, float]

    def objective(self, step: int) -> Objective: ...

    def evaluate(self) -> dict[str, Tensor]: ...


def train(task: Task, head: Head, recipe: Recipe) -> list[dict[str, float]]:
    """Return the task's metrics and the head's error in dX, at each evaluation."""
    optimizer = adamw(task.model, recipe.epsilon)
    curve = []
    for step in range(1, recipe.steps + 1):
        objective = task.objective(step - 1)
        is_evaluated = step * EVALUATIONS % recipe.steps < EVALUATIONS
        with ForcedFp8() as forced:
            error = {"dx_error": gradient_error(objective, head)} if is_evaluated else {}
            objective.loss(head).backward()
        if head.name == "fp8":
            forced.require_a_run()
        update(task.model, optimizer, recipe.rate * schedule(step / recipe.steps))
        if is_evaluated:
            metrics = task.evaluate() | error
            curve.append({"step": step} | {k: round(it.item(), 5) for k, it in metrics.items()})
    if head.name == "sampled" and all(point["dx_error"] == 0 for point in curve):
        raise RuntimeError("the sampled backward did not run: every dX was the exact head's")
    return curve


def adamw(model: Gpt, epsilon: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), eps=epsilon, weight_decay=WEIGHT_DECAY, fused=True
    )


def update(model: Gpt, optimizer: torch.optim.AdamW, rate: float) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()
    optimizer.zero_grad()


def schedule(progress: float) -> float:
    """Warms up for a tenth of the run, and follows a cosine down to a tenth."""
    return min(10 * progress, 1) * (0.55 + 0.45 * math.cos(math.pi * progress))


def gradient_error(objective: Objective, head: Head) -> Tensor:
    """How far this head's dX is from the exact head's, relative and in norm."""
    own, exact = (
        torch.autograd.grad(objective.loss(it), objective.hidden)[0].float() for it in (head, EXACT)
    )
    return (own - exact).norm() / exact.norm()
