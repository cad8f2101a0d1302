"""The forms in which terms hand over the gradient of the logits."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._plan.budget import Plan, slab_shape
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.sizes import round_up, with_tops

InputGradients = tuple[Tensor | None, Tensor | None, Tensor | None]
# Whether nothing more will be added. A function may wait for the GPU, so it is asked late.
Last = bool | Callable[[], bool]


def is_last(last: Last) -> bool:
    return last() if callable(last) else last


def new_slab(
    head: Head,
    rows: int,
    columns: int,
    is_fp8: bool = False,
    has_tops: bool = False,
) -> Tensor:
    """With padding, which `unpadded` takes off."""
    shape = slab_shape(rows, with_tops(columns) if has_tops else columns, is_fp8)
    slab = head.source.new_empty(*shape, dtype=head.precision.slab)
    if columns % 8:  # kernels read a row in whole pieces of 8
        slab[:, columns : round_up(columns, 8)] = 0
    return slab


def unpadded(slab: Tensor, rows: int, columns: int) -> Tensor:
    return slab if slab.shape == (rows, columns) else slab[:rows, :columns]


class LogitGradient(NamedTuple):
    """The gradient of the raw logits is scale[:, None] * G, and G comes one slab at a time."""

    plan: Plan
    scale: Tensor
    labels: Tensor  # or whichever id's entry is likely to be the largest: see `Correction`
    # (columns, slab, add) writes or adds those columns of G, and returns their residual.
    compute: Callable[[slice, Tensor, bool], Tensor | None]
    memory: Tensor | None = None  # the slab that forward kept
    kept_residual: Tensor | None = None  # given if `memory` already holds the first slab of G
    rows: Tensor | None = None  # the tokens it covers, if not all
    mass: Tensor | None = None  # for FP8: at least each row's sum of |G| beside the label


class FinishedGradient(NamedTuple):
    """The inputs' gradients but for a factor. They have yet to be summed over ranks."""

    hidden: Tensor | None  # of all ranks' tokens; unrounded if it is to be summed
    weight: Tensor | None  # of the real rows
    bias: Tensor | None
    factor: Tensor  # one number; or one a token, if there is only `hidden`
    rows: Tensor | None = None


class Collector(Protocol):
    """Sums what the terms of a call contribute."""

    head: Head

    def block(self) -> Block: ...

    def add(self, gradient: LogitGradient, last: Last) -> None: ...

    def add_sparse(self, gradient: SparseGradient, last: Last) -> None: ...

    def add_finished(self, gradient: FinishedGradient, last: Last) -> None:
        """Add the call's first contribution."""
