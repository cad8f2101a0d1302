"""The stream schedule: three GEMMs in bounded memory, by running backward during forward.

Each chunk of tokens is differentiated at once, with the upstream gradient that is expected.
Backward then only scales the sums by the factor that the real upstream gradient differs by.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, FinishedGradient
from megatron_xent._backward.linear import LinearGradients
from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.head import Head
from megatron_xent._call.plan import StreamPlan
from megatron_xent._call.shard import Shard
from megatron_xent._engine.saved import private_graph
from megatron_xent._terms import GemmTerm, Outputs
from megatron_xent.kernels.blocks import Block, Product, Rows, spans, within

_TOLERANCE = 4e-6  # a few fp32 roundings between the mask and the gradient that arrives


@dataclass(frozen=True)
class Forecast:
    """What is known in forward about the gradient that will reach a term's results."""

    loss_of: Callable[[Outputs, Rows], Tensor]  # the per-token loss that the results go into
    weights: Tensor | None = None  # that loss's upstream gradient, up to one factor
    on_miss: Callable[[], None] | None = None  # given if the weights are only a guess


def first_result(results: Outputs, rows: Rows) -> Tensor:
    assert results[0] is not None
    return results[0]


@dataclass(frozen=True)
class StreamState:
    sums: FinishedGradient
    expected: Outputs
    # The last chunk's state, until its gradient is in `sums`. In a list, which autograd doesn't
    # save, so that it can be freed before a recomputation: the budget has room for one chunk.
    unfinished: list[Any]


@dataclass(frozen=True)
class Stream:
    """Without `forecast.weights` only dX is formed, and each token may have its own factor."""

    inner: GemmTerm
    plan: StreamPlan
    forecast: Forecast
    needed: tuple[bool, ...]
    ignored: Tensor  # what arrives for these tokens has no effect, even if it is NaN
    rows: Tensor | None  # which of the forecast's tokens `inner` covers, if not all

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, StreamState]:
        assert isinstance(block, Product)
        sums = FinishedGradient(
            block.hidden.new_empty(block.hidden.shape) if self.needed[0] else None,
            head.scale.new_empty(block.weight.shape) if self.needed[1] else None,
            head.scale.new_zeros(head.shard.width) if self.needed[2] else None,
            head.scale.new_ones(()),
        )
        pieces, unfinished = [], []
        for chunk in spans(head.tokens, self.plan.chunk_rows):
            differentiable, others, state = self._forward_chunk(head, block, chunk)
            expected = self._expect(differentiable, chunk)
            pieces.append((differentiable, others, expected))
            # A guess is checked on the host. The last chunk's GEMMs keep the GPU busy meanwhile.
            if self.forecast.on_miss is not None and chunk.stop == head.tokens:
                unfinished.append(state)
            else:
                self._backward_chunk(head, block, chunk, state, expected, sums)
            del state
        differentiable, others, expected = map(_joined, zip(*pieces, strict=True))
        return differentiable, others, StreamState(sums, expected, unfinished)

    def backward(
        self, state: StreamState, upstream: Outputs, into: Collector, *, fresh: bool, last: bool
    ) -> None:
        head, chunks = into.head, spans(into.head.tokens, self.plan.chunk_rows)
        # `data`, so that writing to them doesn't make autograd refuse another backward.
        saved = state.sums.hidden, state.sums.weight, state.sums.bias
        hidden, weight, bias = (None if x is None else x.data for x in saved)
        sums = FinishedGradient(hidden, weight, bias, state.sums.factor)
        if fresh and [x is None for x in upstream] == [x is None for x in state.expected]:
            factor, misses = self._factor(upstream, state.expected)
            if state.unfinished:
                chunk, expected = chunks[-1], _rows_of(state.expected, chunks[-1])
                self._backward_chunk(
                    head, into.block(), chunk, state.unfinished.pop(), expected, sums
                )
            if not misses():
                return into.add_finished(replace(sums, factor=factor.to(head.scale.dtype)))
            assert self.forecast.on_miss is not None
            self.forecast.on_miss()

        state.unfinished.clear()
        if bias is not None:
            bias.zero_()
        for chunk in chunks:
            *_, own = self._forward_chunk(head, into.block(), chunk)
            self._backward_chunk(head, into.block(), chunk, own, _rows_of(upstream, chunk), sums)
            del own
        into.add_finished(sums)

    def _forward_chunk(
        self, head: Head, block: Block, chunk: slice
    ) -> tuple[Outputs, Outputs, Any]:
        return self.inner.pick(chunk, self.plan.chunk).forward(head.pick(chunk), block.rows(chunk))

    def _backward_chunk(
        self,
        head: Head,
        block: Block,
        chunk: slice,
        state: Any,
        upstream: Outputs,
        sums: FinishedGradient,
    ) -> None:
        assert isinstance(block, Product)
        own = replace(head.pick(chunk), source=block.hidden[chunk], sequence_parallel=False)
        into = LinearGradients(own, self.needed, sums.weight, chunk.start > 0, sums.bias)
        self.inner.pick(chunk, self.plan.chunk).backward(
            state, upstream, into, fresh=True, last=True
        )
        if sums.hidden is not None:
            sums.hidden[chunk] = into.hidden_gradient()

    def _expect(self, results: Outputs, chunk: slice) -> Outputs:
        rows, weights = within(self.rows, chunk), self.forecast.weights
        with torch.enable_grad(), private_graph():
            leaves = tuple(None if x is None else x.detach().requires_grad_() for x in results)
            losses = self.forecast.loss_of(leaves, rows)
            losses.backward(torch.ones_like(losses) if weights is None else weights[rows])
        return tuple(None if leaf is None else leaf.grad for leaf in leaves)

    def _factor(self, upstream: Outputs, expected: Outputs) -> tuple[Tensor, Callable[[], int]]:
        """upstream / expected, and a function that waits to say whether that is not one number."""
        columns = [x.reshape(len(x), -1) for x in (*upstream, *expected) if x is not None]
        both = torch.cat(columns, 1).double().masked_fill_(self.ignored[:, None], 0)
        both = both.unflatten(1, (2, -1))
        real, guess = both.unbind(1)
        over = 2 if self.forecast.weights is None else (0, 2)
        overlap, norm = (both * guess[:, None]).sum(over).unbind(-1)
        factor = (overlap / norm).masked_fill_(norm == 0, 0)
        if self.forecast.on_miss is None:
            return factor, lambda: 0
        # NaN compares false, so an overflow passes through the factor and is no miss.
        differs = real.addcmul(factor, guess, value=-1).abs() > _TOLERANCE * real.abs()
        question = ValueChecks(Shard.of(None, 1, None))
        misses = question.ask(differs.any())
        question.send(factor)
        return factor, misses


def _joined(pieces: tuple[Outputs, ...]) -> Outputs:
    return tuple(None if xs[0] is None else torch.cat(xs) for xs in zip(*pieces, strict=True))


def _rows_of(tensors: Outputs, rows: slice) -> Outputs:
    return tuple(None if tensor is None else tensor[rows] for tensor in tensors)
