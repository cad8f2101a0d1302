"""What the back ends work on: blocks of this rank's logits, and tables of per-row numbers.

A table is [fields, rows]. Its fields are named by the integer enums below.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise

import torch
from torch import Tensor

LOG2E = math.log2(math.e)
LN2 = math.log(2)

# Labels below zero. A row without a label still counts; a bad row gives NaN.
NO_LABEL, IGNORED, BAD = -1, -2, -3

# Slabs of the vocabulary start at multiples of this, so that no tile straddles two.
SLAB_STEP = 256

# The row scale is kept large enough that a slot is at most this many times the rest of its row.
SLOT_RANGE = 2.0**30

# How far an exponential's log2 may be from the row's maximum and still be that maximum, rounded.
TOP_TOLERANCE = {torch.bfloat16: 2.0**-7.4, torch.float32: 2.0**-16, torch.float64: 2.0**-44}

# Stands for the log of a teacher's probability of 0 where the divergence would be infinite.
LOG_OF_ZERO = -104.0

Rows = slice | Tensor


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def within(outer: Rows | None, inner: Rows) -> Rows:
    """Rows `inner` of the rows `outer`, where None is all."""
    if not isinstance(outer, slice):
        return inner if outer is None else outer[inner]
    if isinstance(inner, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    return inner + outer.start


def as_rows(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """[..., V] as a matrix, without a copy: a view, and which of its rows are meant if not all."""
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


@dataclass(frozen=True)
class Product:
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

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def rows(self, rows: Rows) -> "Product":
        if _is_all(rows, self.shape[0]):
            return self
        return replace(self, hidden=self.hidden[rows], scale=self.scale[rows])

    def columns(self, columns: slice) -> "Product":
        if _is_all(columns, self.shape[1]):
            return self
        bias = None if self.bias is None else self.bias[columns]
        first_id = self.first_id + columns.start
        return replace(self, weight=self.weight[columns], bias=bias, first_id=first_id)

    def stored_as(self, values: Tensor) -> "Values":
        return Values(values, self.scale, self.softcap, self.first_id)


@dataclass(frozen=True)
class Values:
    """Logits in memory: softcap(values) * scale, or log(values) if they are probabilities."""

    values: Tensor
    scale: Tensor
    softcap: float | None
    first_id: int
    are_probabilities: bool = False
    order: Tensor | None = None  # which rows of `values` these are, if not all in turn

    @property
    def shape(self) -> tuple[int, int]:
        return self.scale.shape[0], self.values.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def rows(self, rows: Rows) -> "Values":
        if _is_all(rows, self.shape[0]):
            return self
        values, order = take_rows(self.values, self.order, rows)
        return replace(self, values=values, order=order, scale=self.scale[rows])

    def columns(self, columns: slice) -> "Values":
        if _is_all(columns, self.shape[1]):
            return self
        first_id = self.first_id + columns.start
        return replace(self, values=self.values[:, columns], first_id=first_id)


Block = Product | Values


@dataclass(frozen=True)
class Wanted:
    """The optional statistics of a row."""

    entropy: bool = False
    argmax: bool = False
    total: bool = False
    shard_max: bool = False  # with `argmax`


class Summary(IntEnum):
    """One rank's softmax statistics, in fp64. "The rest" is every column but the label's."""

    REST = 0  # logsumexp of the rest
    LABEL = 1  # the label's logit, or -inf where another rank has it
    TOP = 2  # the largest logit of the rest
    GAP = 3  # the mean of TOP - z under the softmax of the rest
    ARGMAX = 4  # the lowest id whose logit is TOP
    TOTAL = 5  # the sum of all logits
    BASE = 6  # the row's exponentials are E = 2 ** (z * log2(e) - BASE)
    RESIDUAL = 7  # what rounding added to the sum of the kept E


class Softmax(IntEnum):
    """The same over all ranks, in fp64. TOP and GAP now include the label."""

    LOGSUMEXP = 0
    REST = 1
    LABEL = 2
    TOP = 3
    GAP = 4


class Coefficient(IntEnum):
    """A row's gradient is SCALE * G, where G is SLOT at the label and elsewhere

    softcap's slope * (E * (LINEAR + LOG * (log2(E) - TOP)) + CONSTANT).
    """

    SCALE = 0
    SLOT = 1
    LINEAR = 2
    LOG = 3
    CONSTANT = 4
    TOP = 5
    BASE = 6


class Match(IntEnum):
    """How a row of the student meets the teacher's, and its gradient's weights. In fp64."""

    STUDENT_LOGSUMEXP = 0
    TEACHER_LOGSUMEXP = 1
    CENTRE = 2  # the student's mean of the log-ratio that the gradient is centred on
    DIVERGENCE_WEIGHT = 3
    LABEL_WEIGHT = 4
    LABEL_MISS = 5  # 1 - p at the label, formed without cancellation


class Kind(IntEnum):
    CROSS_ENTROPY = 0
    FORWARD_KL = 1
    REVERSE_KL = 2
    JSD = 3

    @property
    def is_centred(self) -> bool:
        """Whether the gradient needs a sum over the whole row first."""
        return self in (Kind.REVERSE_KL, Kind.JSD)


@dataclass(frozen=True)
class Statistics:
    """Per-row results of a softmax, or their upstream gradients."""

    log_prob: Tensor | None = None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    total: Tensor | None = None
    argmax: Tensor | None = None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def spans(length: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, length)) for at in range(start, length, step)]
