"""Blocks of this rank's logits: some tokens by some columns, to be computed or in memory."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

Rows = slice | Tensor
_PRIME = 1_000_003  # a stride that meets every sequence of a batch


def scattered_rows(count: int, among: int | Tensor, device: torch.device) -> Tensor:
    """A sample of so many rows. None repeats until all have been taken."""
    return torch.arange(0, count * _PRIME, _PRIME, device=device) % among


def within(outer: Rows | None, inner: Rows) -> Rows:
    """Rows `inner` of the rows `outer`, where None is all."""
    if not isinstance(outer, slice):
        return inner if outer is None else outer[inner]
    if isinstance(inner, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    return inner + outer.start


def as_rows(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """[..., V] as a matrix, without a copy: a view, and which of its rows are meant if not all."""
    if tensor.dim() == 2:
        return tensor, None
    leading = [
        pair for pair in zip(tensor.shape[:-1], tensor.stride(), strict=False) if pair[0] != 1
    ]
    is_even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(leading))
    if is_even or not tensor.numel():
        return tensor.reshape(-1, tensor.shape[-1]), None
    step = math.gcd(*(stride for _, stride in leading))
    order = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for size, stride in leading:
        order = order[..., None] + torch.arange(size, device=tensor.device) * (stride // step)
    rows = sum((size - 1) * stride for size, stride in leading) // step + 1
    return tensor.as_strided((rows, tensor.shape[-1]), (step, tensor.stride(-1))), order.view(-1)


def take_rows(matrix: Tensor, order: Tensor | None, rows: Rows) -> tuple[Tensor, Tensor | None]:
    """Some rows of what `as_rows` returned, in the same form."""
    if order is not None:
        return matrix, order[rows]
    return (matrix[rows], None) if isinstance(rows, slice) else (matrix, rows)


def _is_all(part: Rows, length: int) -> bool:
    return isinstance(part, slice) and part.start == 0 and part.stop == length


class Product(NamedTuple):
    """Logits still to be computed: softcap(hidden @ weight.T + bias) * scale."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: Tensor  # 1 / temperature, per row
    softcap: float | None
    first_id: int  # the global id of column 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.hidden.shape[0], self.weight.shape[0]

    def rows(self, rows: Rows) -> "Product":
        if _is_all(rows, self.shape[0]):
            return self
        return self._replace(hidden=self.hidden[rows], scale=self.scale[rows])

    def columns(self, columns: slice) -> "Product":
        if _is_all(columns, self.shape[1]):
            return self
        bias = None if self.bias is None else self.bias[columns]
        first_id = self.first_id + columns.start
        return self._replace(weight=self.weight[columns], bias=bias, first_id=first_id)

    def stored_as(self, values: Tensor) -> "Values":
        return Values(values, self.scale, self.softcap, self.first_id)


class Values(NamedTuple):
    """Logits in memory: softcap(values) * scale, or log(values) if they are probabilities."""

    values: Tensor
    scale: Tensor
    softcap: float | None
    first_id: int
    are_probabilities: bool = False
    order: Tensor | None = None  # which rows of `values` these are, unless all in order

    @property
    def shape(self) -> tuple[int, int]:
        return self.scale.shape[0], self.values.shape[1]

    def rows(self, rows: Rows) -> "Values":
        if _is_all(rows, self.shape[0]):
            return self
        values, order = take_rows(self.values, self.order, rows)
        return self._replace(values=values, order=order, scale=self.scale[rows])

    def columns(self, columns: slice) -> "Values":
        if _is_all(columns, self.shape[1]):
            return self
        first_id = self.first_id + columns.start
        return self._replace(values=self.values[:, columns], first_id=first_id)


Block = Product | Values
