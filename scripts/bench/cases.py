"""What is measured. A case's first contender is the baseline of the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import megatron_xent as mx
from scripts.bench import peers
from scripts.bench.inputs import Inputs, Shape
from scripts.bench.timing import Step, graphed

MIB = 1 << 20
ROOMY = 1 << 40


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[], Step]  # a step returns its gradients, which don't count as memory


def _logits(inputs: Inputs, budget: int = 4096 * MIB) -> mx.LinearLogits:
    return mx.LinearLogits(inputs.hidden, inputs.weight, memory_budget=budget)


def _ours(name: str, inputs: Inputs, loss: Callable[[], torch.Tensor]) -> Contender:
    return Contender(name, lambda: lambda: inputs.gradients(loss()))


def cross_entropy(shape: Shape) -> list[Contender]:
    inputs = Inputs.random(shape)

    def loss(budget: int) -> torch.Tensor:
        return mx.cross_entropy(_logits(inputs, budget), inputs.labels)

    budgets = {"keep": ROOMY, "256 MiB budget": 256 * MIB}
    if 2 * shape.tokens * shape.vocab > 4096 * MIB:
        budgets["default budget"] = 4096 * MIB
    return [
        Contender("floor", inputs.floor),
        *(_ours(name, inputs, partial(loss, budget)) for name, budget in budgets.items()),
        Contender("Megatron", partial(peers.megatron_stock, inputs)),
        Contender("Megatron + TE loss", partial(peers.transformer_engine, inputs)),
    ]


def rl(shape: Shape) -> list[Contender]:
    inputs = Inputs.random(shape)
    ids = torch.randint(shape.vocab, (shape.tokens, 32), device="cuda")
    ids[:, 0] = inputs.labels
    support = mx.Support(ids.view(-1), torch.arange(shape.tokens + 1, device="cuda") * 32)

    def both() -> torch.Tensor:
        stats = mx.token_stats(_logits(inputs, ROOMY), inputs.labels, entropy=True)
        return (stats.log_prob + stats.entropy).mean()

    def restricted() -> torch.Tensor:
        return mx.token_stats(_logits(inputs), inputs.labels, support=support).log_prob.mean()

    return [
        Contender("floor", inputs.floor),
        _ours("log-probs + entropy", inputs, both),
        _ours("32 ids a token", inputs, restricted),
        Contender("verl", partial(peers.verl, inputs)),
    ]


def rl_forward(shape: Shape) -> list[Contender]:
    inputs = Inputs.random(shape)

    @torch.no_grad()
    def forward() -> None:
        mx.token_stats(_logits(inputs), inputs.labels, entropy=True)

    return [
        Contender("one GEMM", partial(inputs.floor, forward_only=True)),
        Contender("log-probs + entropy", lambda: forward),
        Contender("verl", partial(peers.verl, inputs, forward_only=True)),
    ]


def dense(shape: Shape) -> list[Contender]:
    """Reads the logits twice and writes their gradient: the bytes of one and a half copies."""
    values = 3 * torch.randn(shape.tokens, shape.vocab, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(shape.vocab, (shape.tokens,), device="cuda")
    source = torch.cat([values, values[: shape.tokens // 2]])
    target, upstream = torch.empty_like(source), torch.randn(shape.tokens, device="cuda")
    values.requires_grad_()

    def copy() -> None:
        target.copy_(source)

    def stats(entropy: bool) -> object:
        stats = mx.token_stats(mx.DenseLogits(values), labels, entropy=entropy)
        results = [stats.log_prob, stats.entropy][: 1 + entropy]
        return torch.autograd.grad(results, values, [upstream] * len(results))

    return [
        Contender("copy of its bytes", lambda: copy),
        Contender("log-probs", lambda: partial(stats, False)),
        Contender("log-probs + entropy", lambda: partial(stats, True)),
        Contender("log-probs, graph", lambda: graphed(partial(stats, False))),
        Contender("with entropy, graph", lambda: graphed(partial(stats, True))),
    ]


def distillation(shape: Shape) -> list[Contender]:
    student, teacher = Inputs.random(shape), Inputs.random(shape, seed=1)
    with torch.no_grad():
        tops = [
            (part @ teacher.weight.T).float().log_softmax(1).topk(64)
            for part in teacher.hidden.split(1024)
        ]
    top_k = mx.TopK(
        torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])
    )

    def loss(theirs: mx.LinearLogits | mx.TopK, **options: object) -> torch.Tensor:
        return mx.distillation_loss(_logits(student), theirs, **options).loss

    kinds = ("forward_kl", "reverse_kl", "jsd")
    mixed = partial(loss, top_k, labels=student.labels, label_weight=0.5)
    return [
        Contender("floor", student.floor),
        *(_ours(kind, student, partial(loss, _logits(teacher), kind=kind)) for kind in kinds),
        _ours("top 64", student, partial(loss, top_k)),
        _ours("top 64 + labels", student, mixed),
        Contender("Liger forward KL", partial(peers.liger_jsd, student, teacher, 0.0)),
        Contender("Liger JSD", partial(peers.liger_jsd, student, teacher, 0.5)),
    ]


CASES = {case.__name__: case for case in (cross_entropy, rl, rl_forward, dense, distillation)}
