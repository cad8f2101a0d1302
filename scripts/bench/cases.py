"""What is measured. A case's first contender is the baseline of the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

import megatron_xent as mx
from megatron_xent._self_check.timing import Step
from scripts.bench import peers
from scripts.bench.accuracy import Head, Reference
from scripts.bench.held_sms import with_held_sms
from scripts.bench.inputs import Inputs, Shape
from scripts.bench.megatron_head import patched_head

MIB = 1 << 20
DEFAULT = mx.LinearLogits.memory_budget
ROOMY = 1 << 40


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[], Step]  # a step returns its gradients, which don't count as memory
    is_peer: bool = False
    errors: Callable[[], dict[str, float]] | None = None
    graphed: bool = False  # timed as a CUDA graph's replay
    counts_launches: bool = False


def _logits(inputs: Inputs, budget: int = DEFAULT) -> mx.LinearLogits:
    return mx.LinearLogits(inputs.hidden, inputs.weight, memory_budget=budget)


def _ours(name: str, inputs: Inputs, loss: Callable[[], torch.Tensor]) -> Contender:
    return Contender(name, lambda: lambda: inputs.gradients(loss()))


def _fused(budget: int, inputs: Inputs, reduction: str) -> torch.Tensor:
    return mx.cross_entropy(_logits(inputs, budget), inputs.labels, reduction=reduction)


def _fused_per_token(budget: int, inputs: Inputs, reduction: str) -> torch.Tensor:
    """Reduces outside the head, which then can't stream."""
    losses = _fused(budget, inputs, "none")
    return losses.mean() if reduction == "mean" else losses


def _head(name: str, head: Head, inputs: Inputs, reference: Reference | None = None) -> Contender:
    return replace(
        _ours(name, inputs, partial(head, inputs, "mean")),
        is_peer=name in peers.CROSS_ENTROPY,
        errors=reference and partial(reference.errors, head),
    )


def cross_entropy(shape: Shape) -> list[Contender]:
    """The mean loss and its gradients, beside every peer."""
    inputs = Inputs.random(shape)
    reference = Reference(inputs)
    heads = {
        "keep": partial(_fused, ROOMY),
        "default budget": partial(_fused, DEFAULT),
        "256 MiB budget": partial(_fused_per_token, 256 * MIB),
        **peers.CROSS_ENTROPY,
    }
    return [
        Contender("floor", inputs.floor),
        *(_head(name, head, inputs, reference) for name, head in heads.items()),
    ]


def graph(shape: Shape) -> list[Contender]:
    """Cross-entropy replayed from a CUDA graph, which leaves out the host's time."""
    names = ("floor", "keep", "TE")
    return [
        replace(it, graphed=True, errors=None) for it in cross_entropy(shape) if it.name in names
    ]


def host(shape: Shape) -> list[Contender]:
    """The host's time and the launches of one call, at a shape too small to busy the GPU."""
    inputs = Inputs.random(shape)
    heads = {
        "PyTorch unfused": peers.pytorch_unfused,
        "default budget": partial(_fused, DEFAULT),
        "TE": peers.transformer_engine,
    }
    return [replace(_head(*head, inputs), counts_launches=True) for head in heads.items()]


def held_sms(shape: Shape) -> list[Contender]:
    """Cross-entropy while another stream holds 16 SMs, as a collective does, and on an idle GPU."""
    inputs = Inputs.random(shape)
    idle = [
        _head("idle", partial(_fused, DEFAULT), inputs),
        Contender("floor", inputs.floor),
        *(_head(name, peers.CROSS_ENTROPY[name], inputs) for name in ("TE", "quack")),
    ]

    def held(contender: Contender) -> Contender:
        name = "held" if contender is idle[0] else f"{contender.name}, held"
        return replace(contender, name=name, build=lambda: with_held_sms(contender.build()))

    return [it for contender in idle for it in (contender, held(contender))]


def options(shape: Shape) -> list[Contender]:
    """Cross-entropy with Gemma 2's softcap of 30, or with a trained bias, at the default budget."""
    inputs = Inputs.random(shape)
    logits, bias = _logits(inputs), torch.randn_like(inputs.weight[:, 0]).requires_grad_()

    def capped() -> torch.Tensor:
        return mx.cross_entropy(replace(logits, softcap=30.0), inputs.labels)

    def biased() -> object:
        loss = mx.cross_entropy(replace(logits, bias=bias), inputs.labels)
        return torch.autograd.grad(loss, (inputs.hidden, inputs.weight, bias))

    return [
        Contender("floor", inputs.floor),
        _head("plain", partial(_fused, DEFAULT), inputs),
        _ours("softcap", inputs, capped),
        Contender("bias", lambda: biased),
    ]


