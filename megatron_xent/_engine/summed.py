"""Reduces a term's loss within its autograd node, which saves two nodes and their launches."""

from typing import Any, NamedTuple

from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._plan.head import Head
from megatron_xent._terms import Term
from megatron_xent._terms.softmax import SoftmaxTerm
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
        self, state: Any, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        assert upstream.loss is not None
        if self.weights is None and self.factor is not None and isinstance(self.inner, SoftmaxTerm):
            return self.inner.backward(state, upstream, into, fresh, last, factor=self.factor)
        each = upstream.loss if self.factor is None else upstream.loss * self.factor
        each = each.expand(into.head.tokens) if self.weights is None else each * self.weights
        self.inner.backward(state, Results(each), into, fresh, last)
