"""The logits of a few listed ids a token, without a GEMM over the vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector
from megatron_xent._call.head import Head
from megatron_xent._call.plan import Plan
from megatron_xent._terms.slabs import Slots
from megatron_xent._terms.softmax import SoftmaxTerm
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.tables import Results


def raw_logits_at(head: Head, block: Block, ids: Tensor) -> Tensor:
    """Before softcap and temperature, from whichever rank has each id."""
    if block.shape[1] and ids.numel():
        raw = head.kernels.listed_logits(block, ids)
    else:
        raw = head.scale.new_zeros(ids.shape)
    return head.shard.start_sum(raw)()  # exact in any order: all but one rank add 0


class ListedTerm(NamedTuple):
    """Gives [N, K] logits for `ids`, which don't repeat within a row. An id of -1 gives -inf."""

    ids: Tensor

    def forward(self, head: Head, block: Block) -> tuple[Results, Tensor | None]:
        raw, slope = raw_logits_at(head, block, self.ids), None
        if head.softcap is not None:
            tanh = torch.tanh(raw / head.softcap)
            raw, slope = tanh * head.softcap, 1 - tanh.square()
        logits = (raw * head.scale[:, None]).masked_fill_(self.ids < 0, -torch.inf)
        return Results(listed=logits), slope

    def backward(
        self, state: Tensor | None, upstream: Results, into: Collector, fresh: bool, last: bool
    ) -> None:
        into.add_listed(self.ids, self.raw_gradient(into.head, state, upstream.listed), last)

    def raw_gradient(self, head: Head, slope: Tensor | None, upstream: Tensor | None) -> Tensor:
        assert upstream is not None
        factor = head.scale[:, None] if slope is None else head.scale[:, None] * slope
        return (upstream * factor).where((self.ids >= 0) & (upstream != 0), 0).contiguous()


class ListedAndRestTerm(NamedTuple):
    """Gives listed logits and the logsumexp of all others, with one pair of backward GEMMs."""

    listed: ListedTerm
    rest: SoftmaxTerm  # masked to leave the listed ids out

    @property
    def plan(self) -> Plan:
        return self.rest.plan

    def pick(self, rows: Rows, plan: Plan) -> "ListedAndRestTerm":
        return ListedAndRestTerm(ListedTerm(self.listed.ids[rows]), self.rest.pick(rows, plan))

    def forward(
        self, head: Head, block: Block
    ) -> tuple[Results, tuple[Tensor | None, SoftmaxRows]]:
        rest, state = self.rest.forward(head, block)
        listed, slope = self.listed.forward(head, block)
        return listed._replace(logsumexp=rest.logsumexp), (slope, state)

    def backward(
        self,
        state: tuple[Tensor | None, SoftmaxRows],
        upstream: Results,
        into: Collector,
        fresh: bool,
        last: bool,
    ) -> None:
        slope, rest = state
        slots = Slots(self.listed.ids, self.listed.raw_gradient(into.head, slope, upstream.listed))
        self.rest.backward(rest, upstream, into, fresh, last, slots)