def long(shape: Shape) -> list[Contender]:
    """Cross-entropy in 3.2 GiB, also in a patched Megatron model with an fp32 main_grad."""
    inputs, budget = Inputs.random(shape), int(3.2 * 1024 * MIB)
    return [
        Contender("floor", inputs.floor),
        _head("3.2 GiB budget", partial(_fused, budget), inputs),
        Contender("3.2 GiB budget in Megatron", partial(patched_head, inputs, budget)),
    ]


def fp8(shape: Shape) -> list[Contender]:
    """Cross-entropy with the FP8 backward permitted, also into an fp32 main_grad."""
    inputs = Inputs.random(shape)

    def permitted(inputs: Inputs, reduction: str, **options: object) -> torch.Tensor:
        logits = mx.LinearLogits(inputs.hidden, inputs.weight, fp8_backward=True, **options)
        return mx.cross_entropy(logits, inputs.labels, reduction=reduction)

    def into_main_grad() -> Step:
        weight = inputs.weight.detach().requires_grad_()
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        weight.sparse_placeholder_grad = True  # as in a patched Megatron model
        own = replace(inputs, weight=weight)

        def step() -> torch.Tensor:
            permitted(own, "mean", accumulate_into_main_grad=True).backward()
            hidden_grad, own.hidden.grad, weight.grad = own.hidden.grad, None, None
            return hidden_grad

        return step

    def with_entropy() -> torch.Tensor:
        logits = replace(_logits(inputs, ROOMY), fp8_backward=True)
        stats = mx.token_stats(logits, inputs.labels, entropy=True)
        return (stats.log_prob + stats.entropy).mean()

    return [
        Contender("floor", inputs.floor),
        _head("bf16", partial(_fused, DEFAULT), inputs),
        _head("FP8", permitted, inputs),
        Contender("FP8 into main_grad", into_main_grad),
        _ours("FP8, log-probs + entropy", inputs, with_entropy),
        _head("TE", peers.CROSS_ENTROPY["TE"], inputs),
    ]


def masked(shape: Shape) -> list[Contender]:
    """Cross-entropy with tokens ignored or masked at random. The floor is that of all tokens."""
    inputs, head = Inputs.random(shape), partial(_fused, DEFAULT)
    patched = partial(patched_head, inputs, DEFAULT)
    return [
        Contender("floor", inputs.floor),
        *(_head(f"{share:.0%} masked", head, inputs.masked(share)) for share in (0.5, 0.9)),
        Contender("unmasked in Megatron", patched),
        Contender("50% -100 in Megatron", partial(patched_head, inputs.masked(0.5), DEFAULT)),
        Contender("50% loss_mask in Megatron", partial(patched, 0.5)),
        Contender("50% trained in Megatron", partial(patched, 0.5, 0.1)),
    ]


def frozen(shape: Shape) -> list[Contender]:
    """Cross-entropy with a frozen weight, in 1 GiB. The floor still has three GEMMs."""
    inputs = Inputs.random(shape)
    inputs.weight.requires_grad_(False)
    return [
        Contender("floor", inputs.floor),
        _head("1 GiB budget", partial(_fused, 1024 * MIB), inputs),
    ]


def rl(shape: Shape) -> list[Contender]:
    """Log-probs with entropy, and log-probs within a short list of ids, with gradients."""
    inputs = Inputs.random(shape)
    device = inputs.labels.device
    ids = torch.randint(shape.vocab, (shape.tokens, 32), device=device)
    ids[:, 0] = inputs.labels
    support = mx.Support(ids.view(-1), torch.arange(shape.tokens + 1, device=device) * 32)

    def both() -> torch.Tensor:
        stats = mx.token_stats(_logits(inputs, ROOMY), inputs.labels, entropy=True)
        return (stats.log_prob + stats.entropy).mean()

    def restricted() -> torch.Tensor:
        return mx.token_stats(_logits(inputs), inputs.labels, support=support).log_prob.mean()

    return [
        Contender("floor", inputs.floor),
        _ours("log-probs + entropy", inputs, both),
        _ours("32 ids a token", inputs, restricted),
        Contender("verl", partial(peers.verl_with_entropy, inputs), is_peer=True),
    ]


