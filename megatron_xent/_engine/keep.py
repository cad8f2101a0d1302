"""The plain call, from top to bottom: one softmax, with all that backward needs within the budget.

Forward is one GEMM, which keeps the exponentials E. Backward turns E into the logits' gradient G by
writing one entry a row, and takes two more GEMMs. docs/design.md has the same six steps in plain
torch. Calls that skip tokens, outgrow the budget or have other terms go through `run.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_xent._backward.gradient import InputGradients, new_slab, unpadded
from megatron_xent._backward.products import WeightProduct, add_hidden_product
from megatron_xent._engine.announcing import announce
from megatron_xent._engine.autograd import new_collector, resume, suspend
from megatron_xent._engine.running import Running
from megatron_xent._engine.skip import may_skip, skips
from megatron_xent._inputs.checks import Checks
from megatron_xent._inputs.tokens import Tokens, times_shares
from megatron_xent._plan.budget import Sizes
from megatron_xent._plan.fp8_offer import fp8_offer
from megatron_xent._plan.head import Head
from megatron_xent._terms.softmax import (
    Kept,
    SoftmaxTerm,
    combine_ranks,
    new_summary,
    plan_softmax,
    settled,
    softmax_sizes,
)
from megatron_xent._torch_private import applier_of
from megatron_xent.kernels.interface import Correction, SoftmaxRows
from megatron_xent.kernels.sparse import Sample
from megatron_xent.kernels.tables import Coefficient, Results, Wanted, keeps_logits

# A call that then skips has allocated a slab in vain. Beyond this many kept logits that would be
# large, and the wait for the census is only a small part of the call.
_MOST_LOGITS_FOR_AN_EARLY_START = 1 << 29
_HEAD_TENSORS = Head._fields.index("scale") + 1
_SOFTMAX_RESULTS = Results._fields.index("argmax") + 1


def keep(head: Head, tokens: Tokens, wanted: Wanted, reduction: str = "none") -> Results | None:
    """The softmax's results, with its loss reduced. None unless the call is plain."""
    sizes, rows = softmax_sizes(head, wanted), head.tokens
    fits = rows <= sizes.most_rows or not sizes.kept_columns
    if not (rows and fits) or wanted.shard_max:
        return None
    offer = fp8_offer(head)
    plan = None if offer is None else plan_softmax(head, wanted, fp8=offer)
    if plan is not None and plan.is_fp8:
        return None
    tokens.send_checks()
    # Waiting for the census drains the stream, and the GPU would idle until the GEMM is launched.
    # So the GEMM starts first. Its kernels return at once if the census says that the call skips.
    starts_early = (
        may_skip(head, tokens)
        and not (tokens.read_back.is_read or head.sequence_parallel)
        and rows * sizes.kept_columns <= _MOST_LOGITS_FOR_AN_EARLY_START
    )
    if not starts_early and skips(head, tokens):
        return None
    forward = partial(_forward, head, tokens, wanted, reduction, sizes, starts_early)
    trains = any(head.needed)
    results = _apply(head.source, head.weight, head.bias, forward) if trains else forward(None)
    if results is None:
        return None
    if plan is not None or tokens.on_plan is not None or head.samples:
        announce(head, tokens, plan or plan_softmax(head, wanted))
    if not trains:
        tokens.raise_without_backward()
    return Results(*results)


