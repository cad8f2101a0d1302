"""What is timed: a head's shape, random inputs for it, and the floor."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._self_check.timing import Step

FLOOR_CHUNK = 32768  # tokens; bounds the floor's logits, and is too long to slow its GEMMs


class Shape(NamedTuple):
    tokens: int
    hidden_size: int
    vocab: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


def random_inputs(
    shape: Shape, device: torch.device | str, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """X and W in bf16, and labels. The logits have standard deviation 3, since zeros would draw
    less power and run faster."""
    torch.manual_seed(seed)
    hidden, weight = (
        torch.randn(rows, shape.hidden_size, device=device, dtype=torch.bfloat16)
        for rows in (shape.tokens, shape.vocab)
    )
    weight *= 3 / shape.hidden_size**0.5
    labels = torch.randint(shape.vocab, (shape.tokens,), device=device)
    return hidden.requires_grad_(), weight.requires_grad_(), labels


def floor(hidden: Tensor, weight: Tensor, *, forward_only: bool = False) -> Step:
    """The three GEMMs in bare cuBLAS, or the first alone."""
    chunks, weight = hidden.detach().split(FLOOR_CHUNK), weight.detach()

    def gemms() -> object:
        hidden_grads, weight_grad = [], None
        for chunk in chunks:
            logits = chunk @ weight.T
            if not forward_only:
                hidden_grads.append(logits @ weight)
                if weight_grad is None:
                    weight_grad = logits.T @ chunk
                else:
                    weight_grad.addmm_(logits.T, chunk)
            del logits
        return hidden_grads, weight_grad

    return gemms
