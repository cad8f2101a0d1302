"""The one autograd function. It runs a call's terms, and sums their gradients in one place."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron_xent._backward.gradient import DenseGradients
from megatron_xent._backward.linear import LinearGradients
from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.head import Head
from megatron_xent._call.plan import MIB
from megatron_xent._engine.saved import restore, save
from megatron_xent._terms import Outputs, Term
from megatron_xent.kernels.blocks import Block

Run = tuple[Term, Outputs, Outputs, Any]  # a term, and what its forward returned


def differentiate(
    head: Head, run_terms: Callable[[Block], list[Run]], checks: ValueChecks
) -> list[Outputs]:
    sizes: list[int] = []
    flat = iter(_Terms.apply(*head.inputs, head, run_terms, checks, sizes))
    return [tuple(next(flat) for _ in range(size)) for size in sizes]


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        run_terms: Callable[[Block], list[Run]],
        checks: ValueChecks,
        sizes: list[int],
    ) -> Outputs:
        with torch.cuda.device_of(source), _without_autocast(source), _BudgetAdvice(head):
            runs = run_terms(head.block())
        outputs: list[Tensor | None] = []
        ctx.spans = []
        for _, differentiable, others, _ in runs:
            ctx.spans.append(slice(len(outputs), len(outputs) + len(differentiable)))
            outputs += [*differentiable, *others]
            sizes.append(len(differentiable) + len(others))
        ctx.mark_non_differentiable(*(x for run in runs for x in run[2] if x is not None))
        ctx.set_materialize_grads(False)
        ctx.checks, ctx.spent = checks, set()
        if any(ctx.needs_input_grad):
            save(ctx, (head, *((term, state) for term, _, _, state in runs)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Outputs:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True: megatron_xent has no second derivatives")
        head, *runs = restore(ctx)
        if head.main_grad is not None and not head.main_grad.is_accumulated_now():
            head = replace(head, main_grad=None)
        reached = [
            index
            for index, span in enumerate(ctx.spans)
            if any(gradient is not None for gradient in upstream[span])
        ]
        with _without_autocast(head.source), _BudgetAdvice(head, head.main_grad is not None):
            into: DenseGradients | LinearGradients
            if head.weight is None:
                into = DenseGradients(head, ctx.checks.raise_if_flagged)
            else:
                needed, verify = ctx.needs_input_grad[:3], ctx.checks.raise_if_flagged
                main_grad = head.main_grad and head.main_grad.buffer
                into = LinearGradients(head, needed, main_grad, main_grad is not None, None, verify)
            for index in reached:
                (term, state), fresh = runs[index], index not in ctx.spent
                ctx.spent.add(index)
                gradients = upstream[ctx.spans[index]]
                term.backward(state, gradients, into, fresh=fresh, last=index == reached[-1])
            return *into.finish(), None, None, None, None


@dataclass(frozen=True)
class _BudgetAdvice:
    """Adds to an out-of-memory error how to make the head need less."""

    head: Head
    writes_main_grad: bool = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, torch.OutOfMemoryError) or self.head.weight is None:
            return
        advice = (
            f"megatron_xent may hold up to memory_budget={self.head.budget} bytes here "
            f"(--fused-lm-head-budget-mb {self.head.budget // MIB}). Lower it: it changes speed, "
            "and no token's result."
        )
        if self.writes_main_grad:
            advice += " main_grad may hold a part of this gradient, so zero it before a retry."
        error.args = (f"{error}\n{advice}",)


def _without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Its casts are already made."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
