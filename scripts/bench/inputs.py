"""Shapes, random inputs, and the floor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scripts.bench.timing import Step


class Shape(NamedTuple):
    tokens: int
    hidden_size: int
    vocab: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


SHAPES = {
    "A": Shape(8192, 4096, 128256),
    "B": Shape(16384, 1024, 151936),
    "C": Shape(8192, 4096, 16128),
    "D": Shape(32768, 4096, 128256),
    "E": Shape(2169, 896, 151936),
}


@dataclass(frozen=True)
class Inputs:
    """bf16, with logits of standard deviation 3. Zeros would draw less power and run faster."""

    hidden: Tensor
    weight: Tensor
    labels: Tensor

    @classmethod
    def random(cls, shape: Shape, seed: int = 0) -> "Inputs":
        torch.manual_seed(seed)
        hidden, weight = (
            torch.randn(rows, shape.hidden_size, device="cuda", dtype=torch.bfloat16)
            for rows in (shape.tokens, shape.vocab)
        )
        weight *= 3 / shape.hidden_size**0.5
        labels = torch.randint(shape.vocab, (shape.tokens,), device="cuda")
        return cls(hidden.requires_grad_(), weight.requires_grad_(), labels)

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, (self.hidden, self.weight))

    def floor(self, *, forward_only: bool = False) -> Step:
        """The three GEMMs in bare cuBLAS, or the first alone."""
        hidden, weight = self.hidden.detach(), self.weight.detach()

        def gemms() -> object:
            logits = hidden @ weight.T
            return None if forward_only else (logits @ weight, logits.T @ hidden)

        return gemms
