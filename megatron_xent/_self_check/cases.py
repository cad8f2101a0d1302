"""What the self-check compares: each loss, dtype and schedule, sharded over all ranks."""

import contextvars
import dataclasses
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent import LinearLogits, cross_entropy, distillation_loss, token_stats
from megatron_xent._plan import streaming
from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.sizes import MIB, round_up

VALUE_LIMIT, GRADIENT_LIMIT = 1e-3, 5e-3
SAMPLES = 128

_WIDTH = 2200  # of a shard; not a whole number of tiles
_PADDING = 5
# One draw is off by at most about 1 / sqrt(SAMPLES), or 9%. The mean of these is within the limit.
_DRAWS = 1024

# From this rank's logits, the whole ones in fp64 and the labels, to our result and the exact one.
Pair = Callable[[LinearLogits, Tensor, Tensor], tuple[Tensor, Tensor]]


def comparisons(
    device: torch.device, group: ProcessGroup | None
) -> dict[str, Callable[[], Tensor]]:
    """Each gives this rank's error in values and in gradients."""

    def case(pair: Pair, **options: Any) -> Callable[[], Tensor]:
        return partial(_errors, pair, device, group, **options)

    found = {
        "cross-entropy, keep schedule": case(_losses, hidden_size=1280),
        "cross-entropy, recompute schedule": case(_losses, memory_budget=MIB),
        "cross-entropy, stream schedule": case(_streamed, tokens=4000, memory_budget=10 * MIB),
        "cross-entropy, sequence parallel": case(_losses, sequence_parallel=True),
        "cross-entropy, fp16": case(_losses, dtype=torch.float16),
        "cross-entropy, fp32": case(_losses, dtype=torch.float32),
        "log-probs and entropy": case(_log_probs_and_entropy),
        "distillation, forward KL": case(_forward_kl),
        "cross-entropy, sampled backward": case(_mean_of_draws, tokens=12),
    }
    if why_not_fp8(device) is None:
        found["cross-entropy, FP8 backward"] = partial(_in_fp8, case(_losses, fp8_backward=True))
    if importlib.util.find_spec("megatron") is not None:
        found["Megatron's layer, FusedOutputLayer"] = case(_layer_losses)
    return found


def why_not_fp8(device: torch.device) -> str | None:
    weight = torch.empty(0, dtype=torch.bfloat16, device=device)
    return kernels_for(weight).why_not_fp8(weight)


def _in_fp8(compare: Callable[[], Tensor]) -> Tensor:
    with ForcedFp8() as forced:  # so small a head would be faster in bf16
        errors = compare()
    forced.require_a_run()
    return errors


def _errors(
    pair: Pair,
    device: torch.device,
    group: ProcessGroup | None,
    tokens: int = 500,
    hidden_size: int = 136,
    dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> Tensor:
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    tokens, vocab_size = round_up(tokens, ranks), ranks * _WIDTH - _PADDING
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, hidden_size, generator=generator)
    weight = torch.randn(ranks * _WIDTH, hidden_size, generator=generator) * 3 / hidden_size**0.5
    labels = torch.linspace(0, vocab_size - 1, tokens).long()  # on every shard
    hidden[::2] += 1.5 * weight[labels[::2]]  # these tokens are confident
    labels[3::10] = -100

    def own(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        is_split = options.get("sequence_parallel")
        return hidden.chunk(ranks)[rank] if is_split else hidden, weight.chunk(ranks)[rank]

    leaves = [x.to(device, dtype).requires_grad_() for x in own(hidden, weight)]
    whole = [x.to(device, dtype).double().requires_grad_() for x in (hidden, weight)]
    logits = LinearLogits(*leaves, vocab_size=vocab_size, group=group, **options)
    ours, exact = pair(logits, F.linear(*whole)[:, :vocab_size], labels.to(device))
    upstream = (torch.randn(ours.shape, generator=generator) + 2).to(device)
    gradients = torch.autograd.grad(ours, leaves, upstream)
    expected = own(*torch.autograd.grad(exact, whole, upstream.double()))
    relative = [(a - b).norm() / b.norm() for a, b in zip(gradients, expected, strict=True)]
    return torch.stack([(ours - exact).detach().abs().max(), torch.stack(relative).max()])


def _losses(logits: LinearLogits, whole: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return cross_entropy(logits, labels, reduction="none"), _exact_losses(whole, labels)


def _streamed(logits: LinearLogits, whole: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    context = contextvars.copy_context()
    context.run(streaming.FREE_COLLECTIVES.set, True)
    return context.run(cross_entropy, logits, labels), F.cross_entropy(whole, labels)


def _mean_of_draws(logits: LinearLogits, whole: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss over many copies, or NaN if sampling changes a bit of one.

    The copies differ in a few more columns, where W is 0. So their logits are equal, and their
    samples, which the hidden state's bits seed, are not.
    """
    copies, repeated = logits.hidden.expand(_DRAWS, -1, -1), labels.expand(_DRAWS, -1)
    seeds = torch.randn(*repeated.shape, 8, generator=torch.Generator().manual_seed(0))
    exact = dataclasses.replace(
        logits,
        hidden=torch.cat([seeds.to(copies), copies], 2),
        weight=F.pad(logits.weight, (seeds.shape[2], 0)),
    )
    sampled = dataclasses.replace(exact, backward_samples=SAMPLES)
    losses, expected = (cross_entropy(it, repeated, reduction="none") for it in (sampled, exact))
    return losses.where(losses == expected, torch.nan).mean(0), _exact_losses(whole, labels)


def _log_probs_and_entropy(
    logits: LinearLogits, whole: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    stats = token_stats(logits, labels, entropy=True)
    assert stats.log_prob is not None and stats.entropy is not None
    entropy = torch.distributions.Categorical(logits=whole).entropy() * (labels >= 0)
    return torch.stack([stats.log_prob, stats.entropy]), torch.stack(
        [-_exact_losses(whole, labels), entropy]
    )


def _forward_kl(logits: LinearLogits, whole: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    teacher = dataclasses.replace(logits, temperature=2.0)
    targets = (whole.detach() / 2).softmax(1)
    exact = F.kl_div(whole.log_softmax(1), targets, reduction="none").sum(1)
    return distillation_loss(logits, teacher, reduction="none").loss, exact


def _layer_losses(logits: LinearLogits, whole: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    from megatron_xent.mcore._self_check import layer_losses

    return layer_losses(logits, labels), _exact_losses(whole, labels)


def _exact_losses(whole: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(whole, labels, reduction="none")
