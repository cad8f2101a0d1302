"""The one autograd function. It runs a call's terms, and sums their gradients in one place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import is_dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_xent._blocks import Block
from megatron_xent._gradients import DenseGradients, Gradients, LinearGradients
from megatron_xent._head import Head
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
        with _on_device_of(source):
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
            _save(ctx, (head, terms, tuple(states)))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> Outputs:
        ctx.checks.raise_if_flagged()
        head, terms, states = _restore(ctx)
        reached = [
            index
            for index, span in enumerate(ctx.spans)
            if any(gradient is not None for gradient in upstream[span])
        ]
        with _on_device_of(head.source):
            collector = DenseGradients if head.weight is None else LinearGradients
            into = collector(head, ctx.needs_input_grad[:3])
            for index in reached:
                fresh, last = index not in ctx.spent, index == reached[-1]
                ctx.spent.add(index)
                gradients = upstream[ctx.spans[index]]
                terms[index].backward(states[index], gradients, into, fresh=fresh, last=last)
            return *into.finish(), None, None, None, None


@contextmanager
def _on_device_of(tensor: Tensor) -> Iterator[None]:
    """Triton launches on the current device, and the casts for autocast are already made."""
    with torch.cuda.device_of(tensor), torch.autocast(tensor.device.type, enabled=False):
        yield


class _Saved(int):
    """A place in `ctx.saved_tensors`."""


def _save(ctx: Any, state: object) -> None:
    """Hand every tensor in `state` to autograd, which frees it and notices writes to it."""
    tensors: list[Tensor] = []

    def put(leaf: object) -> object:
        if not isinstance(leaf, Tensor) or leaf.is_inference():
            return leaf
        tensors.append(leaf)
        return _Saved(len(tensors) - 1)

    ctx.state = _map_leaves(put, state)
    ctx.save_for_backward(*tensors)


def _restore(ctx: Any) -> Any:
    tensors = ctx.saved_tensors
    return _map_leaves(lambda leaf: tensors[leaf] if isinstance(leaf, _Saved) else leaf, ctx.state)


def _map_leaves(function: Callable[[object], object], tree: object) -> Any:
    if isinstance(tree, tuple):
        return tuple(_map_leaves(function, item) for item in tree)
    if not is_dataclass(tree):
        return function(tree)
    mapped = copy(tree)
    vars(mapped).update({key: _map_leaves(function, item) for key, item in vars(tree).items()})
    return mapped
