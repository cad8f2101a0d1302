"""Errors of the FP8 backward against fp64, in norm and for each row of dW.

python -m scripts.accuracy.fp8 --model smollm2   # needs transformers, and downloads the model
python -m scripts.accuracy.fp8 --states F.pt     # reads the states from F.pt, or saves them there
python -m scripts.accuracy.fp8 --random 4096x128256

The states are repeated to 16384 tokens, since long sums of like terms show what short ones hide.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import megatron_xent as mx
from megatron_xent._call.fp8_offer import ForcedFp8
from megatron_xent._self_check.workload import Shape, random_inputs
from scripts.accuracy import losses
from scripts.accuracy.states import add_arguments, load_states

_CHUNK = 2048  # tokens; bounds the logits in fp64
Gradients = tuple[Tensor, Tensor]


def plain_gradients(loss: losses.Loss, inputs: list[Tensor], upstream: Tensor) -> Gradients:
    hidden, weight = (x.detach().requires_grad_() for x in inputs[:2])
    # In one piece unless it is fp64, since a sum of 16-bit pieces would round more than stock does.
    step = _CHUNK if hidden.dtype == torch.float64 else len(hidden)
    for part, labels, given in zip(
        *(x.split(step) for x in (hidden, inputs[2], upstream)), strict=True
    ):
        values = loss(part, weight, labels)
        values.backward(given.to(values))
    return hidden.grad, weight.grad


def fused_gradients(entropy: bool, fp8: bool, inputs: list[Tensor], upstream: Tensor) -> Gradients:
    leaves = [x.detach().requires_grad_() for x in inputs[:2]]
    logits = mx.LinearLogits(
        *leaves, temperature=losses.TEMPERATURE if entropy else 1.0, fp8_backward=fp8
    )
    with ForcedFp8() as forced:
        stats = mx.token_stats(logits, inputs[2], entropy=entropy)
        gradients = torch.autograd.grad(
            stats.entropy if entropy else -stats.log_prob, leaves, upstream
        )
    if fp8:
        forced.require_a_run()
    return gradients


def describe(ours: Gradients, exact: Gradients) -> str:
    dx, dw = ((a - b).norm() / b.norm().clamp(min=1e-300) for a, b in zip(ours, exact, strict=True))
    lengths = exact[1].norm(dim=1)
    rows = ((ours[1] - exact[1]).norm(dim=1) / lengths)[lengths > 0]
    ratio = (ours[1].double().norm(dim=1) / lengths)[lengths > 0].mean()
    return (
        f"dX {dx:.2e}, dW {dw:.2e}; dW's rows: median {rows.median():.1e}, "
        f"99th percentile {rows.quantile(0.99):.1e}, mean length {ratio - 1:+.2%}"
    )


def compare(title: str, inputs: list[Tensor], lowest: float, entropy: bool = False) -> None:
    """Upstream gradients are uniform from `lowest` to `lowest` + 1."""
    print(f"{title}, upstream gradients from {lowest:g} to {lowest + 1:g}")
    upstream = torch.rand(len(inputs[2]), generator=torch.Generator().manual_seed(0)) + lowest
    upstream = upstream.to(inputs[2].device)
    loss = losses.plain_entropy if entropy else losses.plain_loss
    exact = plain_gradients(loss, [inputs[0].double(), inputs[1].double(), inputs[2]], upstream)
    heads: dict[str, Callable[..., Gradients]] = {
        "bf16 logits": partial(plain_gradients, loss),
        "fused": partial(fused_gradients, entropy, False),
        "fused, FP8": partial(fused_gradients, entropy, True),
    }
    for name, gradients in heads.items():
        print(f"  {name:12} {describe(gradients(inputs, upstream), exact)}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_arguments(parser)
    parser.add_argument("--random", metavar="HxV", help="random inputs in place of a model's")
    parser.add_argument("--tokens", type=int, default=16384, help="default: 16384")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.random:
        shape = Shape(args.tokens, *map(int, args.random.split("x")))
        hidden, weight, labels = (x.detach() for x in random_inputs(shape, device))
    else:
        hidden, weight, labels = load_states(args, device)
        rows = torch.arange(args.tokens, device=device) % len(labels)
        hidden, labels = hidden[rows], labels[rows]
    inputs = [hidden, weight, labels]
    compare("Cross-entropy", inputs, 0.5)
    compare("Cross-entropy", inputs, -0.5)
    compare("Cross-entropy with a zero head", [hidden, torch.zeros_like(weight), labels], 0.5)
    compare(f"Entropy at temperature {losses.TEMPERATURE}", inputs, -0.5, entropy=True)


if __name__ == "__main__":
    main()
