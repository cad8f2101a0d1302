"""One run: a seed fixes the initial weights and the batches, whatever the head."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import megatron_xent as mx
from megatron_xent._call.fp8_offer import ForcedFp8
from scripts.fp8_study.model import Gpt

RARE = 30  # a token is rare if a whole run has it as a label fewer times than this
HELD_OUT = 20  # one sequence in so many
EVALUATIONS = 10
PEAK_RATE, WEIGHT_DECAY = 1e-3, 0.1


class Recipe(NamedTuple):
    steps: int = 1000
    batch: int = 32
    length: int = 512
    width: int = 512
    layers: int = 4
    vocab_size: int = 49152


def stock_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Rounds as Megatron does: the logits and their gradient to bf16."""
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)


def fp8_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return mx.linear_cross_entropy(hidden, weight, labels, fp8_backward=True)


HEADS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "stock": stock_loss,
    "bf16": mx.linear_cross_entropy,
    "fp8": fp8_loss,
}


def train(head: str, seed: int, tokens: Tensor, recipe: Recipe) -> dict[str, Any]:
    """The validation losses at each evaluation, over all tokens and over the rare ones."""
    sequences = tokens.unfold(0, recipe.length + 1, recipe.length)
    is_held_out = torch.arange(len(sequences), device=tokens.device) % HELD_OUT == 0
    training, validation = sequences[~is_held_out], sequences[is_held_out]
    torch.manual_seed(seed)
    needed = recipe.steps * recipe.batch
    order = torch.cat([torch.randperm(len(training)) for _ in range(0, needed, len(training))])
    batches = training[order[:needed]].unflatten(0, (recipe.steps, recipe.batch))
    seen = batches[..., 1:].flatten().bincount(minlength=recipe.vocab_size)
    is_rare = seen[validation[:, 1:].flatten()] < RARE

    with tokens.device:
        model = Gpt(recipe.vocab_size, recipe.width, recipe.layers, recipe.length)
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True
    )
    curve = []
    for step, batch in enumerate(batches, 1):
        with ForcedFp8() as forced:
            HEADS[head](*model(batch[:, :-1]), batch[:, 1:].flatten()).backward()
        if head == "fp8":
            forced.require_a_run()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate(step / recipe.steps)
        optimizer.step()
        optimizer.zero_grad()
        if step * EVALUATIONS % recipe.steps < EVALUATIONS:
            losses = token_losses(model, validation, recipe.batch)
            curve.append({"step": step, "all": _mean(losses), "rare": _mean(losses[is_rare])})
    counts = {"validation_tokens": len(is_rare), "rare_tokens": int(is_rare.sum())}
    return {"head": head, "seed": seed, **counts, "curve": curve}


def learning_rate(progress: float) -> float:
    """Warms up for a tenth of the run, and follows a cosine down to a tenth."""
    return PEAK_RATE * min(10 * progress, 1) * (0.55 + 0.45 * math.cos(math.pi * progress))


@torch.no_grad()
def token_losses(model: Gpt, sequences: Tensor, batch: int) -> Tensor:
    """From unrounded logits, for every head alike."""
    losses = [
        mx.linear_cross_entropy(*model(part[:, :-1]), part[:, 1:].flatten(), reduction="none")
        for part in sequences.split(batch)
    ]
    return torch.cat(losses)


def _mean(losses: Tensor) -> float:
    return round(losses.double().mean().item(), 5)