def rl_forward(shape: Shape) -> list[Contender]:
    """Log-probs and entropy without gradients."""
    inputs = Inputs.random(shape)

    @torch.no_grad()
    def forward() -> None:
        mx.token_stats(_logits(inputs), inputs.labels, entropy=True)

    return [
        Contender("one GEMM", partial(inputs.floor, forward_only=True)),
        Contender("log-probs + entropy", lambda: forward),
        Contender(
            "verl", partial(peers.verl_with_entropy, inputs, forward_only=True), is_peer=True
        ),
    ]


def log_probs_at(shape: Shape) -> list[Contender]:
    """Log-probs at 64 or 1024 random ids a token, and at its own top 64, with gradients."""
    inputs = Inputs.random(shape)
    ids = torch.randint(shape.vocab, (shape.tokens, 1024), device=inputs.labels.device)
    shares, few = torch.rand(ids.shape, device=ids.device), ids[:, :64].contiguous()

    def mixed(log_probs: torch.Tensor) -> torch.Tensor:
        return (log_probs * shares[:, : log_probs.shape[1]]).mean()

    def listed(ids: torch.Tensor) -> torch.Tensor:
        return mixed(mx.token_stats(_logits(inputs), None, log_probs_at=ids).log_probs_at)

    def top() -> torch.Tensor:
        return mixed(mx.token_stats(_logits(inputs), None, top_k=64).top_k.log_probs)

    def unfused() -> torch.Tensor:
        return mixed(peers.pytorch_log_probs(inputs).gather(1, few))

    return [
        Contender("floor", inputs.floor),
        _ours("64 ids", inputs, partial(listed, few)),
        _ours("1024 ids", inputs, partial(listed, ids)),
        _ours("own top 64", inputs, top),
        replace(_ours("PyTorch, 64 ids", inputs, unfused), is_peer=True),
    ]


def top_k(shape: Shape) -> list[Contender]:
    """The 64 or 1024 likeliest ids and their log-probs, without gradients."""
    inputs = Inputs.random(shape)

    @torch.no_grad()
    def fused(count: int) -> None:
        mx.token_stats(_logits(inputs), None, top_k=count)

    @torch.no_grad()
    def unfused(count: int) -> None:
        peers.pytorch_log_probs(inputs).topk(count)

    return [
        Contender("one GEMM", partial(inputs.floor, forward_only=True)),
        Contender("top 64", lambda: partial(fused, 64)),
        Contender("top 1024", lambda: partial(fused, 1024)),
        Contender("PyTorch, top 64", lambda: partial(unfused, 64), is_peer=True),
        Contender("PyTorch, top 1024", lambda: partial(unfused, 1024), is_peer=True),
    ]


def dense(shape: Shape) -> list[Contender]:
    """Log-probs of given logits: two reads and a write, the bytes of one and a half copies."""
    labels = Inputs.random(shape).labels
    device = labels.device
    values = 3 * torch.randn(shape.tokens, shape.vocab, device=device, dtype=torch.bfloat16)
    source = torch.cat([values, values[: shape.tokens // 2]])
    target, upstream = torch.empty_like(source), torch.randn(shape.tokens, device=device)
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
        Contender("log-probs in a graph", lambda: partial(stats, False), graphed=True),
        Contender("with entropy in a graph", lambda: partial(stats, True), graphed=True),
    ]


def distillation(shape: Shape) -> list[Contender]:
    """A dense and a top-k teacher. The floor has only the student's three GEMMs."""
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
        Contender(
            "Liger forward KL", partial(peers.liger_jsd, student, teacher, 0.0), is_peer=True
        ),
        Contender("Liger JSD", partial(peers.liger_jsd, student, teacher, 0.5), is_peer=True),
    ]


_CROSS_ENTROPY = cross_entropy, graph, host, held_sms, options, fp8, long, masked, frozen
_OTHERS = rl, rl_forward, log_probs_at, top_k, dense, distillation
CASES = {case.__name__: case for case in (*_CROSS_ENTROPY, *_OTHERS)}
