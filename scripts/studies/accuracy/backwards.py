"""Compares backwards with fp64, in norm and for each row of dW."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._self_check.workload import Shape, random_inputs
from scripts.accuracy import losses, states

_CHUNK = 2048  # tokens; bounds the logits in fp64
Gradients = tuple[Tensor, Tensor]


class Quantity(NamedTuple):
    title: str
    plain: losses.Loss
    fused: losses.Loss


CROSS_ENTROPY = Quantity("Cross-entropy", losses.plain_loss, losses.fused_loss)
ENTROPY = Quantity(
    f"Entropy at temperature {losses.TEMPERATURE}", losses.plain_entropy, losses.fused_entropy
)

# From a fused loss, its inputs and the upstream gradient. Inputs are X, W and a target a token.
Backward = Callable[[losses.Loss, list[Tensor], Tensor], Gradients]


def gradients(
    loss: losses.Loss, inputs: list[Tensor], upstream: Tensor, **options: object
) -> Gradients:
    hidden, weight = (x.detach().requires_grad_() for x in inputs[:2])
    # In one piece unless it is fp64, since a sum of 16-bit pieces would round more than stock does.
    step = _CHUNK if hidden.dtype == torch.float64 else len(hidden)
    for part, targets, given in zip(
        *(x.split(step) for x in (hidden, inputs[2], upstream)), strict=True
    ):
        values = loss(part, weight, targets, **options)
        values.backward(given.to(values))
    return hidden.grad, weight.grad


def describe(ours: Gradients, exact: Gradients) -> str:
    dx, dw = ((a - b).norm() / b.norm().clamp(min=1e-300) for a, b in zip(ours, exact, strict=True))
    lengths = exact[1].norm(dim=1)
    rows = ((ours[1] - exact[1]).norm(dim=1) / lengths)[lengths > 0]
    ratio = (ours[1].double().norm(dim=1) / lengths)[lengths > 0].mean()
    return (
        f"dX {dx:.2e}, dW {dw:.2e}; dW's rows: median {rows.median():.1e}, "
        f"99th percentile {rows.quantile(0.99):.1e}, mean length {ratio - 1:+.2%}"
    )


def compare(
    quantity: Quantity, inputs: list[Tensor], lowest: float, backwards: dict[str, Backward]
) -> None:
    """Upstream gradients are uniform from `lowest` to `lowest` + 1."""
    print(f"{quantity.title}, upstream gradients from {lowest:g} to {lowest + 1:g}")
    upstream = torch.rand(len(inputs[2]), generator=torch.Generator().manual_seed(0)) + lowest
    upstream = upstream.to(inputs[2].device)
    exact = gradients(quantity.plain, [inputs[0].double(), inputs[1].double(), inputs[2]], upstream)

    def report(name: str, ours: Gradients) -> None:
        print(f"  {name:12} {describe(ours, exact)}", flush=True)

    report("bf16 logits", gradients(quantity.plain, inputs, upstream))
    for name, backward in {"fused": gradients, **backwards}.items():
        report(name, backward(quantity.fused, inputs, upstream))


def parse_inputs(description: str, argv: list[str] | None, tokens: int) -> list[Tensor]:
    """X, W and the labels that the command line asks for. `tokens` is the default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    states.add_arguments(parser)
    parser.add_argument("--random", metavar="HxV", help="random inputs in place of a model's")
    parser.add_argument("--tokens", type=int, default=tokens, help=f"default: {tokens}")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.random:
        shape = Shape(args.tokens, *map(int, args.random.split("x")))
        return [x.detach() for x in random_inputs(shape, device)]
    hidden, weight, labels = states.load_states(args, device)
    rows = torch.arange(args.tokens, device=device) % len(labels)
    return [hidden[rows], weight, labels[rows]]
