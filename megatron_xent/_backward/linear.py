"""Turns the gradient of the logits, slab by slab, into those of hidden, weight and bias."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_xent._backward.fp8 import Fp8Slab, Fp8Splitter
from megatron_xent._backward.gradient import (
    FinishedGradient,
    InputGradients,
    Last,
    LogitGradient,
    is_last,
    new_slab,
    unpadded,
)
from megatron_xent._backward.products import WeightProduct, add_hidden_product, bias_product
from megatron_xent._backward.queue import queued_product
from megatron_xent._backward.sampled_dx import add_sampled_hidden_product
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._inputs.checks import Checks
from megatron_xent._inputs.main_grad import Queue
from megatron_xent._inputs.shard import Pending
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import Block, Product
from megatron_xent.kernels.interface import Correction
from megatron_xent.kernels.sizes import spans


class LinearGradients:
    """dX = diag(scale) (G W) and dW = G' (diag(scale) X): the scale touches only [N, H] data.

    dX is summed over ranks in fp32 while the last dW GEMM runs.
    """

    def __init__(
        self,
        head: Head,
        weight_grad: Tensor | None,
        adds: bool,
        bias_grad: Tensor | None = None,
        checks: Checks | None = None,
        is_finished: bool = False,
    ) -> None:
        """Gradients that are not given are allocated. `adds` is whether to add to `weight_grad`.

        `is_finished` says that `add_finished` will add, which needs no gathered X.
        """
        assert head.weight is not None
        self.head, shard = head, head.shard
        self._needs_source, self._needs_weight, needs_bias = head.needed
        self._queue = None if head.main_grad is None else head.main_grad.queue_for(weight_grad)
        if self._queue is not None and shard.vocab_size <= (shard.ranks - 1) * shard.width:
            self._queue = None  # a rank without real columns would miss the later gathers
        # On every rank, whether or not its columns need it. A queued dW gathers when it runs.
        self._gather = None if is_finished or self._queue is not None else head.start_gather()
        self._block: Block | None = None
        self._weight = _rows(head.weight, slice(0, shard.columns))
        self._reduces = shard.ranks > 1 and head.plan.reduce_hidden_grad
        self._hidden_grad: Tensor | None = None
        self._reduced: Pending | None = None
        self._weight_grad, self._adds = weight_grad, adds
        if needs_bias and bias_grad is None:
            bias_grad = head.scale.new_zeros(shard.width)
        self._bias_grad, self._checks = bias_grad, checks

    def block(self) -> Block:
        if self._block is None:
            self._gather = self._gather or self.head.start_gather()
            self._block = self.head.block(self._gather)
        return self._block

    def add(self, gradient: LogitGradient, last: Last) -> None:
        head, scale, (width, depth) = self.head, gradient.scale, self._weight.shape
        if not (width and scale.shape[0]):
            return
        product = scale.new_empty(scale.shape[0], depth) if self._needs_source else None
        hidden = None  # for dW: diag(scale) X, or plain X if the slabs are in FP8
        # Only the keep schedule has all of G at once. Every rank has the same plan.
        is_whole = gradient.plan.kept_columns == gradient.plan.demand.columns
        queue = None if self._queue is None else self._queue_or_gather(is_whole)
        to_fp8 = Fp8Splitter(head, gradient, self._weight) if gradient.plan.is_fp8 else None
        for columns, whole, residual in self._slabs(gradient):
            if self._bias_grad is not None:
                self._bias_grad[columns] += bias_product(whole, scale)
            slab = whole if to_fp8 is None else to_fp8(whole)

            if product is not None:
                self._add_hidden_product(product, slab, columns, gradient)
            unscaled = None
            if self._needs_weight and hidden is None and queue is None:
                hidden = self._hidden(gradient.rows)
                if to_fp8 is None:
                    is_a_copy = gradient.rows is not None and hidden.dtype == whole.dtype
                    in_place = is_a_copy and hidden.is_contiguous()
                    unscaled = hidden, hidden if in_place else whole.new_empty(*hidden.shape)
                    hidden = unscaled[1]
            if product is not None and columns.stop == width:
                self._finish_product(product, residual, gradient, unscaled, last)
                product = None
            elif unscaled is not None:
                head.kernels.scale_rows(unscaled[0], scale, unscaled[1])
            unscaled = None

            if queue is not None:
                target = _rows(self._weight_target(), columns)
                queue.append(queued_product(head, target, slab, scale, gradient.rows))
            elif hidden is not None:
                target = _rows(self._weight_target(), columns)
                WeightProduct(target, slab, hidden, self._adds).run()
        self._adds = True

    def add_sparse(self, gradient: SparseGradient, last: Last) -> None:
        head, rows, (real, depth) = self.head, gradient.rows, self._weight.shape
        if not (real and gradient.entries.ids.numel()):
            return
        queue = None if self._queue is None else self._queue_or_gather(gradient.may_wait)
        if self._needs_source:
            like = head.source if self._is_final(last) else head.scale
            part = like.new_empty(gradient.entries.ids.shape[0], depth)
            gradient.write_hidden_product(part, self._weight)
            self._add_hidden_grad(part, rows, last)
        target = _rows(self._weight_target(), slice(0, real)) if self._needs_weight else None
        if queue is not None and target is not None:
            queue.append(queued_product(head, target, gradient, None, rows))
            target = None
        if target is not None or self._bias_grad is not None:
            hidden = head.source if target is None else self._hidden(rows)  # the bias reads none
            bias_grad = None if self._bias_grad is None else self._bias_grad[:real]
            gradient.add_weight_product(target, hidden, self._adds, bias_grad)
        self._adds = True

    def add_finished(self, gradient: FinishedGradient, last: Last) -> None:
        head, factor = self.head, gradient.factor
        if (sums := gradient.hidden) is not None:
            # A second backward overwrites `sums`, so scale in place only if a cast will copy it.
            scaled = torch.empty_like(sums) if sums.dtype == head.source.dtype else sums.data
            head.kernels.scale_rows(sums, factor.expand(len(sums)).contiguous(), scaled)
            self._add_hidden_grad(scaled, gradient.rows, last)
        if (sums := gradient.weight) is not None and len(sums):
            target = self._weight_target()[: len(sums)]
            if self._adds:
                target.addcmul_(sums, factor)
            else:
                head.kernels.scale_rows(sums, factor.expand(len(sums)).contiguous(), target)
            self._adds = True
        if gradient.bias is not None:
            self._bias_grad = gradient.bias * factor

    def take_own_hidden_gradient(self) -> Tensor:
        """This rank's part of dX so far. It is unrounded if nothing was added as `last`."""
        part, self._hidden_grad = self._hidden_grad, None
        if part is None:
            return self.head.scale.new_zeros(self.head.tokens, self._weight.shape[1])
        return part

    def finish(self) -> InputGradients:
        head = self.head
        assert head.weight is not None
        self._raise_if_flagged()
        hidden_grad = weight_grad = bias_grad = None
        if self._gather:
            self._gather()
        if self._needs_source:
            summed, dtype = (self._reduced or self._start_reduction())(), head.source.dtype
            hidden_grad = summed if summed.dtype == dtype else summed.to(dtype)
        if head.main_grad is not None:
            weight_grad = head.main_grad.mark_added(head.weight)
        elif self._needs_weight:
            unwritten = self._weight_grad is None
            weight_grad = torch.zeros_like(head.weight) if unwritten else self._weight_grad
        if self._bias_grad is not None and head.bias is not None:
            bias_grad = self._bias_grad.to(head.bias.dtype)
        return hidden_grad, weight_grad, bias_grad

    def _slabs(self, gradient: LogitGradient) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Each slab of G in turn, in the same memory, with the summed residual so far."""
        step, memory, residual = gradient.plan.slab_columns, gradient.memory, gradient.kept_residual
        rows = gradient.scale.shape[0]
        if memory is None:
            memory = new_slab(self.head, rows, step, gradient.plan.is_fp8)
        for columns in spans(self._weight.shape[0], step):
            slab = unpadded(memory, rows, columns.stop - columns.start)
            if columns.start or residual is None:
                own = gradient.compute(columns, slab, False)
                residual = own if residual is None or own is None else residual + own
            yield columns, slab, residual

    def _add_hidden_product(
        self, product: Tensor, slab: Tensor | Fp8Slab, columns: slice, gradient: LogitGradient
    ) -> None:
        head, weight, add = self.head, _rows(self._weight, columns), columns.start > 0
        if isinstance(slab, Fp8Slab):
            return slab.add_hidden_product(product, weight, add)
        if not head.plan.dx_samples:
            return add_hidden_product(product, slab, weight, add, head.has_large_offset())
        block = self.block().columns(columns)
        block = block if gradient.rows is None else block.rows(gradient.rows)
        assert isinstance(block, Product)
        add_sampled_hidden_product(product, slab, block, head, gradient.plan, add)

    def _finish_product(
        self,
        product: Tensor,
        residual: Tensor | None,
        gradient: LogitGradient,
        second: tuple[Tensor, Tensor] | None,
        last: Last,
    ) -> None:
        """dX from G W. The same launch scales X for dW, if `second` gives (X, its output)."""
        head, correction = self.head, None
        # Not in fp16. There small entries of G underflow, so the residual is no rounding error,
        # and taking it out with the label's row would cancel part of the label's gradient.
        if residual is not None and head.precision.defers_scale:
            correction = Correction(residual, self._weight, gradient.labels, head.shard.first_id)
        out = head.source.new_empty(*product.shape) if self._is_final(last) else product
        head.kernels.scale_rows(product, gradient.scale, out, correction, second)
        self._add_hidden_grad(out, gradient.rows, last)

    def _is_final(self, last: Last) -> bool:
        """Whether this part of dX is all of it, and so can be rounded."""
        return is_last(last) and self._hidden_grad is None and not self._reduces

    def _queue_or_gather(self, may_wait: bool) -> Queue | None:
        assert self._queue is not None
        if may_wait and self._queue.has_room():
            return self._queue
        self._gather = self._gather or self.head.start_gather()
        return None

    def _hidden(self, rows: Tensor | None) -> Tensor:
        if self._queue is not None:
            self._gather = self._gather or self.head.start_gather()
        hidden = self._gather() if self._gather else self.head.source
        return hidden if rows is None else hidden[rows]

    def _raise_if_flagged(self) -> None:
        """Before anything is written or sent, but after a dX GEMM that hides the host's wait."""
        if self._checks is not None:
            self._checks.raise_if_flagged()
            self._checks = None

    def _weight_target(self) -> Tensor:
        self._raise_if_flagged()
        if self._weight_grad is None:
            width, (real, depth) = self.head.shard.width, self._weight.shape
            self._weight_grad = self._weight.new_empty(width, depth)
            if real < width:
                self._weight_grad[real:] = 0
        return self._weight_grad

    def _spread(self, part: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            return part
        return part.new_zeros(self.head.tokens, part.shape[1]).index_copy_(0, rows, part)

    def _add_hidden_grad(self, part: Tensor, rows: Tensor | None, last: Last) -> None:
        if self._hidden_grad is None:
            self._hidden_grad = self._spread(part, rows)
        else:
            self._hidden_grad[slice(None) if rows is None else rows] += part
        if is_last(last):
            self._reduced = self._start_reduction()

    def _start_reduction(self) -> Pending:
        head, part = self.head, self.take_own_hidden_gradient()
        if not self._reduces:
            return lambda: part
        self._raise_if_flagged()
        if head.sequence_parallel:
            return head.shard.start_sum_and_scatter(part)
        return head.shard.start_sum(part)


def _rows(matrix: Tensor, rows: slice) -> Tensor:
    return matrix if rows.stop - rows.start == matrix.shape[0] else matrix[rows]
