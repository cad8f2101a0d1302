"""Makes slabs of a softmax's G, and fills their slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector
from megatron_xent._inputs.read_back import ReadBack
from megatron_xent._plan.budget import Plan
from megatron_xent._terms.masks import Mask
from megatron_xent.kernels.blocks import Values
from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.slots import Replacements, Slots
from megatron_xent.kernels.tables import (
    LOG2E,
    TOP_TOLERANCE,
    VOTE_ROWS,
    Coefficient,
    Results,
    Softmax,
    Summary,
)


def cap_slope(raw: Tensor, softcap: float) -> Tensor:
    return 1 - torch.tanh(raw / softcap).square()


def rest_mass(summary: Tensor) -> Tensor:
    """Each row's sum of E on this rank."""
    return (summary[Summary.REST] - summary[Summary.BASE]).exp()


def mean_depth(state: SoftmaxRows) -> Tensor:
    """How far log2(E) is below the row's top, on average under this rank's E."""
    own = state.summary
    return LOG2E * (own[Summary.GAP] + state.softmax[Softmax.TOP] - own[Summary.TOP])


class GradientSlabs(NamedTuple):
    """From the logits, or from a kept slab that needs more than its labels."""

    plan: Plan
    labels: Tensor
    mask: Mask | None
    state: SoftmaxRows
    into: Collector
    coefficients: Tensor
    slots: Slots | Replacements | None  # None if only the labels have slots
    is_plain: bool  # G is E but for the slots
    whole_sums: bool  # kernels give each stored row's sum, and the residual is that less the exact

    def compute(self, columns: slice, slab: Tensor, add: bool) -> Tensor | None:
        head, block, slots = self.into.head, self.into.block().columns(columns), self.slots
        residual = None if head.weight is None else torch.empty_like(head.scale)
        if add and isinstance(slots, Replacements):  # what is there already must stay
            there, slots = Values(slab, block.scale, None, block.first_id), slots.divided()
            values = slots.values + head.kernels.listed_logits(there, slots.ids)
            slots = slots._replace(values=values)
        for chunk in self.plan.chunks(*block.shape):
            part = block.rows(chunk)
            head.kernels.softmax_gradient(
                block=part,
                labels=self.labels[chunk],
                bits=None if self.mask is None else self.mask.bits(head.kernels, chunk, part),
                coefficients=self.coefficients[:, chunk],
                is_plain=self.is_plain,
                out=slab[chunk],
                add=add,
                residual=None if residual is None else residual[chunk],
                whole_sums=self.whole_sums,
            )
        self._fill(slots, slab, block.first_id, residual)
        return residual

    def finish_kept(self, slab: Tensor, holds_e: bool, upstream: Results) -> Tensor | None:
        """Turn what forward kept into G, in place, and return its residual.

        None if the rows are too flat for a G that is made of E.
        """
        head, votes = self.into.head, None
        residual = self.coefficients.select(0, Coefficient.RESIDUAL)
        if self.whole_sums and upstream.entropy is not None:
            groups = ceil_div(slab.shape[0], VOTE_ROWS)
            votes = ReadBack(self.coefficients[Coefficient.FLATNESS, :groups])
        if not (self.is_plain and holds_e):  # this keeps the GPU busy while the host waits
            head.kernels.gradient_from_kept(
                Values(slab, head.scale, head.softcap, head.shard.first_id),
                self.labels,
                self.coefficients,
                residual,
                holds_e=holds_e,
                is_plain=self.is_plain,
                fills_slot=self.slots is None,
                summed_columns=head.shard.columns if self.whole_sums else 0,
            )
        if self.slots is not None:
            self._fill(self.slots, slab, head.shard.first_id, residual)
        return residual if votes is None or sum(votes.by_rank()[0]) <= 0 else None

    def mass(self) -> Tensor:
        """At least each row's sum of |G| over all of this rank's columns but the label's."""
        head, own, coefficients = self.into.head, self.state.summary, self.coefficients
        assert self.slots is None and head.precision.defers_scale
        mass = rest_mass(own)
        if self.is_plain:
            mass *= coefficients[Coefficient.LINEAR]
        else:
            # G was formed from the logarithm of a rounded E.
            depth = mean_depth(self.state) + TOP_TOLERANCE[torch.bfloat16]
            sizes = coefficients[: Coefficient.CONSTANT + 1].abs()  # later rows may be unwritten
            mass = times(mass, sizes[Coefficient.LINEAR] + sizes[Coefficient.LOG] * depth)
            mass += sizes[Coefficient.CONSTANT] * head.shard.columns
        return mass.to(coefficients.dtype)

    def _fill(
        self,
        slots: Slots | Replacements | None,
        slab: Tensor,
        first_id: int,
        residual: Tensor | None,
    ) -> None:
        head = self.into.head
        if isinstance(slots, Replacements):
            recounts = head.softcap is None  # forward's sums lack the softcap's slope
            head.kernels.replace_slots(slab, first_id, slots, residual, recounts)
            if recounts and residual is not None and first_id == head.shard.first_id:
                residual -= self.coefficients[Coefficient.SUM_BELOW_TOP].where(slots.restarts, 0)
        if isinstance(slots, Slots):
            head.kernels.add_slots(slab, first_id, slots.ids, slots.values, residual, slots.scale)
        else:
            at_label = self.coefficients[Coefficient.SLOT, :, None]
            head.kernels.add_slots(slab, first_id, self.labels[:, None], at_label, residual)
