"""Turns the gradient of the logits, slab by slab, into those of hidden, weight and bias."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_xent._backward.gradient import (
    FinishedGradient,
    InputGradients,
    LogitGradient,
    new_slab,
)
from megatron_xent._call.head import Head
from megatron_xent._call.shard import Pending
from megatron_xent.kernels.blocks import Block, Product, spans
from megatron_xent.kernels.matmul import matmul_into

# Matrix units truncate as they sum. Over a whole vocabulary, a large part common to all rows of W
# then leaves 1e-2 of error in dX. Sums this short, added with proper rounding, leave none.
_SHORT_SUM = 2048


def probe_offset(head: Head) -> Tensor | int:
    """A flag on the device that says whether dX needs short sums."""
    if head.weight is None or head.shard.most_columns <= _SHORT_SUM:
        return 0
    with torch.cuda.device_of(head.weight):
        return head.backend.has_large_offset(head.weight.detach()[: head.shard.columns or 1])


class LinearGradients:
    """dX = diag(scale) (G W) and dW = G' (diag(scale) X): the scale touches only [N, H] data.

    dX is summed over ranks in fp32 while the last dW GEMM runs.
    """

    def __init__(
        self,
        head: Head,
        needed: tuple[bool, ...],
        weight_grad: Tensor | None,
        adds_to_weight_grad: bool,
        bias_grad: Tensor | None,
        verify: Callable[[], None] = lambda: None,
    ) -> None:
        """Gradients that are not given are allocated. `verify` may raise, and runs behind the first
        GEMM but before any sum over ranks or write to `weight_grad`."""
        assert head.weight is not None
        self.head, self._verify = head, verify
        self._needs_source, self._needs_weight, needs_bias = needed
        self._gather = head.start_gather()  # on every rank, whether or not its columns need it
        self._block: Block | None = None
        self._weight = head.weight[: head.shard.columns]
        self._reduces = head.shard.ranks > 1 and head.reduce_hidden_grad
        self._hidden_grad: Tensor | None = None
        self._reduced: Pending | None = None
        self._weight_grad, self._adds = weight_grad, adds_to_weight_grad
        if needs_bias and bias_grad is None:
            bias_grad = head.scale.new_zeros(head.shard.width)
        self._bias_grad = bias_grad

    def block(self) -> Block:
        if self._block is None:
            self._block = self.head.block(self._gather)
        return self._block

    def add(self, gradient: LogitGradient, *, last: bool) -> None:
        head, scale, memory = self.head, gradient.scale, gradient.memory
        slabs = spans(len(self._weight), gradient.plan.slab_columns)
        if not (slabs and len(scale)):
            return
        if memory is None:
            memory = new_slab(head, len(scale), gradient.plan.slab_columns)
        product = residual = scaled_hidden = None
        for index, columns in enumerate(slabs):
            slab = memory[:, : columns.stop - columns.start]
            if index == 0 and gradient.finish_kept is not None:
                rounding = gradient.finish_kept(columns, slab)
            else:
                rounding = gradient.compute(columns, slab, False)

            if self._needs_source:
                # In fp16 it is mostly what underflowed, and taking that out would cancel the label.
                if rounding is not None and head.defers_scale:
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
                target = self._weight_target()[columns]
                for piece in _aligned_pieces(len(target), len(target)):
                    matmul_into(target[piece], slab[:, piece].T, scaled_hidden, add=self._adds)
            if self._bias_grad is not None:
                self._bias_grad[columns] += _weighted_column_sums(slab, scale)
        self._adds = True

    def add_listed(self, ids: Tensor, values: Tensor, *, last: bool) -> None:
        backend, first_id = self.head.backend, self.head.shard.first_id
        if not (len(self._weight) and ids.numel()):
            return
        if self._needs_source:
            hidden_grad = backend.listed_hidden_gradient(self._weight, first_id, ids, values)
            self._add_hidden_grad(hidden_grad, None, last)
        if self._needs_weight or self._bias_grad is not None:
            real = slice(0, len(self._weight))
            backend.listed_weight_gradient(
                self._hidden(None),
                first_id,
                ids,
                values,
                self._weight_target()[real] if self._needs_weight else None,
                None if self._bias_grad is None else self._bias_grad[real],
                self._adds,
            )
            self._adds = True

    def add_finished(self, gradient: FinishedGradient) -> None:
        head, factor = self.head, gradient.factor
        if (sums := gradient.hidden) is not None:
            scale = factor.expand(len(sums)).contiguous()
            self._add_hidden_grad(head.backend.scale_rows(sums, scale, sums.dtype), gradient.rows)
            whole = self._hidden_grad
            assert whole is not None
            if head.sequence_parallel:
                whole = whole.chunk(head.shard.ranks)[head.shard.rank].clone()
            self._reduced = lambda: whole
        if (sums := gradient.weight) is not None and len(sums):
            target = self._weight_target()[: len(sums)]
            if self._adds:
                target.addcmul_(sums, factor)
            else:
                scale = factor.expand(len(sums)).contiguous()
                head.backend.scale_rows_into(sums, scale, None, None, None, 0, target)
        if gradient.bias is not None:
            self._bias_grad = gradient.bias * factor

    def hidden_gradient(self) -> Tensor:
        return (self._reduced or self._start_reduction())().to(self.head.source.dtype)

    def finish(self) -> InputGradients:
        head = self.head
        assert head.weight is not None
        hidden_grad = weight_grad = bias_grad = None
        self._gather()
        self._verify()
        if self._needs_source:
            hidden_grad = self.hidden_gradient()
        if head.main_grad is not None:
            weight_grad = head.main_grad.mark_added(head.weight)
        elif self._needs_weight:
            unwritten = self._weight_grad is None
            weight_grad = torch.zeros_like(head.weight) if unwritten else self._weight_grad
        if self._bias_grad is not None and head.bias is not None:
            bias_grad = self._bias_grad.to(head.bias.dtype)
        return hidden_grad, weight_grad, bias_grad

    def _multiply_by_weight(self, out: Tensor, slab: Tensor, weight: Tensor, *, add: bool) -> None:
        step = _SHORT_SUM if self.head.has_large_offset() else len(weight)
        for index, piece in enumerate(_aligned_pieces(len(weight), step)):
            matmul_into(out, slab[:, piece], weight[piece], add=add or index > 0)

    def _hidden(self, rows: Tensor | None) -> Tensor:
        block = self.block()
        assert isinstance(block, Product)
        return block.hidden if rows is None else block.hidden[rows]

    def _weight_target(self) -> Tensor:
        self._verify()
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
        head.backend.scale_rows_into(
            product,
            gradient.scale,
            residual,
            self._weight,
            gradient.labels,
            head.shard.first_id,
            out,
        )
        self._add_hidden_grad(out, gradient.rows, last)

    def _add_hidden_grad(self, part: Tensor, rows: Tensor | None, last: bool = False) -> None:
        if self._hidden_grad is not None:
            self._hidden_grad[slice(None) if rows is None else rows] += part
        elif rows is None:
            self._hidden_grad = part
        else:
            zeros = part.new_zeros(self.head.tokens, part.shape[1])
            self._hidden_grad = zeros.index_copy_(0, rows, part)
        if last:
            self._reduced = self._start_reduction()

    def _start_reduction(self) -> Pending:
        self._verify()
        head, part = self.head, self._hidden_grad
        if part is None:
            part = head.scale.new_zeros(head.tokens, self._weight.shape[1])
        self._hidden_grad = None
        if not self._reduces:
            return lambda: part
        if head.sequence_parallel:
            return head.shard.start_sum_and_scatter(part)
        return head.shard.start_sum(part)


def _aligned_pieces(columns: int, step: int) -> list[slice]:
    """cuBLAS is several times slower on other than a multiple of 8, so the odd columns go alone."""
    aligned = columns // 8 * 8
    return spans(aligned, step) + spans(columns, 8, aligned)


def _weighted_column_sums(slab: Tensor, scale: Tensor) -> Tensor:
    """scale @ slab. Two rows carry the scale through the slab's dtype without its rounding."""
    high = scale.to(slab.dtype)
    sums = scale.new_empty(2, slab.shape[1])
    matmul_into(sums, torch.stack([high, (scale - high).to(slab.dtype)]), slab, add=False)
    return sums.sum(0)