def _forward(
    head: Head,
    tokens: Tokens,
    wanted: Wanted,
    reduction: str,
    sizes: Sizes,
    starts_early: bool,
    ctx: Any,
) -> tuple[Tensor | None, ...] | None:
    """None if the census, once it is read, says that the call skips tokens."""
    kernels, labels = head.kernels, tokens.labels
    with Running(head):
        block = head.block()
        rows, columns = block.shape
        census = tokens.census if starts_early else None

        # 1 to 3. Anchor each row, take the GEMM, whose epilogue writes E, and merge its tiles.
        kept: Kept = None
        if rows > sizes.most_rows or not columns:  # no E stays, so the tokens can go in chunks
            term = SoftmaxTerm(plan_softmax(head, wanted), labels, wanted)
            summary, kept = term.summarize(head, block, census)
        else:
            summary, exponentials, sample = new_summary(block), None, None
            if sizes.kept_columns or head.samples:
                kept = new_slab(head, rows, columns, has_tops=sizes.demand.has_tops)
                exponentials = unpadded(kept, rows, columns)
            if head.samples:
                kept = sample = Sample.allocate(head.scale, head.samples)
            kernels.summarize(
                block, labels, None, wanted, summary, exponentials, census=census, sample=sample
            )
        if starts_early and skips(head, tokens):
            return None

        # 4. Combine the ranks' sums into each token's results, and reduce the loss.
        softmax, results = combine_ranks(head, summary, labels, wanted)
        outputs, weights, factor = results[:_SOFTMAX_RESULTS], None, None
        if reduction != "none":
            assert results.loss is not None
            weights, factor = tokens.weights, tokens.factor(reduction)
            outputs = (kernels.weighted_sum(results.loss, weights, factor),)
        if ctx is not None:
            parts = settled(head, summary, softmax, kept) if isinstance(kept, Sample) else [kept]
            tensors = [*head[:_HEAD_TENSORS], labels, weights, factor, summary, softmax, *parts]
            suspend(ctx, tokens.checks, tensors)
            ctx.rest_of_head, ctx.wanted = head[_HEAD_TENSORS:], wanted
    return outputs


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        forward: Callable[[Any], Any],
    ) -> Any:
        return forward(ctx)

    @staticmethod
    @torch.compiler.disable  # or compiled autograd would trace it
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.wanted
        head = Head(*saved[:_HEAD_TENSORS], *ctx.rest_of_head)
        labels, weights, factor, summary, softmax, *kept = saved[_HEAD_TENSORS:]
        state = SoftmaxRows(summary, softmax, kept[0] if len(kept) == 1 else Sample(*kept))
        head, usable = resume(ctx, head, (), saved[:_HEAD_TENSORS], given)
        upstream, fresh = Results(*usable), not ctx.spent
        ctx.spent.add(0)
        if weights is not None and upstream.loss is not None:
            upstream, factor = Results(times_shares(upstream.loss, weights, factor)), None
        with Running(head, is_backward=True):
            is_plain = upstream.entropy is None and not wanted.total  # G is E but for the labels
            is_plain &= not keeps_logits(head.precision.slab, head.softcap, wanted)
            if fresh and is_plain and isinstance(state.kept, Tensor) and _is_alone(head):
                return *_backward(head, state, labels, wanted, upstream, factor, ctx.checks), None
            # Any other G is made slab by slab, and its products go where the head says.
            into = new_collector(head, ctx.checks)
            term = SoftmaxTerm(plan_softmax(head, wanted), labels, wanted)
            term.backward(state, upstream, into, fresh, last=True, factor=factor)
            return *into.finish(), None


_apply = applier_of(_Keep)


def _backward(
    head: Head,
    state: SoftmaxRows,
    labels: Tensor,
    wanted: Wanted,
    upstream: Results,
    factor: Tensor | None,
    checks: Checks,
) -> InputGradients:
    kernels, hidden, weight = head.kernels, head.source, head.weight
    assert weight is not None and isinstance(state.kept, Tensor)
    rows, (columns, depth) = labels.shape[0], weight.shape

    # 5. The logits' gradient is scale * G, where G is E with one more entry a row, at the label.
    # `data`, so that overwriting E doesn't make autograd refuse a second backward.
    gradient = unpadded(state.kept.data, rows, columns)
    coefficients = kernels.coefficients(
        rows=SoftmaxRows(state.summary, state.softmax, gradient),
        labels=labels,
        scale=head.scale,
        softcap=head.softcap,
        first_id=0,
        vocab_size=columns,
        wanted=wanted,
        upstream=upstream,
        largest_slot=None,
        defers_scale=True,
        factor=factor,
    )
    scale, residual = coefficients[Coefficient.SCALE], coefficients[Coefficient.RESIDUAL]

    # 6. dX = scale * (G W) and dW = G' (scale * X). One launch applies the scale to both.
    product = scale.new_empty(rows, depth)
    add_hidden_product(product, gradient, weight, add=False, short=head.has_large_offset())
    hidden_grad, scaled = hidden.new_empty(rows, depth), gradient.new_empty(rows, depth)
    correction = Correction(residual, weight, labels, first_id=0)
    kernels.scale_rows(product, scale, hidden_grad, correction, second=(hidden, scaled))
    del product
    checks.raise_if_flagged()
    weight_grad = weight.new_empty(columns, depth)
    WeightProduct(weight_grad, gradient, scaled, add=False).run()
    return hidden_grad, weight_grad, None


def _is_alone(head: Head) -> bool:
    """Whether the gradients are dX and dW, and need no other rank, `main_grad` or padding."""
    shard = head.shard
    is_whole = shard.ranks == 1 and shard.columns == shard.width
    return is_whole and head.needed == (True, True, False) and head.main_grad is None
