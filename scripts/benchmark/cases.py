"""What is measured. A case's first contender is the baseline of the others."""

from dataclasses import replace
from functools import partial

import torch

import megatron_xent as mx
from scripts.benchmark import peers
from scripts.benchmark.accuracy import Reference
from scripts.benchmark.backwards import fp8, sampled, sampled_losses, sampled_memory
from scripts.benchmark.contender import (
    DEFAULT,
    MIB,
    ROOMY,
    SAMPLES,
    Contender,
    fused,
    fused_per_token,
    logits_of,
    of_head,
    of_loss,
)
from scripts.benchmark.held_sms import with_held_sms
from scripts.benchmark.inputs import Inputs, Shape
from scripts.benchmark.losses import losses
from scripts.benchmark.megatron_head import patched_head
from scripts.benchmark.trainers import mtp_kl, offline, train_rl


def cross_entropy(shape: Shape) -> list[Contender]:
    """The mean loss and its gradients, beside every peer."""
    inputs = Inputs.random(shape)
    reference = Reference(inputs)
    heads = {
        "keep": partial(fused, ROOMY),
        "default budget": partial(fused, DEFAULT),
        "256 MiB budget": partial(fused_per_token, 256 * MIB),
        "sampled": partial(fused, DEFAULT, backward_samples=SAMPLES),
        "FP8": partial(fused, DEFAULT, fp8_backward=True),
        **peers.CROSS_ENTROPY,
    }
    return [
        Contender("floor", inputs.floor),
        *(of_head(name, head, inputs, reference) for name, head in heads.items()),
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
        "default budget": partial(fused, DEFAULT),
        "TE": peers.transformer_engine,
    }
    return [replace(of_head(*head, inputs), counts_launches=True) for head in heads.items()]


def held_sms(shape: Shape) -> list[Contender]:
    """Cross-entropy while another stream holds 16 SMs, as a collective does, and on an idle GPU."""
    inputs = Inputs.random(shape)
    idle = [
        of_head("idle", partial(fused, DEFAULT), inputs),
        Contender("floor", inputs.floor),
        *(of_head(name, peers.CROSS_ENTROPY[name], inputs) for name in ("TE", "quack")),
    ]

    def held(contender: Contender) -> Contender:
        name = "held" if contender is idle[0] else f"{contender.name}, held"
        return replace(contender, name=name, build=lambda: with_held_sms(contender.build()))

    return [it for contender in idle for it in (contender, held(contender))]


def options(shape: Shape) -> list[Contender]:
    """Cross-entropy with Gemma 2's softcap of 30, or with a trained bias, at the default budget."""
    inputs = Inputs.random(shape)
    logits, bias = logits_of(inputs), torch.randn_like(inputs.weight[:, 0]).requires_grad_()

    def capped() -> torch.Tensor:
        return mx.cross_entropy(replace(logits, softcap=30.0), inputs.labels)

    def biased() -> object:
        loss = mx.cross_entropy(replace(logits, bias=bias), inputs.labels)
        return torch.autograd.grad(loss, (inputs.hidden, inputs.weight, bias))

    return [
        Contender("floor", inputs.floor),
        of_head("plain", partial(fused, DEFAULT), inputs),
        of_loss("softcap", inputs, capped),
        Contender("bias", lambda: biased),
    ]


def long(shape: Shape) -> list[Contender]:
    """Cross-entropy in 3.2 GiB, also in a patched Megatron model with an fp32 main_grad."""
    inputs, budget = Inputs.random(shape), int(3.2 * 1024 * MIB)
    return [
        Contender("floor", inputs.floor),
        of_head("3.2 GiB budget", partial(fused, budget), inputs),
        Contender("3.2 GiB budget in Megatron", partial(patched_head, inputs, budget)),
    ]


