"""Decides from the census whether a call leaves its ignored tokens out of the GEMMs.

Waiting for the census drains the stream, and the GPU would idle until the host has launched the
first GEMM. So a call launches that GEMM first, on all tokens. Its kernels read the census on
the device, and return at once if the call is going to skip.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_xent._call.head import Head
from megatron_xent._call.tokens import Tokens
from megatron_xent._engine.running import Running
from megatron_xent._terms import GemmTerm
from megatron_xent._terms.softmax import SoftmaxTerm
from megatron_xent.kernels.tables import Census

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
        return term._replace(summarized=term.summarize(head, head.block(), tokens.census))


def counted_rows(head: Head, tokens: Tokens) -> Tensor | None:
    """None for all rows."""
    if not (_may_skip(head, tokens) and tokens.read_back.own(Census.SKIPS)):
        return None
    return torch.nonzero_static(tokens.counted, size=tokens.read_back.own(Census.COUNT))[:, 0]


def _may_skip(head: Head, tokens: Tokens) -> bool:
    return head.weight is not None and tokens.may_wait
