"""The logits of a few listed ids a token, without a GEMM over the vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._plan.head import Head
from megatron_xent._terms.slabs import cap_slope
from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.sparse import Entries
from megatron_xent.kernels.tables import Results


def raw_logits_at(head: Head, block: Block, ids: Tensor, *, like_gemm: bool) -> Tensor:
    """Before softcap and temperature, from whichever rank has each id."""
    if block.shape[1] and ids.numel():
        raw = head.kernels.listed_logits(block, ids, like_gemm)
    else:
        raw = head.scale.new_zeros(ids.shape)
    return head.shard.start_sum(raw)()  # exact in any order: all but one rank add 0


class ListedTerm(NamedTuple):
    """Gives [N, K] logits for `ids`, which don't repeat within a row. An id of -1 gives -inf.

    They are capped, but not divided by the temperature: at a low one, fp32 would round them.
    """

    ids: Tensor

    def forward(self, head: Head, block: Block) -> tuple[Results, Tensor | None]:
        raw = raw_logits_at(head, block, self.ids, like_gemm=False)
        logits = raw if head.softcap is None else torch.tanh(raw / head.softcap) * head.softcap
        slope = None if head.softcap is None else cap_slope(raw, head.softcap)
        return Results(listed=logits.masked_fill(self.ids < 0, -torch.inf)), slope

    def backward(
        self, state: Tensor | None, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        assert upstream.listed is not None
        values = upstream.listed if state is None else upstream.listed * state
        # An ignored token's slope may be NaN.
        values = values.where((self.ids >= 0) & (upstream.listed != 0), 0).contiguous()
        entries = Entries(self.ids, values, into.head.shard.first_id)
        into.add_sparse(SparseGradient(into.head.kernels, entries), last)
