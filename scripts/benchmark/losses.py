"""Every loss, fused and in plain PyTorch."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_xent as mx
from megatron_xent._self_check.timing import Step
from scripts.benchmark.contender import DEFAULT, SAMPLES, Contender, logits_of
from scripts.benchmark.inputs import Inputs, Shape
from scripts.benchmark.megatron_head import patched_head

SOFTCAP = 30.0
SMOOTHING = 0.1


class Batch:
    """The inputs of all the losses. Each is made only if a chosen loss needs it."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.student = shape, Inputs.random(shape)

    @cached_property
    def in_fp16(self) -> Inputs:
        return self.student.to(torch.float16)

    @cached_property
    def teacher(self) -> Inputs:
        return Inputs.random(self.shape, seed=1)

    @cached_property
    def top_32(self) -> mx.TopK:
        return self.teacher.top_k(32)

    @cached_property
    def upstream(self) -> Tensor:
        return torch.rand_like(self.student.labels, dtype=torch.float32)


class Fused:
    """The losses, by this package."""

    @staticmethod
    def cross_entropy(inputs: Inputs, **options: Any) -> Tensor:
        return mx.cross_entropy(logits_of(inputs), inputs.labels, **options)

    @staticmethod
    def entropy(inputs: Inputs, softcap: float | None = None) -> Tensor:
        stats = mx.token_stats(logits_of(inputs, softcap=softcap), inputs.labels, entropy=True)
        return (stats.log_prob + stats.entropy).mean()

    @staticmethod
    def top_k_teacher(inputs: Inputs, teacher: mx.TopK) -> Tensor:
        return mx.distillation_loss(logits_of(inputs), teacher).loss

    @staticmethod
    def linear_teacher(inputs: Inputs, teacher: Inputs) -> Tensor:
        return mx.distillation_loss(logits_of(inputs), logits_of(teacher)).loss

    @staticmethod
    def top_k(inputs: Inputs, count: int) -> object:
        return mx.token_stats(logits_of(inputs), None, top_k=count)


class Plain:
    """The same, on logits from one GEMM in the inputs' dtype, then in fp32."""

    @staticmethod
    def cross_entropy(inputs: Inputs, **options: Any) -> Tensor:
        return F.cross_entropy(_logits(inputs), inputs.labels, **options)

    @staticmethod
    def entropy(inputs: Inputs, softcap: float | None = None) -> Tensor:
        logits = _logits(inputs)
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        log_probs = logits.log_softmax(1)
        del logits
        entropy = -(log_probs.exp() * log_probs).sum(1)
        return (log_probs.gather(1, inputs.labels[:, None])[:, 0] + entropy).mean()

    @staticmethod
    def top_k_teacher(inputs: Inputs, teacher: mx.TopK) -> Tensor:
        own = _logits(inputs).log_softmax(1).gather(1, teacher.ids)
        return F.kl_div(own, teacher.log_probs, reduction="batchmean", log_target=True)

    @staticmethod
    def linear_teacher(inputs: Inputs, teacher: Inputs) -> Tensor:
        with torch.no_grad():
            theirs = _logits(teacher).log_softmax(1)
        own = _logits(inputs).log_softmax(1)
        return F.kl_div(own, theirs, reduction="batchmean", log_target=True)

    @staticmethod
    def top_k(inputs: Inputs, count: int) -> object:
        return _logits(inputs).log_softmax(1).topk(count)


def _logits(inputs: Inputs) -> Tensor:
    return F.linear(inputs.hidden, inputs.weight).float()


def _trained(inputs: Inputs, loss: Callable[..., Tensor], *arguments: Any, **options: Any) -> Step:
    return lambda: inputs.gradients(loss(inputs, *arguments, **options))


def _forward_only(function: Callable[..., object], *arguments: Any) -> Step:
    @torch.no_grad()
    def step() -> None:
        function(*arguments)

    return step


def _builders(batch: Batch, way: type[Fused | Plain]) -> dict[str, Callable[[], Step]]:
    """The rows that are written once for both ways."""
    student = batch.student
    trained = partial(_trained, student)

    def per_token() -> object:
        losses = way.cross_entropy(student, reduction="none")
        return torch.autograd.grad(losses, (student.hidden, student.weight), batch.upstream)

    return {
        "mean": lambda: trained(way.cross_entropy),
        "per-token": lambda: per_token,
        "smoothing": lambda: trained(way.cross_entropy, label_smoothing=SMOOTHING),
        "compiled": lambda: trained(torch.compile(way.cross_entropy, dynamic=False)),
        "evaluation": lambda: _forward_only(way.cross_entropy, student),
        "entropy": lambda: trained(way.entropy),
        "entropy + softcap": lambda: trained(way.entropy, SOFTCAP),
        "fp16": lambda: _trained(batch.in_fp16, way.cross_entropy),
        "top-32 teacher": lambda: trained(way.top_k_teacher, batch.top_32),
        "linear teacher": lambda: trained(way.linear_teacher, batch.teacher),
        "top 8": lambda: _forward_only(way.top_k, student, 8),
    }


def _dense(inputs: Inputs) -> Tensor:
    return mx.cross_entropy(mx.DenseLogits(F.linear(inputs.hidden, inputs.weight)), inputs.labels)


def _sampled(inputs: Inputs) -> Tensor:
    return mx.cross_entropy(logits_of(inputs, backward_samples=SAMPLES), inputs.labels)


def losses(shape: Shape) -> list[Contender]:
    """Every loss beside plain PyTorch's. "evaluation" and "top 8" have no backward."""
    batch = Batch(shape)
    student, plain = batch.student, _builders(batch, Plain)
    contenders = [Contender("floor", student.floor)]
    for name, build in _builders(batch, Fused).items():
        contenders.append(Contender(name, build))
        contenders.append(Contender(f"PyTorch {name}", plain[name], is_peer=True))
    return [  # other ways to the mean
        *contenders,
        Contender("DenseLogits", partial(_trained, student, _dense)),
        Contender("sampled", partial(_trained, student, _sampled)),
        Contender("mean in Megatron", partial(patched_head, student, DEFAULT)),
    ]
