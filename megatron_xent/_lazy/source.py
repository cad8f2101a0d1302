"""The product behind some lazy logits, and how a view of it becomes `LinearLogits` again."""

import dataclasses
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_xent._inputs.logits import (
    LinearLogits,
    Origin,
    autocast_of,
    operands_of,
    shard_of,
    token_shape,
)
from megatron_xent._lazy.token_view import TokenView
from megatron_xent._lazy.values import OnEveryRank


class Owner(Protocol):
    """The model's call that made the logits."""

    def meet(self, logits: Tensor) -> None:
        """Called on each rank before a loss starts its collectives."""

    def answer(self, logits: Tensor, operation: str, operands: tuple) -> Any:
        """The result of an operation that would otherwise be refused, or NotImplemented."""


class Source:
    """Shared by all the lazy logits that are derived from one product."""

    def __init__(
        self, linear: LinearLogits, owner: Owner | None = None, masked: Tensor | None = None
    ) -> None:
        """`masked` marks the tokens for which no gradient is expected."""
        if isinstance(linear.temperature, Tensor):  # a schedule may update it in place
            linear = dataclasses.replace(linear, temperature=linear.temperature.clone())
        self.linear, self.owner, self.masked = linear, owner, masked
        self.shape, self.device = token_shape(linear), linear.hidden.device
        self.autocast = autocast_of(linear)
        self.made: list[weakref.ref] | None = None  # all its lazy logits, if the owner asks
        self._gathered: dict[bool, Tensor] = {}  # with and without a gradient

    def describe(
        self, view: TokenView, temperature: float, softcap: float | None, trains: bool
    ) -> LinearLogits:
        """The tokens of `view`, in its shape. `temperature` goes beside one that is a tensor."""
        linear, shape, span = self.linear, tuple(view.layout.shape[:-1]), view.span()
        is_whole = span == slice(0, torch.Size(self.shape).numel())
        rows = view.places(self.device).flatten() if span is None else span

        def pick(values: Tensor, *trailing: int) -> Tensor:
            flat = values.reshape(-1, *trailing)
            picked = flat[rows] if isinstance(rows, slice) else flat.index_select(0, rows)
            return picked.view(*shape, *trailing) if shape or trailing else picked[0]

        changes: dict[str, Any] = {"temperature": temperature, "softcap": softcap}
        if isinstance(each := linear.temperature, Tensor):
            each = each.to(self.device, torch.float64).expand(self.shape)
            changes["temperature"] = pick(each) * temperature
        hidden, group = linear.hidden, linear.group
        is_sliced = linear.sequence_parallel and group is not None and group.size() > 1
        with torch.set_grad_enabled(trains and torch.is_grad_enabled()):
            if is_sliced and not is_whole:
                hidden = self._all_hidden_states()
                changes["reduce_hidden_grad"] = False  # the gather's backward sums it
            if not (is_whole and (is_sliced or hidden.shape[:-1] == shape)):
                changes |= {"sequence_parallel": False, "hidden": pick(hidden, hidden.shape[-1])}
            masked = None if self.masked is None else pick(self.masked)
            origin = Origin(shape, self.autocast, masked)
            return dataclasses.replace(linear, **changes, _origin=origin)

    def trains(self) -> bool:
        operands = operands_of(self.linear).values()
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)

    def _all_hidden_states(self) -> Tensor:
        """Gathered once, since packed sequences are scored one by one."""
        linear, trains = self.linear, torch.is_grad_enabled()
        if trains not in self._gathered:
            self._gathered[trains] = OnEveryRank.apply(linear.hidden, shard_of(linear), True)
        return self._gathered[trains]
