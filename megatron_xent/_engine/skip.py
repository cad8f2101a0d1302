"""Decides whether a call leaves its ignored tokens out of the GEMMs.

That takes their count on the host, and waiting for it leaves the GPU idle for a moment. So while
recent calls had nothing to skip, a call starts on all tokens and reads the count behind its GEMM.
If that was wrong, it starts again. Only time depends on the recent calls, and never a result.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.head import Head
from megatron_xent._call.tokens import Tokens

T = TypeVar("T")

_LEAST_SKIPPED_SHARE = 1 / 32  # fewer don't repay gathering the others
_CALLS_TO_FORGET = 16

# For each group, how many more calls wait for their count. Its ranks see the same calls, and agree.
_wary_calls: dict[str | None, int] = {}


def run_on_counted_tokens(
    head: Head, tokens: Tokens, count: Callable[[], int], run: Callable[[Tensor | None], T]
) -> T:
    """`run(rows)`, with None for all rows."""
    key = None if head.shard.group is None else head.shard.group.group_name
    wary = _wary_calls.get(key, 1)
    early = [] if wary or _is_checkpointed_selectively() else [run(None)]
    if head.tokens - count() < max(head.tokens * _LEAST_SKIPPED_SHARE, 1):
        _wary_calls[key] = max(wary - 1, 0)
        return early[0] if early else run(None)
    _wary_calls[key] = _CALLS_TO_FORGET
    early.clear()  # frees its memory first
    return run(torch.nonzero_static(tokens.counted, size=count())[:, 0])


def _is_checkpointed_selectively() -> bool:
    """That replays operations by position, so it must see the same ones twice.

    Other modes, such as a flop counter, may be on one rank alone, and must change no collective.
    """
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def refuse_gradient_at(skipped: Tensor, losses: Tensor, checks: ValueChecks, rule: str) -> None:
    """Make backward raise, before `main_grad` is touched, if a skipped token gets a gradient."""

    def check(gradient: Tensor | None) -> None:
        if gradient is not None:
            # A loss scale that has overflowed turns 0 into NaN, and that step is dropped anyway.
            checks.add("a masked token's gradient", rule, gradient, skipped & (gradient.abs() > 0))
            checks.send(gradient)

    losses.register_hook(check)
