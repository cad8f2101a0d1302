"""Statistics of a softmax over the vocabulary: the keep and recompute schedules."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, LogitGradient, new_slab
from megatron_xent._call.head import Head
from megatron_xent._call.masks import Mask, mask_words
from megatron_xent._call.plan import MIB, Demand, Plan, Scratch, make_plan
from megatron_xent._terms import Outputs
from megatron_xent.kernels.blocks import (
    LN2,
    LOG2E,
    NO_LABEL,
    Block,
    Coefficient,
    Rows,
    Softmax,
    Statistics,
    Summary,
    Wanted,
)
from megatron_xent.kernels.divergences import times

# Dense logits gain nothing from large chunks, and their callers are short of memory.
_DENSE_SCRATCH = 32 * MIB


def plan_softmax(
    head: Head,
    wanted: Wanted,
    mask: Mask | None = None,
    *,
    rows: int | None = None,
    passes: int = 1,
) -> Plan:
    backend, is_linear, is_masked = head.backend, head.weight is not None, mask is not None
    # The plan outlives backward, so it must not hold on to the tensors.
    tile_bytes = backend.summary_bytes(head.weight, wanted)

    def row_bytes(columns: int) -> int:
        return tile_bytes(columns) + 4 * mask_words(columns) * is_masked

    scratch = Scratch(row_bytes) if is_linear else Scratch(row_bytes, _DENSE_SCRATCH)
    # A softcap's slope is folded into what is kept, which leaves no room for a constant term.
    can_keep = head.defers_scale and not (head.softcap and wanted.total)
    shape = head.tokens if rows is None else rows, head.shard.most_columns
    return make_plan(Demand(*shape, head.budget, scratch, head.slab_itemsize, can_keep, passes))


def new_summary(block: Block) -> Tensor:
    """A table to be filled, or the finished one of a block that has no columns."""
    rows, columns = block.shape
    summary = block.scale.new_empty(len(Summary), rows, dtype=torch.float64)
    if not columns:
        summary.zero_()
        for field in (Summary.REST, Summary.LABEL, Summary.TOP):
            summary[field] = -torch.inf
    return summary


@dataclass(frozen=True)
class SoftmaxState:
    summary: Tensor
    softmax: Tensor
    kept: Tensor | None


@dataclass(frozen=True)
class Slots:
    """Gradients of raw logits that the mask leaves out, to go through the same two GEMMs."""

    ids: Tensor
    values: Tensor


@dataclass(frozen=True)
class SoftmaxTerm:
    """Gives log_prob, logsumexp, entropy and total, then argmax and any `shard_max`."""

    plan: Plan
    labels: Tensor
    wanted: Wanted = Wanted()
    mask: Mask | None = None

    def pick(self, rows: Rows, plan: Plan) -> "SoftmaxTerm":
        mask = None if self.mask is None else self.mask.pick(rows)
        return SoftmaxTerm(plan, self.labels[rows], self.wanted, mask)

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, SoftmaxState]:
        rows, columns = block.shape
        kept_columns = min(self.plan.kept_columns, columns)
        kept = new_slab(head, rows, kept_columns) if kept_columns else None
        summary = new_summary(block)
        for chunk in self.plan.chunks(*block.shape):
            part = block.rows(chunk)
            head.backend.summarize(
                part,
                self.labels[chunk],
                self._bits(head, chunk, part),
                self.wanted,
                summary[:, chunk],
                exponentials=None if kept is None else kept[chunk, :kept_columns],
            )
        summaries = head.shard.stack(summary)
        softmax, results = head.backend.combine(summaries, self.labels, block.scale, self.wanted)
        differentiable = results.log_prob, results.logsumexp, results.entropy, results.total
        shard_max = self._shard_max(head, summary) if self.wanted.shard_max else ()
        return differentiable, (results.argmax, *shard_max), SoftmaxState(summary, softmax, kept)

    def backward(
        self,
        state: SoftmaxState,
        upstream: Outputs,
        into: Collector,
        *,
        fresh: bool,
        last: bool,
        slots: Slots | None = None,
    ) -> None:
        head, backend, given = into.head, into.head.backend, Statistics(*upstream)
        # Without these two, the gradient is E itself but for one factor and one entry a row.
        is_plain = given.entropy is None and given.total is None
        defers_scale = is_plain and head.defers_scale
        coefficients = backend.coefficients(
            state.summary,
            state.softmax,
            self.labels,
            head.scale,
            head.softcap,
            given,
            None if slots is None else slots.values.abs().amax(1),
            defers_scale,
        )
        scale = coefficients[Coefficient.SCALE]
        slot_ids, slot_values = self.labels[:, None], coefficients[Coefficient.SLOT, :, None]
        if slots is not None:
            slot_ids = slots.ids
            slot_values = (slots.values / scale[:, None]).where(scale[:, None] != 0, 0)

        # `data`, so that overwriting it doesn't make autograd refuse a second backward.
        memory = None if state.kept is None else state.kept.data
        is_usable = memory is not None and fresh and (is_plain or head.softcap is None)
        # What E's own rounding does to a rewritten row shows only against the row's exact sum.
        whole_sums = is_usable and not is_plain and head.slab_dtype.itemsize == 2

        def add_slots(columns: slice, slab: Tensor, residual: Tensor | None) -> Tensor | None:
            first_id = head.shard.first_id + columns.start
            return backend.add_slots(slab, first_id, slot_ids, slot_values, residual)

        def compute(columns: slice, slab: Tensor, add: bool) -> Tensor | None:
            block = into.block().columns(columns)
            residual = None if head.weight is None else torch.empty_like(scale)
            for chunk in self.plan.chunks(*block.shape):
                part = block.rows(chunk)
                backend.softmax_gradient(
                    part,
                    self.labels[chunk],
                    self._bits(head, chunk, part),
                    coefficients[:, chunk],
                    is_plain,
                    slab[chunk],
                    add,
                    None if residual is None else residual[chunk],
                    whole_sums,
                )
            return add_slots(columns, slab, residual)

        def finish_kept(columns: slice, slab: Tensor) -> Tensor | None:
            if is_plain:
                return add_slots(columns, slab, state.summary[Summary.RESIDUAL].to(scale.dtype))
            residual = torch.empty_like(scale)
            for chunk in self.plan.chunks(*slab.shape):
                row_data = self.labels[chunk], head.shard.first_id, coefficients[:, chunk]
                backend.gradient_from_exponentials(
                    slab[chunk], *row_data, residual[chunk], whole_sums
                )
            if whole_sums:
                residual -= self._exact_sums(head, state, coefficients)
            return add_slots(columns, slab, residual)

        kept = finish_kept if is_usable else None
        gradient = LogitGradient(self.plan, scale, self.labels, compute, memory, kept)
        into.add(gradient, last=last)

    def _exact_sums(self, head: Head, state: SoftmaxState, coefficients: Tensor) -> Tensor:
        """Of G over all of this rank's columns but the label's, from forward's statistics."""
        own, shard = state.summary, head.shard
        mass = (own[Summary.REST] - LN2 * own[Summary.BASE]).exp()
        depth = LOG2E * (own[Summary.GAP] + state.softmax[Softmax.TOP] - own[Summary.TOP])
        sums = times(mass, coefficients[Coefficient.LINEAR] - coefficients[Coefficient.LOG] * depth)
        if self.wanted.total:
            column = self.labels - shard.first_id
            others = shard.columns - ((column >= 0) & (column < shard.columns)).double()
            sums += coefficients[Coefficient.CONSTANT] * others
        return sums

    def _shard_max(self, head: Head, summary: Tensor) -> Outputs:
        """This rank's largest logit, and its column."""
        counted = self.labels.clamp(min=NO_LABEL)
        softmax, results = head.backend.combine(summary[None], counted, head.scale, self.wanted)
        return softmax[Softmax.TOP].to(head.scale.dtype), results.argmax - head.shard.first_id

    def _bits(self, head: Head, rows: slice, block: Block) -> Tensor | None:
        return None if self.mask is None else self.mask.bits(head.backend, rows, block)
