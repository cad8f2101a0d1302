"""Masked tokens get their real results, but keep nothing, and skip backward if they can.

A caller's mask is only a forecast: its loss may still send them a gradient. Those that get one
recompute their logits, so the mask changes speed and never a result. The other tokens take any
schedule, in a budget that is up to a sixteenth smaller.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last, is_last
from megatron_xent._engine.picked import Picked
from megatron_xent._engine.skip import places_of
from megatron_xent._inputs.read_back import ReadBack
from megatron_xent._plan.head import Head
from megatron_xent._terms import GemmTerm
from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.tables import Results


class WithMasked(NamedTuple):
    inner: Picked  # of the tokens that are not masked
    masked: GemmTerm  # a softmax or a divergence, whose states can be picked from
    rows: Tensor  # of the masked tokens
    held_bytes: int  # what `inner` still holds of the budget at the end of its backward

    def forward(self, head: Head, block: Block) -> tuple[Results, tuple[Any, Any]]:
        # First, so that their scratch is free again before the others keep their E.
        parts, masked_state = self.masked.forward(head.pick(self.rows), block.rows(self.rows))
        results, state = self.inner.forward(head, block)
        for result, part in zip(results, parts, strict=True):
            if result is not None and part is not None:
                result.index_copy_(0, self.rows, part)
        return results, (state, masked_state)

    def backward(
        self, state: tuple[Any, Any], upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        given = [x for x in upstream.pick(self.rows) if x is not None]
        is_reached = torch.stack(given).ne(0).any(0)
        count = ReadBack(is_reached.sum(0, keepdim=True))
        # The count is read only once the others' dX GEMM is queued, so the GPU doesn't idle.
        self.inner.backward(
            state[0], upstream, into, fresh, lambda: not count.own(0) and is_last(last)
        )
        if not count.own(0):
            return
        places = places_of(is_reached, count.own(0))
        plan = self.masked.plan.keeping_nothing(len(places), self.held_bytes)
        reached = Picked(self.masked.pick(places, plan), self.rows[places])
        into.block()  # on a rank without real columns too, since it may gather X
        reached.backward(state[1].pick(places), upstream, into, False, last)
