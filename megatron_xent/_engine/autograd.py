"""The one autograd function. It runs a call's terms, and sums their gradients in one place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_xent._backward.dense import DenseGradients
from megatron_xent._backward.linear import LinearGradients
from megatron_xent._engine.freed import check_still_there
from megatron_xent._engine.running import Running
from megatron_xent._engine.saved import restore, save
from megatron_xent._engine.stream import streams
from megatron_xent._inputs.checks import Checks
from megatron_xent._inputs.tensor_kinds import readable
from megatron_xent._plan.head import Head
from megatron_xent._terms import Term
from megatron_xent.kernels.tables import Results

_FIELDS = len(Results._fields)
_UPSTREAM = "the upstream gradient"


def differentiate(head: Head, terms: tuple[Term, ...], checks: Checks) -> list[Results]:
    return _by_term(_Terms.apply(head.source, head.weight, head.bias, head, terms, checks))


def _by_term(flat: Sequence[Tensor | None]) -> list[Results]:
    return [Results(*flat[start : start + _FIELDS]) for start in range(0, len(flat), _FIELDS)]


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, weight: Tensor | None, bias: Tensor | None,
        head: Head, terms: tuple[Term, ...], checks: Checks,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        with Running(head):
            block = head.block()
            results, states = zip(*[term.forward(head, block) for term in terms], strict=True)
        ctx.set_materialize_grads(False)
        ctx.checks, ctx.spent = checks, set()
        if any(head.needed):
            save(ctx, (head, terms, states))
        return sum(results, ())

    @staticmethod
    def backward(ctx: Any, *flat: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("megatron_xent has no second derivatives: drop create_graph=True")
        upstreams = _by_term([x if x is None else readable(_UPSTREAM, x) for x in flat])
        (head, terms, states), saved = restore(ctx)
        check_still_there(head, terms, saved, ctx.samples, not ctx.spent)
        if head.main_grad is not None and not head.main_grad.is_accumulated_now(
            head.sequence_parallel
        ):
            head = head._replace(main_grad=None)
        main_grad = head.main_grad and head.main_grad.writable_buffer()
        reached = [i for i, own in enumerate(upstreams) if any([x is not None for x in own])]
        with Running(head, main_grad is not None):
            into: DenseGradients | LinearGradients
            if head.weight is None:
                ctx.checks.raise_if_flagged()
                into = DenseGradients(head)
            else:
                into = LinearGradients(
                    head, main_grad, main_grad is not None, checks=ctx.checks,
                    is_finished=streams(terms[0]),  # only a lone term streams
                )  # fmt: skip
            for index in reached:
                fresh, last = index not in ctx.spent, index == reached[-1]
                ctx.spent.add(index)
                terms[index].backward(states[index], upstreams[index], into, fresh, last)
            return *into.finish(), None, None, None
