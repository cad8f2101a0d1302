"""Writes the gradient of dense logits, with no other buffer of that size."""

from torch import Tensor

from megatron_xent._backward.gradient import FinishedGradient, InputGradients, Last, LogitGradient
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
        real, adds = slice(0, self.head.shard.columns), self._values_grad is not None
        if self._values_grad is None:
            self._values_grad = self.head.source.new_empty(self.head.tokens, self.head.shard.width)
            if real.stop < self.head.shard.width:
                self._values_grad[:, real.stop :] = 0
        if real.stop and self.head.tokens:
            gradient.compute(real, self._values_grad[:, real], adds)

    def add_sparse(self, gradient: SparseGradient, last: Last) -> None:
        assert gradient.entries.scale is None, "dense logits have listed ids, but no sample"
        real, entries = self._zeros_or_sum()[:, : self.head.shard.columns], gradient.entries
        if real.numel():
            self.head.kernels.add_slots(real, entries.first_id, entries.ids, entries.values, None)

    def add_finished(self, gradient: FinishedGradient, last: Last) -> None:
        raise NotImplementedError("dense logits are in memory already, so they are never streamed")

    def finish(self) -> InputGradients:
        return self._zeros_or_sum().view(self.head.source.shape), None, None

    def _zeros_or_sum(self) -> Tensor:
        if self._values_grad is None:
            self._values_grad = self.head.source.new_zeros(self.head.tokens, self.head.shard.width)
        return self._values_grad
