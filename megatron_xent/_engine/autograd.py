"""Runs a call's terms in one autograd node, and sums their gradients in one place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_xent._backward.dense import DenseGradients
from megatron_xent._backward.linear import LinearGradients
from megatron_xent._engine.freed import check_still_there
from megatron_xent._engine.running import Running
from megatron_xent._engine.saved import save, with_tensors, without_tensors
from megatron_xent._engine.stream import streams
from megatron_xent._inputs.checks import Checks
from megatron_xent._inputs.tensor_kinds import readable
from megatron_xent._plan.head import Head
from megatron_xent._terms import Term
from megatron_xent._torch_private import applier_of
from megatron_xent.kernels.tables import Results

_FIELDS = len(Results._fields)
_UPSTREAM = "the upstream gradient"


def differentiate(head: Head, terms: tuple[Term, ...], checks: Checks) -> list[Results]:
    return _by_term(_apply_terms(head.source, head.weight, head.bias, head, terms, checks))


def suspend(ctx: Any, checks: Checks, tensors: list[Any]) -> None:
    """End a forward that has a backward."""
    ctx.set_materialize_grads(False)
    ctx.checks, ctx.spent = checks, set()
    save(ctx, tensors)


def resume(
    ctx: Any,
    head: Head,
    terms: Sequence[Term],
    given: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> tuple[Head, list[Tensor | None]]:
    """Begin a backward: the head and the upstream gradients, fit for kernels.

    `given` are the first of the saved tensors, which include all that the caller holds too.
    """
    refuse_second_derivatives()
    usable = [x if x is None else readable(_UPSTREAM, x) for x in upstream]
    check_still_there(head, terms, given, ctx.samples, not ctx.spent)
    if head.main_grad is not None and not head.main_grad.is_accumulated_now(head.sequence_parallel):
        head = head._replace(main_grad=None)
    return head, usable


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("megatron_xent has no second derivatives: drop create_graph=True")


def new_collector(
    head: Head,
    checks: Checks,
    *,
    is_finished: bool = False,
) -> DenseGradients | LinearGradients:
    if head.weight is None:
        checks.raise_if_flagged()
        return DenseGradients(head)
    main_grad = None if head.main_grad is None else head.main_grad.writable_buffer()
    return LinearGradients(
        head, main_grad, main_grad is not None, checks=checks, is_finished=is_finished
    )


def _by_term(flat: Sequence[Tensor | None]) -> list[Results]:
    return [Results(*flat[start : start + _FIELDS]) for start in range(0, len(flat), _FIELDS)]


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        terms: tuple[Term, ...],
        checks: Checks,
    ) -> tuple[Tensor | None, ...]:
        with Running(head):
            block = head.block()
            results, states = zip(*[term.forward(head, block) for term in terms], strict=True)
        if any(head.needed):
            tensors: list[Tensor] = []
            ctx.template = without_tensors((head, terms, states), tensors, {})
            suspend(ctx, checks, tensors)
        return sum(results, ())

    @staticmethod
    @torch.compiler.disable  # or compiled autograd would trace it
    def backward(ctx: Any, *flat: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # which a checkpoint lets us unpack only once
        head, terms, states = with_tensors(ctx.template, saved)
        head, usable = resume(ctx, head, terms, saved, flat)
        upstreams = _by_term(usable)
        reached = [i for i, own in enumerate(upstreams) if any([x is not None for x in own])]
        with Running(head, is_backward=True):
            # Only a lone term streams.
            into = new_collector(head, ctx.checks, is_finished=streams(terms[0]))
            for index in reached:
                fresh, last = index not in ctx.spent, index == reached[-1]
                ctx.spent.add(index)
                terms[index].backward(states[index], upstreams[index], into, fresh, last)
            return *into.finish(), None, None, None


_apply_terms = applier_of(_Terms)
