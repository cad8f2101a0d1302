"""The stream schedule: three GEMMs in bounded memory, by running backward during forward.

Each chunk of tokens is differentiated at once, with the upstream gradient that is expected.
Backward then only scales the sums by the factor that the real upstream gradient differs by.
If no one factor does, it streams again with the real gradient.

dX is summed over ranks only in backward, so it crosses the wire once, even after a miss.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, FinishedGradient, Last
from megatron_xent._backward.linear import LinearGradients
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._plan.streaming import StreamPlan
from megatron_xent._terms import GemmTerm
from megatron_xent.kernels.blocks import Block, Product
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.tables import Census, Results

_TOLERANCE = 4e-6  # a few fp32 roundings between the mask and the gradient that arrives


class Forecast(NamedTuple):
    """What is known in forward about the gradient that will reach a term's results."""

    field: str  # of `Results`: the one that gets a gradient
    weights: Tensor | None = None  # that gradient, up to one factor
    on_miss: Callable[[], None] | None = None  # given if the weights are only a guess


class Guess(NamedTuple):
    """An upstream gradient that is likely, up to one factor, but not promised."""

    weights: Tensor
    on_miss: Callable[[], None]


def loss_forecast(
    plan: Plan, tokens: Tokens, reduction: str, guess: Guess | None = None
) -> Forecast | None:
    """For a term whose `loss` is reduced. None if everything is kept, so that nothing streams."""
    if not plan.recomputes:
        return None
    return Forecast("loss", *(guess or (tokens.upstream(reduction), None)))


class StreamState(NamedTuple):
    sums: FinishedGradient
    expected: Tensor  # the upstream gradient that `sums` were made with
    assumed_no_offset: bool


class Stream(NamedTuple):
    """Without `forecast.weights` only dX is formed, and each token may have its own factor."""

    inner: GemmTerm
    plan: StreamPlan
    forecast: Forecast
    ignored: Tensor  # what arrives for these tokens has no effect, even if it is NaN
    rows: Tensor | None  # which of the forecast's tokens `inner` covers, if not all

    def forward(self, head: Head, block: Block) -> tuple[Results, StreamState]:
        assert isinstance(block, Product)
        # Whether W has a large offset is not on the host yet. That is rare, so forward assumes
        # not, and backward streams again if it was wrong.
        assumes = head.census is not None and not head.census.is_read
        if assumes:
            head = head._replace(census=None)
        like = head.scale if sums_over_ranks(head) else block.hidden
        sums = FinishedGradient(
            like.new_empty(block.hidden.shape) if head.needed[0] else None,
            head.scale.new_empty(block.weight.shape) if head.needed[1] else None,
            head.scale.new_zeros(head.shard.width) if head.needed[2] else None,
            head.scale.new_ones(()),
        )
        if (expected := self.forecast.weights) is None:
            expected = torch.ones_like(head.scale)
        elif self.rows is not None:
            expected = expected[self.rows]
        expected = expected.to(head.scale.dtype)
        upstream = Results(**{self.forecast.field: expected})
        results = Results.joined(self._run_chunks(head, block, upstream, sums))
        # FP8 takes the offset out of W in any case.
        return results, StreamState(sums, expected, assumes and not self.plan.chunk.is_fp8)

    def backward(
        self, state: StreamState, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        head = into.head
        given = getattr(upstream, self.forecast.field)
        if fresh and given is not None and sum([x is not None for x in upstream]) == 1:
            factor, misses = self._factor(given, state.expected)
            if not (misses or (state.assumed_no_offset and _any_large_offset(head))):
                scaled = state.sums._replace(factor=factor.to(head.scale.dtype))
                return into.add_finished(scaled, last)
            if self.forecast.on_miss is not None:
                self.forecast.on_miss()

        # `data`, so that writing to them doesn't make autograd refuse another backward.
        hidden, weight, bias = (None if x is None else x.data for x in state.sums[:3])
        sums = FinishedGradient(hidden, weight, bias, state.sums.factor)
        if bias is not None:
            bias.zero_()
        self._run_chunks(head, into.block(), upstream, sums)
        into.add_finished(sums, last)

    def _run_chunks(
        self,
        head: Head,
        block: Block,
        upstream: Results,
        sums: FinishedGradient,
    ) -> list[Results]:
        """Forward and backward of each chunk in turn, into `sums`."""

        def run(chunk: slice) -> Results:  # a function, so that its slab is freed before the next
            term, part = self.inner.pick(chunk, self.plan.chunk), block.rows(chunk)
            assert isinstance(part, Product)
            own = head._replace(source=part.hidden, scale=part.scale, sequence_parallel=False)
            results, state = term.forward(own, part)
            into = LinearGradients(own, sums.weight, chunk.start > 0, sums.bias)
            # `last` would send dX.
            term.backward(state, upstream.pick(chunk), into, fresh=True, last=False)
            if sums.hidden is not None:
                sums.hidden[chunk] = into.take_own_hidden_gradient()
            return results

        return [*map(run, spans(head.tokens, self.plan.chunk_rows))]

    def _factor(self, upstream: Tensor, expected: Tensor) -> tuple[Tensor, bool]:
        """upstream / expected by least squares, and whether that leaves a guess's tokens wrong."""
        both = torch.stack([upstream.double(), expected.double()]).masked_fill_(self.ignored, 0)
        real, guess = both
        if self.forecast.weights is None:
            return real, False
        overlap, norm = (both * guess).sum(1)
        factor = (overlap / norm).masked_fill_(norm == 0, 0)
        if self.forecast.on_miss is None:
            return factor, False
        # NaN compares false, so an overflow passes through the factor and is no miss.
        differs = real.addcmul(factor, guess, value=-1).abs() > _TOLERANCE * real.abs()
        return factor, bool(differs.any())


def streams(term: object) -> bool:
    """Whether this term, or the one that it wraps, is a `Stream`."""
    return isinstance(term, Stream) or (hasattr(term, "inner") and streams(term.inner))


def sums_over_ranks(head: Head) -> bool:
    return head.shard.ranks > 1 and head.plan.reduce_hidden_grad and head.needed[0]


def _any_large_offset(head: Head) -> bool:
    """On any rank, since all of them must stream again."""
    assert head.census is not None
    return any(numbers[Census.LARGE_OFFSET] for numbers in head.census.by_rank())
