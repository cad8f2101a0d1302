"""Calls whose mask is only a forecast, as a patched Megatron model makes them."""

from unittest import mock

import torch

from megatron_xent._engine.stream import Guess
from megatron_xent._inputs.tokens import count_tokens
from megatron_xent._losses.cross_entropy import run_cross_entropy
from megatron_xent._plan.head import make_head
from megatron_xent.kernels.tables import Wanted
from tests.support.reference import uneven


def losses_with_masked(logits, labels, masked, guesses=False, **options):
    """Each token's loss. With `guesses`, it may stream on the sum of those that are not masked."""
    tokens = count_tokens(logits, labels, -100, masked=masked)
    tokens.checks.raise_if_flagged()
    guess = Guess((~masked).float().view(-1), mock.Mock()) if guesses else None
    return run_cross_entropy(
        make_head(logits, tokens), tokens, Wanted(loss=True, **options), "none", guess
    )[0]


def every(step, like):
    return torch.arange(like.numel(), device=like.device).view(like.shape) % step == 0


def upstream_for(masked, arrives):
    """A multiple of the guess, and a gradient for "none", "some" or "all" of the masked tokens."""
    reached = {"none": False, "some": every(5, masked), "all": True}[arrives] & masked
    return (uneven(masked) * reached).where(masked, 0.75)
