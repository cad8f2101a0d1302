"""Decides from the census whether a call leaves its ignored and masked tokens out of GEMMs."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent.kernels.tables import SKIP_ONE_IN, Census


class Selection(NamedTuple):
    """The tokens of a call that skips some. The ignored ones are in neither field."""

    rows: Tensor
    masked: Tensor | None = None  # those that go through forward alone, unless a gradient arrives

    def plan_from(self, whole: Plan) -> Plan:
        if self.masked is None:
            return whole.for_rows(len(self.rows))
        return whole.beside_masked(len(self.rows), len(self.masked))


def may_skip(head: Head, tokens: Tokens) -> bool:
    return head.weight is not None and tokens.may_wait


def skips(head: Head, tokens: Tokens) -> bool:
    """Waits for the census, and raises if it shows that the ranks disagree."""
    tokens.require_agreement()
    return may_skip(head, tokens) and bool(tokens.read_back.own(Census.SKIPS))


def select_rows(tokens: Tokens) -> Selection:
    count, masked = tokens.read_back.own(Census.COUNT), tokens.read_back.own(Census.MASKED)
    if tokens.masked is None or masked * SKIP_ONE_IN < max(count, 1):
        return Selection(places_of(tokens.counted, count))
    is_masked = tokens.masked & tokens.counted
    rows = places_of(tokens.counted ^ is_masked, count - masked)
    return Selection(rows, places_of(is_masked, masked))


def places_of(flags: Tensor, count: int) -> Tensor:
    """Where `count` flags are set. Unlike `nonzero`, it does not wait for the GPU."""
    return torch.nonzero_static(flags, size=count)[:, 0]
