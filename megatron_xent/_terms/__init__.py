"""Terms: each computes some per-token results of the logits, and their gradient."""

from typing import Any, Protocol

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.tables import Results


class Term(Protocol):
    """A named tuple, so that autograd can save the tensors in it."""

    def forward(self, head: Head, block: Block) -> tuple[Results, Any]:
        """The results, and the state for backward."""

    def backward(
        self, state: Any, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        """`fresh` is False once an earlier backward has overwritten what forward kept."""


class GemmTerm(Term, Protocol):
    """A term that multiplies every token by the whole vocabulary."""

    @property
    def plan(self) -> Plan: ...

    def pick(self, rows: Rows, plan: Plan) -> "GemmTerm":
        """The same term for these tokens alone, numbered from 0."""
