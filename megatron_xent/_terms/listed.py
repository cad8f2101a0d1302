"""The logits of a few listed ids a token, without a GEMM over the vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._terms.slabs import Slots, cap_slope
from megatron_xent._terms.softmax import SoftmaxTerm
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.sparse import Entries
from megatron_xent.kernels.tables import Results, Softmax


def raw_logits_at(head: Head, block: Block, ids: Tensor, *, like_gemm: bool) -> Tensor:
    """Before softcap and temperature, from whichever rank has each id."""
    if block.shape[1] and ids.numel():
        raw = head.kernels.listed_logits(block, ids, like_gemm)
    else:
        raw = head.scale.new_zeros(ids.shape)
    return head.shard.start_sum(raw)()  # exact in any order: all but one rank add 0


def _slope(head: Head, raw: Tensor) -> Tensor | None:
    return None if head.softcap is None else cap_slope(raw, head.softcap)


def _raw_gradient(ids: Tensor, slope: Tensor | None, upstream: Tensor) -> Tensor:
    """From that of the capped logits. An ignored token's slope may be NaN."""
    gradient = upstream if slope is None else upstream * slope
    return gradient.where((ids >= 0) & (upstream != 0), 0).contiguous()


class ListedTerm(NamedTuple):
    """Gives [N, K] logits for `ids`, which don't repeat within a row. An id of -1 gives -inf.

    They are capped, but not divided by the temperature: at a low one, fp32 would round them.
    """

    ids: Tensor

    def forward(self, head: Head, block: Block) -> tuple[Results, Tensor | None]:
        raw = raw_logits_at(head, block, self.ids, like_gemm=False)
        logits = raw if head.softcap is None else torch.tanh(raw / head.softcap) * head.softcap
        return Results(listed=logits.masked_fill(self.ids < 0, -torch.inf)), _slope(head, raw)

    def backward(
        self, state: Tensor | None, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        assert upstream.listed is not None
        values = _raw_gradient(self.ids, state, upstream.listed)
        entries = Entries(self.ids, values, into.head.shard.first_id)
        into.add_sparse(SparseGradient(into.head.kernels, entries), last)


class ListedAndRestTerm(NamedTuple):
    """Gives finished logits at `ids`, and the logsumexp of all others, with one pair of backward
    GEMMs. Both are in fp64, since only their differences matter."""

    ids: Tensor
    rest: SoftmaxTerm  # masked to leave the listed ids out

    @property
    def plan(self) -> Plan:
        return self.rest.plan

    def pick(self, rows: Rows, plan: Plan) -> "ListedAndRestTerm":
        return ListedAndRestTerm(self.ids[rows], self.rest.pick(rows, plan))

    def forward(
        self, head: Head, block: Block
    ) -> tuple[Results, tuple[Tensor | None, SoftmaxRows]]:
        _, state = self.rest.forward(head, block)
        raw = raw_logits_at(head, block, self.ids, like_gemm=True)
        logits = head.kernels.finished_logits(block, raw).masked_fill(self.ids < 0, -torch.inf)
        rest = state.softmax[Softmax.LOGSUMEXP].clone()
        return Results(listed=logits, logsumexp=rest), (_slope(head, raw), state)

    def backward(
        self, state: tuple[Tensor | None, SoftmaxRows], upstream: Results, into: Collector,
        fresh: bool, last: Last,
    ) -> None:  # fmt: skip
        assert upstream.listed is not None
        (slope, rest), scale = state, into.head.scale[:, None]
        slots = Slots(self.ids, _raw_gradient(self.ids, slope, times(upstream.listed, scale)))
        self.rest.backward(rest, upstream, into, fresh, last, slots)