def masked(shape: Shape) -> list[Contender]:
    """Cross-entropy with tokens ignored or masked at random. The floor is that of all tokens."""
    inputs, head = Inputs.random(shape), partial(fused, DEFAULT)
    patched = partial(patched_head, inputs, DEFAULT)
    return [
        Contender("floor", inputs.floor),
        *(of_head(f"{share:.0%} masked", head, inputs.masked(share)) for share in (0.5, 0.9)),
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
        of_head("1 GiB budget", partial(fused, 1024 * MIB), inputs),
    ]


def rl(shape: Shape) -> list[Contender]:
    """Log-probs with entropy, and log-probs within a short list of ids, with gradients."""
    inputs = Inputs.random(shape)
    device = inputs.labels.device
    ids = torch.randint(shape.vocab, (shape.tokens, 32), device=device)
    ids[:, 0] = inputs.labels
    support = mx.Support(ids.view(-1), torch.arange(shape.tokens + 1, device=device) * 32)

    def both() -> torch.Tensor:
        stats = mx.token_stats(logits_of(inputs, ROOMY), inputs.labels, entropy=True)
        return (stats.log_prob + stats.entropy).mean()

    def restricted() -> torch.Tensor:
        return mx.token_stats(logits_of(inputs), inputs.labels, support=support).log_prob.mean()

    return [
        Contender("floor", inputs.floor),
        of_loss("log-probs + entropy", inputs, both),
        of_loss("32 ids a token", inputs, restricted),
        Contender("verl", partial(peers.verl_with_entropy, inputs), is_peer=True),
    ]


def rl_forward(shape: Shape) -> list[Contender]:
    """Log-probs and entropy without gradients."""
    inputs = Inputs.random(shape)

    @torch.no_grad()
    def forward() -> None:
        mx.token_stats(logits_of(inputs), inputs.labels, entropy=True)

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
        return mixed(mx.token_stats(logits_of(inputs), None, log_probs_at=ids).log_probs_at)

    def top() -> torch.Tensor:
        return mixed(mx.token_stats(logits_of(inputs), None, top_k=64).top_k.log_probs)

    def unfused() -> torch.Tensor:
        return mixed(peers.pytorch_log_probs(inputs).gather(1, few))

    return [
        Contender("floor", inputs.floor),
        of_loss("64 ids", inputs, partial(listed, few)),
        of_loss("1024 ids", inputs, partial(listed, ids)),
        of_loss("own top 64", inputs, top),
        replace(of_loss("PyTorch, 64 ids", inputs, unfused), is_peer=True),
    ]


def top_k(shape: Shape) -> list[Contender]:
    """The 64 or 1024 likeliest ids and their log-probs, without gradients."""
    inputs = Inputs.random(shape)

    @torch.no_grad()
    def fused(count: int) -> None:
        mx.token_stats(logits_of(inputs), None, top_k=count)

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
    top_k = teacher.top_k(64)

    def loss(theirs: mx.LinearLogits | mx.TopK, **options: object) -> torch.Tensor:
        return mx.distillation_loss(logits_of(student), theirs, **options).loss

    kinds = ("forward_kl", "reverse_kl", "jsd", "total_variation")
    mixed = partial(loss, top_k, labels=student.labels, label_weight=0.5)
    return [
        Contender("floor", student.floor),
        *(of_loss(kind, student, partial(loss, logits_of(teacher), kind=kind)) for kind in kinds),
        of_loss("top 64", student, partial(loss, top_k)),
        of_loss("top 64 + labels", student, mixed),
        Contender(
            "Liger forward KL", partial(peers.liger_jsd, student, teacher, 0.0), is_peer=True
        ),
        Contender("Liger JSD", partial(peers.liger_jsd, student, teacher, 0.5), is_peer=True),
    ]


_CROSS_ENTROPY = cross_entropy, graph, host, held_sms, options, long, masked, frozen
_OTHERS = losses, rl, rl_forward, log_probs_at, top_k, dense, distillation
_BACKWARDS = fp8, sampled, sampled_losses, sampled_memory
TRAINERS = train_rl, mtp_kl, offline
CASES = {case.__name__: case for case in (*_CROSS_ENTROPY, *_OTHERS, *_BACKWARDS, *TRAINERS)}
