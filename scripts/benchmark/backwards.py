"""The cases of the two faster backwards: FP8, and sampled."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import megatron_xent as mx
from megatron_xent._self_check.timing import Step
from scripts.benchmark import peers
from scripts.benchmark.contender import (
    DEFAULT,
    ROOMY,
    SAMPLES,
    Contender,
    fused,
    fused_per_token,
    logits_of,
    of_head,
    of_loss,
)
from scripts.benchmark.inputs import Inputs, Shape
from scripts.benchmark.working_memory import working_bytes


def _step(inputs: Inputs, **options: Any) -> Step:
    return lambda: inputs.gradients(fused(DEFAULT, inputs, "mean", **options))


def _into_main_grad(inputs: Inputs, **options: Any) -> Step:
    weight = inputs.weight.detach().requires_grad_()
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    weight.sparse_placeholder_grad = True  # as in a patched Megatron model
    own = replace(inputs, weight=weight)

    def step() -> Tensor:
        fused(DEFAULT, own, "mean", accumulate_into_main_grad=True, **options).backward()
        hidden_grad, own.hidden.grad, weight.grad = own.hidden.grad, None, None
        return hidden_grad

    return step


def _with_entropy(logits: mx.LinearLogits, labels: Tensor) -> Tensor:
    stats = mx.token_stats(logits, labels, entropy=True)
    return (stats.log_prob + stats.entropy).mean()


def fp8(shape: Shape) -> list[Contender]:
    """Cross-entropy with the FP8 backward permitted, also into an fp32 main_grad."""
    inputs = Inputs.random(shape)
    roomy = logits_of(inputs, ROOMY, fp8_backward=True)
    return [
        Contender("floor", inputs.floor),
        Contender("bf16", partial(_step, inputs)),
        Contender("FP8", partial(_step, inputs, fp8_backward=True)),
        Contender("FP8 into main_grad", partial(_into_main_grad, inputs, fp8_backward=True)),
        of_loss("FP8, log-probs + entropy", inputs, partial(_with_entropy, roomy, inputs.labels)),
        of_head("TE", peers.CROSS_ENTROPY["TE"], inputs),
    ]


def sampled(shape: Shape) -> list[Contender]:
    """Cross-entropy with K samples a token, on random inputs and on Zipf's, which are like text."""
    inputs = Inputs.random(shape)
    zipf = cache(partial(Inputs.zipf, shape))  # made only if one of its rows is chosen

    def pair(
        name: str, samples: int, given: Callable[[], Inputs] = lambda: inputs
    ) -> list[Contender]:
        return [
            Contender(name, lambda: _step(given(), backward_samples=samples)),
            Contender(
                f"{name} into main_grad", lambda: _into_main_grad(given(), backward_samples=samples)
            ),
        ]

    def filtered() -> object:
        """Cut Cross-Entropy skips small gradients, and random inputs have too few of them."""
        return zipf().gradients(peers.cut_cross_entropy(zipf(), "mean"))

    return [
        Contender("floor", inputs.floor),
        Contender("exact", partial(_step, inputs)),
        *pair("K=128", 128),
        *pair("K=128 Zipf", 128, zipf),
        *pair("K=256", 256),
        *pair("K=16", 16),  # what one rank of eight has of 128
        Contender("K=16 from a graph", partial(_step, inputs, backward_samples=16), graphed=True),
        *(of_head(name, peers.CROSS_ENTROPY[name], inputs) for name in ("TE", "quack", "CCE")),
        Contender("CCE Zipf", lambda: filtered, is_peer=True),
    ]


def sampled_losses(shape: Shape) -> list[Contender]:
    """Other losses and options with 128 samples. The floor has the student's three GEMMs."""
    inputs, teacher = Inputs.random(shape), Inputs.random(shape, seed=1)
    logits, labels = logits_of(inputs, backward_samples=SAMPLES), inputs.labels

    def distilled(theirs: mx.LinearLogits | mx.TopK) -> Step:
        return lambda: inputs.gradients(mx.distillation_loss(logits, theirs).loss)

    return [
        Contender("floor", inputs.floor),
        of_loss("log-probs + entropy", inputs, partial(_with_entropy, logits, labels)),
        Contender("linear teacher", partial(distilled, logits_of(teacher))),
        Contender("top-64 teacher", lambda: distilled(teacher.top_k(64))),
        Contender("softcap", partial(_step, inputs, backward_samples=SAMPLES, softcap=30.0)),
        of_loss(
            "smoothing", inputs, partial(mx.cross_entropy, logits, labels, label_smoothing=0.1)
        ),
        Contender("fp16", lambda: _step(inputs.to(torch.float16), backward_samples=SAMPLES)),
    ]


def sampled_memory(shape: Shape) -> list[Contender]:
    """Per-token losses with 128 samples, and their working memory. There is no floor."""
    inputs = Inputs.random(shape)
    unreduced = of_head(
        "K=128 unreduced", partial(fused_per_token, DEFAULT, backward_samples=SAMPLES), inputs
    )
    return [replace(unreduced, working_bytes=partial(working_bytes, inputs))]
