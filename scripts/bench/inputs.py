"""Shapes, random inputs, and the floor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._self_check.timing import Step

DEVICE = "cuda"
FLOOR_CHUNK = 32768  # tokens; bounds the floor's logits, and is too long to slow its GEMMs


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
MODELS = {  # hidden size, vocabulary
    "gpt2": (768, 50257),
    "llama2-7b": (4096, 32000),
    "llama3-8b": (4096, 128256),
    "llama3-70b": (8192, 128256),
    "qwen3-0.6b": (1024, 151936),
    "qwen3-8b": (4096, 151936),
    "gemma2-2b": (2304, 256000),  # without its softcap, which most peers lack
    "deepseek-v3": (7168, 129280),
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
            torch.randn(rows, shape.hidden_size, device=DEVICE, dtype=torch.bfloat16)
            for rows in (shape.tokens, shape.vocab)
        )
        weight *= 3 / shape.hidden_size**0.5
        labels = torch.randint(shape.vocab, (shape.tokens,), device=DEVICE)
        return cls(hidden.requires_grad_(), weight.requires_grad_(), labels)

    def masked(self, share: float) -> "Inputs":
        """The same, with this share of the tokens ignored, at random."""
        order = torch.randperm(len(self.labels), device=DEVICE)
        ignored = order[: round(share * len(order))]
        return Inputs(self.hidden, self.weight, self.labels.index_fill(0, ignored, -100))

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        trained = [tensor for tensor in (self.hidden, self.weight) if tensor.requires_grad]
        return torch.autograd.grad(loss, trained)

    def floor(self, *, forward_only: bool = False) -> Step:
        """The three GEMMs in bare cuBLAS, or the first alone."""
        chunks, weight = self.hidden.detach().split(FLOOR_CHUNK), self.weight.detach()

        def gemms() -> object:
            hidden_grads, weight_grad = [], None
            for hidden in chunks:
                logits = hidden @ weight.T
                if not forward_only:
                    hidden_grads.append(logits @ weight)
                    if weight_grad is None:
                        weight_grad = logits.T @ hidden
                    else:
                        weight_grad.addmm_(logits.T, hidden)
                del logits
            return hidden_grads, weight_grad

        return gemms
