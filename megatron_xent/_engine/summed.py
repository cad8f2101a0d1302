"""Reduces a term's loss within its autograd node: one launch forward, and one backward."""

from typing import Any, NamedTuple

from torch import Tensor

from megatron_xent._backward.gradient import Collector
from megatron_xent._call.head import Head
from megatron_xent._terms import Term
from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.tables import Results


class Summed(NamedTuple):
    inner: Term
    weights: Tensor | None
    factor: Tensor | None

    def forward(self, head: Head, block: Block) -> tuple[Results, Any]:
        results, state = self.inner.forward(head, block)
        assert results.loss is not None
        return Results(head.kernels.weighted_sum(results.loss, self.weights, self.factor)), state

    def backward(
        self, state: Any, upstream: Results, into: Collector, fresh: bool, last: bool
    ) -> None:
        assert upstream.loss is not None
        each = upstream.loss if self.factor is None else upstream.loss * self.factor
        each = each.expand(into.head.tokens) if self.weights is None else each * self.weights
        self.inner.backward(state, Results(each), into, fresh, last)
