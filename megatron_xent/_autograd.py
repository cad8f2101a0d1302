"""The one autograd function. It runs a call's terms, and sums their gradients in one place."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_xent._blocks import Block
from megatron_xent._gradients import DenseGradients, Gradients, LinearGradients, probe_offset
from megatron_xent._head import Head
from megatron_xent._saved import restore, save
from megatron_xent._value_checks import ValueChecks

Outputs = tuple[Tensor | None, ...]


class Term(Protocol):
    """A frozen dataclass that computes some per-token results of the logits."""

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, Any]:
        """Differentiable results, other results, and a dataclass of state for backward."""

    def backward(
        self, state: Any, upstream: Outputs, into: Gradients, *, fresh: bool, last: bool
    ) -> None:
        """`fresh` is False once an earlier backward has overwritten what forward kept."""


def evaluate(head: Head, terms: Sequence[Term], checks: ValueChecks) -> list[Outputs]:
    """Each term's results, the differentiable ones first."""
    sizes: list[int] = []
    if head.weight is not None and head.source.requires_grad and torch.is_grad_enabled():
        head = replace(head, has_large_offset=checks.ask(probe_offset(head)))
    checks.send(head.source)
    flat = iter(_Evaluate.apply(*head.inputs, head, tuple(terms), checks, sizes))
    if not head.needs_gradient:
        checks.raise_if_flagged()
    return [tuple(next(flat) for _ in range(size)) for size in sizes]


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        terms: tuple[Term, ...],
        checks: ValueChecks,
        sizes: list[int],
    ) -> Outputs:
        outputs: list[Tensor | None] = []
        constants: list[Tensor] = []
        states, ctx.spans = [], []
        with torch.cuda.device_of(source), _without_autocast(source):
            block = head.block()
            for term in terms:
                differentiable, others, state = term.forward(head, block)
                ctx.spans.append(slice(len(outputs), len(outputs) + len(differentiable)))
                outputs += [*differentiable, *others]
                constants += [tensor for tensor in others if tensor is not None]
                sizes.append(len(differentiable) + len(others))
                states.append(state)
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        ctx.checks, ctx.spent = checks, set()
        if any(ctx.needs_input_grad):
            save(ctx, (head, terms, tuple(states)))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> Outputs:
        ctx.checks.raise_if_flagged()
        head, terms, states = restore(ctx)
        reached = [
            index
            for index, span in enumerate(ctx.spans)
            if any(gradient is not None for gradient in upstream[span])
        ]
        with _without_autocast(head.source):
            collector = DenseGradients if head.weight is None else LinearGradients
            into = collector(head, ctx.needs_input_grad[:3])
            for index in reached:
                fresh, last = index not in ctx.spent, index == reached[-1]
                ctx.spent.add(index)
                gradients = upstream[ctx.spans[index]]
                terms[index].backward(states[index], gradients, into, fresh=fresh, last=last)
            return *into.finish(), None, None, None, None


def _without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Its casts are already made."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
