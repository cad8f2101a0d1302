"""The schedules of each kind of result, written once for both back ends."""

from typing import Any, Protocol

from torch import Tensor

from megatron_xent._backward.gradient import Collector
from megatron_xent._call.head import Head
from megatron_xent._call.plan import Plan
from megatron_xent.kernels.blocks import Block, Rows

Outputs = tuple[Tensor | None, ...]  # tokens first


class Term(Protocol):
    """A frozen dataclass that computes some per-token results of the logits."""

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, Any]:
        """Differentiable results, other results, and the state for backward."""

    def backward(
        self, state: Any, upstream: Outputs, into: Collector, *, fresh: bool, last: bool
    ) -> None:
        """`fresh` is False once an earlier backward has overwritten what forward kept."""


class GemmTerm(Term, Protocol):
    """A term that multiplies every token by the whole vocabulary."""

    @property
    def plan(self) -> Plan: ...

    def pick(self, rows: Rows, plan: Plan) -> "GemmTerm":
        """The same term for these tokens alone, numbered from 0."""
