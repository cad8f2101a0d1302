"""Writes the gradient of dense logits, with no other buffer of that size."""

from torch import Tensor

from megatron_xent._backward.gradient import (
    FinishedGradient,
    InputGradients,
    Last,
    LogitGradient,
    unpadded,
)
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import Block


class DenseGradients:
    def __init__(self, head: Head) -> None:
        self.head = head
        self._values_grad: Tensor | None = None

    def block(self) -> Block:
        return self.head.block()

    def add(self, gradient: LogitGradient, last: Last) -> None:
        assert gradient.rows is None
        head, adds = self.head, self._values_grad is not None
        rows, real, width = head.tokens, head.shard.columns, head.shard.width
        if self._values_grad is None:
            self._values_grad = head.source.new_empty(rows, width)
            if real < width:
                self._values_grad[:, real:] = 0
        if real and rows:
            gradient.compute(slice(0, real), unpadded(self._values_grad, rows, real), adds)

    def add_sparse(self, gradient: SparseGradient, last: Last) -> None:
        assert gradient.entries.scale is None, "dense logits have listed ids, but no sample"
        real, entries = self._zeros_or_sum()[:, : self.head.shard.columns], gradient.entries
        if real.numel():
            self.head.kernels.add_slots(real, entries.first_id, entries.ids, entries.values, None)

    def add_finished(self, gradient: FinishedGradient, last: Last) -> None:
        raise NotImplementedError("dense logits are in memory already, so they are never streamed")

    def finish(self) -> InputGradients:
        return self._zeros_or_sum().view_as(self.head.source), None, None

    def _zeros_or_sum(self) -> Tensor:
        if self._values_grad is None:
            self._values_grad = self.head.source.new_zeros(self.head.tokens, self.head.shard.width)
        return self._values_grad
