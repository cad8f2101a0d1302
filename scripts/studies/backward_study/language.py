"""Tasks on text: predicting the next token, and imitating a teacher that does."""

import copy

import torch
from torch import Tensor

import megatron_xent as mx
from scripts.backward_study.heads import Head
from scripts.backward_study.model import Gpt
from scripts.backward_study.text import Split
from scripts.backward_study.training import Objective

EVALUATION_BATCH = 32


class NextToken:
    def __init__(self, model: Gpt, data: Split) -> None:
        self.model, self.data = model, data
        self.facts = {
            "validation_tokens": data.is_rare.numel(),
            "rare_tokens": int(data.is_rare.sum()),
            "epochs": round(data.epochs, 2),
        }

    def objective(self, step: int) -> Objective:
        batch = self.data.batches[step]
        hidden, weight = self.model(batch[:, :-1])
        labels = batch[:, 1:].contiguous()
        return Objective(hidden, lambda head: head.cross_entropy(hidden, weight, labels))

    @torch.no_grad()
    def evaluate(self) -> dict[str, Tensor]:
        """Validation losses, from unrounded logits for every head alike."""
        parts = [
            mx.linear_cross_entropy(*self.model(part[:, :-1]), part[:, 1:], reduction="none")
            for part in self.data.validation.split(EVALUATION_BATCH)
        ]
        losses = torch.cat(parts).double()
        return {"all": losses.mean(), "rare": losses[self.data.is_rare].mean()}


class Distillation(NextToken):
    """The student is the teacher less its later layers, and learns from the forward KL alone.

    So it starts near the teacher, and no label adds noise that could hide a head's own.
    """

    def __init__(self, teacher: Gpt, data: Split, top_k: int | None) -> None:
        student = copy.deepcopy(teacher)
        student.layers = student.layers[: len(student.layers) // 2]
        super().__init__(student, data)
        self.teacher, self.top_k = teacher, top_k

    def objective(self, step: int) -> Objective:
        ids = self.data.batches[step, :, :-1]
        with torch.no_grad():
            target = mx.LinearLogits(*self.teacher(ids))
            if self.top_k:
                target = mx.token_stats(target, None, top_k=self.top_k).top_k
        hidden, weight = self.model(ids)

        def loss(head: Head) -> Tensor:
            return mx.distillation_loss(head.logits(hidden, weight), target).loss

        return Objective(hidden, loss)

    @torch.no_grad()
    def evaluate(self) -> dict[str, Tensor]:
        """Also the forward KL from all of the teacher's logits."""
        parts = [
            mx.distillation_loss(
                *(mx.LinearLogits(*model(part[:, :-1])) for model in (self.model, self.teacher)),
                reduction="none",
            ).loss
            for part in self.data.validation.split(EVALUATION_BATCH)
        ]
        return super().evaluate() | {"kl": torch.cat(parts).double().mean()}
