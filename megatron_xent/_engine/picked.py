"""Runs a term on some of the tokens, so that the others cost no GEMM."""

from typing import Any, NamedTuple

from torch import Tensor

from megatron_xent._backward.gradient import Collector, FinishedGradient, Last, LogitGradient
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._plan.head import Head
from megatron_xent._terms import Term
from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.tables import Results


class Picked(NamedTuple):
    """Tokens that are left out give 0, or -1 where the result is an id."""

    inner: Term  # of the picked tokens alone
    rows: Tensor

    def forward(self, head: Head, block: Block) -> tuple[Results, Any]:
        results, state = self.inner.forward(head.pick(self.rows), block.rows(self.rows))
        return Results(*(self._spread(result, head.tokens) for result in results)), state

    def backward(
        self, state: Any, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        picked = upstream.pick(self.rows)
        self.inner.backward(state, picked, _PickedCollector(into, self.rows), fresh, last)

    def _spread(self, result: Tensor | None, tokens: int) -> Tensor | None:
        if result is None:
            return None
        whole = result.new_full(
            (tokens, *result.shape[1:]), 0 if result.is_floating_point() else -1
        )
        return whole.index_copy_(0, self.rows, result)


class _PickedCollector:
    def __init__(self, whole: Collector, rows: Tensor) -> None:
        self.head = whole.head.pick(rows)
        self._whole, self._rows = whole, rows
        self._block: Block | None = None

    def block(self) -> Block:
        if self._block is None:
            self._block = self._whole.block().rows(self._rows)
        return self._block

    def add(self, gradient: LogitGradient, last: Last) -> None:
        self._whole.add(gradient._replace(rows=self._rows), last)

    def add_sparse(self, gradient: SparseGradient, last: Last) -> None:
        self._whole.add_sparse(gradient._replace(rows=self._rows), last)

    def add_finished(self, gradient: FinishedGradient, last: Last) -> None:
        self._whole.add_finished(gradient._replace(rows=self._rows), last)
