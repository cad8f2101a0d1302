"""Turns the gradient of the logits, slab by slab, into the gradients of a call's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_xent._blocks import Block, Product, spans
from megatron_xent._head import Head
from megatron_xent._matmul import matmul_into
from megatron_xent._plan import Plan, slab_stride
from megatron_xent._shard import Pending

InputGradients = tuple[Tensor | None, Tensor | None, Tensor | None]


# Matrix units truncate as they sum. Over a whole vocabulary, a large part common to all rows of W
# then leaves 1e-2 of error in dX. Sums this short, added with proper rounding, leave none.
_SHORT_SUM = 2048


def probe_offset(head: Head) -> Tensor | None:
    """A flag on the device that says whether dX needs short sums."""
    if head.weight is None or head.shard.most_columns <= _SHORT_SUM:
        return None
    with torch.cuda.device_of(head.weight):
        return head.backend.has_large_offset(head.weight.detach()[: head.shard.columns or 1])


def new_slab(head: Head, rows: int, columns: int) -> Tensor:
    return head.source.new_empty(rows, slab_stride(columns), dtype=head.slab_dtype)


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


class Gradients(ABC):
    """Sums what the terms of a call contribute.

    Every rank starts to gather the sequence here, whether or not its columns will need it.
    """

    def __init__(self, head: Head, needed: tuple[bool, ...]) -> None:
        self.head = head
        self._gather = head.start_gather()
        self._block: Block | None = None
        self._needs_source, self._needs_weight, self._needs_bias = needed

    def block(self) -> Block:
        if self._block is None:
            self._block = self.head.block(self._gather)
        return self._block

    @abstractmethod
    def add(self, gradient: LogitGradient, *, last: bool) -> None:
        """`last` promises that nothing more will be added."""

    @abstractmethod
    def add_listed(self, ids: Tensor, values: Tensor, *, last: bool) -> None:
        """Add `values` [N, K] as the gradient of the raw logits at the global `ids`."""

    @abstractmethod
    def finish(self) -> InputGradients:
        """The gradients of `Head.inputs`."""


class DenseGradients(Gradients):
    _values_grad: Tensor | None = None

    def add(self, gradient: LogitGradient, *, last: bool) -> None:
        assert gradient.rows is None
        real, adds = slice(0, self.head.shard.columns), self._values_grad is not None
        if self._values_grad is None:
            self._values_grad = self.head.source.new_empty(self.head.source.shape)
            if real.stop < self.head.shard.width:
                self._values_grad[:, real.stop :] = 0
        if real.stop and self.head.tokens:
            gradient.compute(real, self._values_grad[:, real], adds)

    def add_listed(self, ids: Tensor, values: Tensor, *, last: bool) -> None:
        real = self._zeros_or_sum()[:, : self.head.shard.columns]
        if real.numel():
            self.head.backend.add_slots(real, self.head.shard.first_id, ids, values)

    def finish(self) -> InputGradients:
        return self._zeros_or_sum(), None, None

    def _zeros_or_sum(self) -> Tensor:
        if self._values_grad is None:
            self._values_grad = self.head.source.new_zeros(self.head.source.shape)
        return self._values_grad


class LinearGradients(Gradients):
    """dX = diag(scale) (G W) and dW = G' (diag(scale) X): the scale touches only [N, H] data.

    dX is summed over ranks in fp32 while the last dW GEMM runs.
    """

    def __init__(self, head: Head, needed: tuple[bool, ...]) -> None:
        super().__init__(head, needed)
        assert head.weight is not None
        self._weight = head.weight[: head.shard.columns]
        self._reduces = head.shard.ranks > 1 and head.reduce_hidden_grad
        self._hidden_grad: Tensor | None = None
        self._reduced: Pending | None = None
        self._weight_grad = head.main_grad.buffer if head.main_grad else None
        self._bias_grad = head.scale.new_zeros(head.shard.width) if self._needs_bias else None

    def add(self, gradient: LogitGradient, *, last: bool) -> None:
        head, scale, memory = self.head, gradient.scale, gradient.memory
        slabs = spans(len(self._weight), gradient.plan.slab_columns)
        if not (slabs and len(scale)):
            return
        if memory is None:
            memory = new_slab(head, len(scale), gradient.plan.slab_columns)
        product = residual = scaled_hidden = None
        adds = self._weight_grad is not None
        for index, columns in enumerate(slabs):
            slab = memory[:, : columns.stop - columns.start]
            if index == 0 and gradient.finish_kept is not None:
                rounding = gradient.finish_kept(columns, slab)
            else:
                rounding = gradient.compute(columns, slab, False)

            if self._needs_source:
                if rounding is not None:
                    residual = rounding if residual is None else residual + rounding
                if product is None:
                    product = scale.new_empty(len(scale), self._weight.shape[1])
                self._multiply_by_weight(product, slab, self._weight[columns], add=index > 0)
                if columns is slabs[-1]:
                    self._add_product(product, residual, gradient, last)
                    product = None
            if self._needs_weight:
                if scaled_hidden is None:
                    hidden = self._hidden(gradient.rows)
                    scaled_hidden = head.backend.scale_rows(hidden, scale, slab.dtype)
                matmul_into(self._weight_target()[columns], slab.T, scaled_hidden, add=adds)
            if self._bias_grad is not None:
                self._bias_grad[columns] += _weighted_column_sums(slab, scale)

    def add_listed(self, ids: Tensor, values: Tensor, *, last: bool) -> None:
        backend, first_id = self.head.backend, self.head.shard.first_id
        if not (len(self._weight) and ids.numel()):
            return
        if self._needs_source:
            hidden_grad = backend.listed_hidden_gradient(self._weight, first_id, ids, values)
            self._add_hidden_grad(hidden_grad, None, last)
        if self._needs_weight or self._needs_bias:
            real, adds = slice(0, len(self._weight)), self._weight_grad is not None
            backend.listed_weight_gradient(
                self._hidden(None),
                first_id,
                ids,
                values,
                self._weight_target()[real] if self._needs_weight else None,
                None if self._bias_grad is None else self._bias_grad[real],
                adds,
            )

    def finish(self) -> InputGradients:
        head = self.head
        assert head.weight is not None
        hidden_grad = weight_grad = bias_grad = None
        self._gather()
        if self._needs_source:
            hidden_grad = (self._reduced or self._start_reduction())().to(head.source.dtype)
        if head.main_grad is not None:
            weight_grad = head.main_grad.mark_added()
        elif self._needs_weight:
            unwritten = self._weight_grad is None
            weight_grad = torch.zeros_like(head.weight) if unwritten else self._weight_grad
        if self._bias_grad is not None and head.bias is not None:
            bias_grad = self._bias_grad.to(head.bias.dtype)
        return hidden_grad, weight_grad, bias_grad

    def _multiply_by_weight(self, out: Tensor, slab: Tensor, weight: Tensor, *, add: bool) -> None:
        if not self.head.has_large_offset():
            return matmul_into(out, slab, weight, add=add)
        for index, piece in enumerate(spans(len(weight), _SHORT_SUM)):
            matmul_into(out, slab[:, piece], weight[piece], add=add or index > 0)

    def _hidden(self, rows: Tensor | None) -> Tensor:
        block = self.block()
        assert isinstance(block, Product)
        return block.hidden if rows is None else block.hidden[rows]

    def _weight_target(self) -> Tensor:
        if self._weight_grad is None:
            width, real = self.head.shard.width, len(self._weight)
            self._weight_grad = self._weight.new_empty(width, self._weight.shape[1])
            if real < width:
                self._weight_grad[real:] = 0
        return self._weight_grad

    def _add_product(
        self, product: Tensor, residual: Tensor | None, gradient: LogitGradient, last: bool
    ) -> None:
        head = self.head
        is_final = last and self._hidden_grad is None and not self._reduces
        out = torch.empty_like(product, dtype=head.source.dtype) if is_final else product
        head.backend.finish_hidden_gradient(
            product,
            gradient.scale,
            residual,
            self._weight,
            gradient.labels,
            head.shard.first_id,
            out,
        )
        self._add_hidden_grad(out, gradient.rows, last)

    def _add_hidden_grad(self, part: Tensor, rows: Tensor | None, last: bool) -> None:
        if rows is not None:
            if self._hidden_grad is None:
                self._hidden_grad = part.new_zeros(self.head.tokens, part.shape[1])
            self._hidden_grad[rows] += part
        elif self._hidden_grad is None:
            self._hidden_grad = part
        else:
            self._hidden_grad += part
        if last:
            self._reduced = self._start_reduction()

    def _start_reduction(self) -> Pending:
        head, part = self.head, self._hidden_grad
        if part is None:
            part = head.scale.new_zeros(head.tokens, self._weight.shape[1])
        self._hidden_grad = None
        if not self._reduces:
            return lambda: part
        if head.sequence_parallel:
            return head.shard.start_sum_and_scatter(part)
        return head.shard.start_sum(part)


def _weighted_column_sums(slab: Tensor, scale: Tensor) -> Tensor:
    """scale @ slab. Two rows carry the scale through the slab's dtype without its rounding."""
    high = scale.to(slab.dtype)
    sums = scale.new_empty(2, slab.shape[1])
    matmul_into(sums, torch.stack([high, (scale - high).to(slab.dtype)]), slab, add=False)
    return sums.sum(0)
