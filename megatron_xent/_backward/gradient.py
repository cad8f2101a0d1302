"""How terms hand over the gradient of the logits, and where that of dense logits goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megatron_xent._call.head import Head
from megatron_xent._call.plan import Plan, slab_stride
from megatron_xent.kernels.blocks import Block, round_up

InputGradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def new_slab(head: Head, rows: int, columns: int) -> Tensor:
    slab = head.source.new_empty(rows, slab_stride(columns), dtype=head.slab_dtype)
    if columns % 8:  # rescaling a row reads it in whole pieces of 8
        slab[:, columns : round_up(columns, 8)] = 0
    return slab


@dataclass(frozen=True)
class LogitGradient:
    """The gradient of the raw logits is scale[:, None] * G, and G comes one slab at a time.

    Both functions take (columns, slab), and return what rounding added to each row's sum.
    """

    plan: Plan
    scale: Tensor
    labels: Tensor
    compute: Callable[[slice, Tensor, bool], Tensor | None]  # writes G; adds it if told to
    memory: Tensor | None = None  # what forward kept, whether or not it is still of use
    finish_kept: Callable[[slice, Tensor], Tensor | None] | None = None  # makes G of it, in place
    rows: Tensor | None = None  # the tokens it covers, if not all


@dataclass(frozen=True)
class FinishedGradient:
    """The inputs' gradients but for a factor. `hidden` is whole, and summed over ranks."""

    hidden: Tensor | None
    weight: Tensor | None  # of the real rows
    bias: Tensor | None
    factor: Tensor  # one number; or one a token, if there is only `hidden`
    rows: Tensor | None = None


class Collector(Protocol):
    """Sums what the terms of a call contribute. `last` promises that nothing more will come."""

    head: Head

    def block(self) -> Block: ...

    def add(self, gradient: LogitGradient, *, last: bool) -> None: ...

    def add_listed(self, ids: Tensor, values: Tensor, *, last: bool) -> None:
        """Add `values` [N, K] as the gradient of the raw logits at the global `ids`."""

    def add_finished(self, gradient: FinishedGradient) -> None:
        """Add the call's only contribution."""


class DenseGradients:
    """Writes the gradient of dense logits, with no other buffer of that size."""

    def __init__(self, head: Head, verify: Callable[[], None]) -> None:
        self.head, self._verify = head, verify
        self._values_grad: Tensor | None = None

    def block(self) -> Block:
        return self.head.block()

    def add(self, gradient: LogitGradient, *, last: bool) -> None:
        assert gradient.rows is None
        real, adds = slice(0, self.head.shard.columns), self._values_grad is not None
        if self._values_grad is None:
            self._values_grad = self.head.source.new_empty(self.head.tokens, self.head.shard.width)
            if real.stop < self.head.shard.width:
                self._values_grad[:, real.stop :] = 0
        if real.stop and self.head.tokens:
            gradient.compute(real, self._values_grad[:, real], adds)

    def add_listed(self, ids: Tensor, values: Tensor, *, last: bool) -> None:
        real = self._zeros_or_sum()[:, : self.head.shard.columns]
        if real.numel():
            self.head.backend.add_slots(real, self.head.shard.first_id, ids, values)

    def add_finished(self, gradient: FinishedGradient) -> None:
        raise NotImplementedError("dense logits are in memory already, so they are never streamed")

    def finish(self) -> InputGradients:
        self._verify()
        return self._zeros_or_sum().view(self.head.source.shape), None, None

    def _zeros_or_sum(self) -> Tensor:
        if self._values_grad is None:
            self._values_grad = self.head.source.new_zeros(self.head.tokens, self.head.shard.width)
        return self._values_grad
