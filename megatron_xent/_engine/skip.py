"""Decides from the census whether a call leaves its ignored and masked tokens out of GEMMs.

Waiting for the census drains the stream, and the GPU would idle until the host has launched the
first GEMM. So a call launches that GEMM first, on all tokens. Its kernels read the census on
the device, and return at once if the call is going to skip.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._engine.running import Running
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._terms import GemmTerm
from megatron_xent._terms.softmax import SoftmaxTerm
from megatron_xent.kernels.tables import SKIP_ONE_IN, Census

# A call that then skips has allocated a slab in vain. Beyond this many kept logits that would be
# large, and the wait is only a small part of the call.
_MOST_LOGITS_FOR_AN_EARLY_START = 1 << 29


def start_on_all_tokens(
    head: Head, tokens: Tokens, terms: Sequence[GemmTerm]
) -> SoftmaxTerm | None:
    """The only term, with its GEMM launched. Nothing here may involve another rank."""
    if not _may_skip(head, tokens) or tokens.read_back.is_read or head.sequence_parallel:
        return None
    term = terms[0] if len(terms) == 1 else None
    if not isinstance(term, SoftmaxTerm) or term.plan.recomputes:
        return None
    if head.tokens * term.plan.kept_columns > _MOST_LOGITS_FOR_AN_EARLY_START:
        return None
    with Running(head), torch.no_grad():
        return term._replace(summarized=[term.summarize(head, head.block(), tokens.census)])


class Selection(NamedTuple):
    """The tokens of a call that skips some. The ignored ones are in neither field."""

    rows: Tensor
    masked: Tensor | None = None  # those that go through forward alone, unless a gradient arrives

    def plan_from(self, whole: Plan) -> Plan:
        if self.masked is None:
            return whole.for_rows(len(self.rows))
        return whole.beside_masked(len(self.rows), len(self.masked))


def select_rows(head: Head, tokens: Tokens) -> Selection | None:
    """None for all rows."""
    if not (_may_skip(head, tokens) and tokens.read_back.own(Census.SKIPS)):
        return None
    count, masked = tokens.read_back.own(Census.COUNT), tokens.read_back.own(Census.MASKED)
    if tokens.masked is None or masked * SKIP_ONE_IN < max(count, 1):
        return Selection(places_of(tokens.counted, count))
    is_masked = tokens.masked & tokens.counted
    rows = places_of(tokens.counted ^ is_masked, count - masked)
    return Selection(rows, places_of(is_masked, masked))


def places_of(flags: Tensor, count: int) -> Tensor:
    """Where `count` flags are set. Unlike `nonzero`, it does not wait for the GPU."""
    return torch.nonzero_static(flags, size=count)[:, 0]


def _may_skip(head: Head, tokens: Tokens) -> bool:
    return head.weight is not None and tokens.may_wait
