"""The stream schedule: three GEMMs in bounded memory, by running backward during forward.

Each chunk of tokens is differentiated at once, with the upstream gradient that is expected.
Backward then only scales the sums by the factor that the real upstream gradient differs by.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_xent._blocks import Block, Product, Rows, spans, within
from megatron_xent._gradients import Collector, FinishedGradient
from megatron_xent._head import Head
from megatron_xent._linear_gradients import LinearGradients
from megatron_xent._plan import StreamPlan
from megatron_xent._terms import GemmTerm, Outputs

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


@dataclass(frozen=True)
class Stream:
    """Without `forecast.weights` only dX is formed, and each token may have its own factor."""

    inner: GemmTerm
    plan: StreamPlan
    forecast: Forecast
    needed: tuple[bool, ...]
    rows: Tensor | None  # which of the forecast's tokens `inner` covers, if not all

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, StreamState]:
        weight_sum = None
        if self.needed[1]:
            assert isinstance(block, Product)
            weight_sum = head.scale.new_empty(block.weight.shape)
        (differentiable, others, expected), sums = self._run(head, block, self._expect, weight_sum)
        return differentiable, others, StreamState(sums, expected)

    def backward(
        self, state: StreamState, upstream: Outputs, into: Collector, *, fresh: bool, last: bool
    ) -> None:
        factor = self._factor(upstream, state.expected) if fresh else None
        if factor is not None:
            return into.add_finished(replace(state.sums, factor=factor.to(into.head.scale.dtype)))

        def given(_: Outputs, chunk: slice) -> Outputs:
            return tuple(None if gradient is None else gradient[chunk] for gradient in upstream)

        # `data`, so that overwriting it doesn't make autograd refuse another backward.
        memory = None if state.sums.weight is None else state.sums.weight.data
        into.add_finished(self._run(into.head, into.block(), given, memory)[1])

    def _run(
        self,
        head: Head,
        block: Block,
        upstream_of: Callable[[Outputs, slice], Outputs],
        weight_sum: Tensor | None,
    ) -> tuple[list[Outputs], FinishedGradient]:
        """Returns results, other results and upstream gradients, then the inputs' gradients."""
        assert isinstance(block, Product)
        hidden_grad = block.hidden.new_empty(block.hidden.shape) if self.needed[0] else None
        bias_sum = head.scale.new_zeros(head.shard.width) if self.needed[2] else None

        def run_chunk(chunk: slice) -> tuple[Outputs, Outputs, Outputs]:
            term, part = self.inner.pick(chunk, self.plan.chunk), block.rows(chunk)
            own = replace(head.pick(chunk), source=part.hidden, sequence_parallel=False)
            differentiable, others, state = term.forward(own, part)
            upstream = upstream_of(differentiable, chunk)
            into = LinearGradients(own, self.needed, weight_sum, chunk.start > 0, bias_sum)
            term.backward(state, upstream, into, fresh=True, last=True)
            if hidden_grad is not None:
                hidden_grad[chunk] = into.hidden_gradient()
            return differentiable, others, upstream

        chunks = [run_chunk(chunk) for chunk in spans(head.tokens, self.plan.chunk_rows)]
        joined = [
            tuple(
                None if parts[0] is None else torch.cat(parts) for parts in zip(*group, strict=True)
            )
            for group in zip(*chunks, strict=True)
        ]
        return joined, FinishedGradient(hidden_grad, weight_sum, bias_sum, head.scale.new_ones(()))

    def _expect(self, results: Outputs, chunk: slice) -> Outputs:
        rows, weights = within(self.rows, chunk), self.forecast.weights
        # This small graph is private, so checkpointing and offloading must not see it.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same):
            leaves = tuple(None if x is None else x.detach().requires_grad_() for x in results)
            losses = self.forecast.loss_of(leaves, rows)
            losses.backward(torch.ones_like(losses) if weights is None else weights[rows])
        return tuple(None if leaf is None else leaf.grad for leaf in leaves)

    def _factor(self, upstream: Outputs, expected: Outputs) -> Tensor | None:
        """upstream / expected, or None if there is no such factor."""
        if [x is None for x in upstream] != [x is None for x in expected]:
            return None
        real, guess = (
            torch.cat([x.reshape(len(x), -1) for x in side if x is not None], 1).double()
            for side in (upstream, expected)
        )
        over = 1 if self.forecast.weights is None else (0, 1)
        norm = guess.square().sum(over)
        factor = ((real * guess).sum(over) / norm).masked_fill(norm == 0, 0)
        on_miss = self.forecast.on_miss
        # NaN compares false, so an overflow passes through the factor and is no miss.
        if on_miss is not None and ((real - factor * guess).abs() > _TOLERANCE * real.abs()).any():
            on_miss()
            return None
        return factor


def _same(tensor: Tensor) -> Tensor:
    return tensor
