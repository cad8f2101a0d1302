"""Statistics of a softmax over the vocabulary: the keep and recompute schedules."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_xent._autograd import Outputs
from megatron_xent._blocks import Block, Coefficient, Statistics, Summary, Wanted, spans
from megatron_xent._gradients import Gradients, LogitGradient, new_slab
from megatron_xent._head import Head
from megatron_xent._masks import Mask, mask_words
from megatron_xent._plan import MIB, Plan, Scratch, make_plan

# Dense logits gain nothing from large chunks, and their callers are short of memory.
_DENSE_SCRATCH = 32 * MIB


def plan_softmax(
    head: Head, wanted: Wanted, *, masked: bool = False, rows: int | None = None, passes: int = 1
) -> Plan:
    def row_bytes(columns: int) -> int:
        return _row_bytes(head, wanted, masked, columns)

    # A softcap's slope is folded into what is kept, which leaves no room for a constant term.
    can_keep = head.defers_scale and not (head.softcap and wanted.total)
    return make_plan(
        head.tokens if rows is None else rows,
        head.shard.most_columns,
        head.budget,
        Scratch(row_bytes) if head.weight is not None else Scratch(row_bytes, _DENSE_SCRATCH),
        slab_itemsize=head.slab_itemsize,
        can_keep=can_keep,
        passes=passes,
    )


def _row_bytes(head: Head, wanted: Wanted, masked: bool, columns: int) -> int:
    tiles = head.backend.summary_bytes(head.weight, wanted, columns)
    return tiles + (4 * mask_words(columns) if masked else 0)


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
    """Gives log_prob, logsumexp, entropy and total, then argmax and this rank's summary."""

    plan: Plan
    labels: Tensor
    wanted: Wanted = Wanted()
    mask: Mask | None = None
    rows: Tensor | None = None  # the tokens it covers, if not all; `labels` has only theirs

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, SoftmaxState]:
        block = self._own_rows(block)
        rows, columns = block.shape
        kept_columns = min(self.plan.kept_columns, columns)
        kept = new_slab(head, rows, kept_columns) if kept_columns else None
        summary = new_summary(block)
        for chunk in self._chunks(head, block):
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
        return differentiable, (results.argmax, summary), SoftmaxState(summary, softmax, kept)

    def backward(
        self,
        state: SoftmaxState,
        upstream: Outputs,
        into: Gradients,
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
            head.scale if self.rows is None else head.scale[self.rows],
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

        def add_slots(columns: slice, slab: Tensor, residual: Tensor | None) -> Tensor | None:
            first_id = head.shard.first_id + columns.start
            return backend.add_slots(slab, first_id, slot_ids, slot_values, residual)

        def compute(columns: slice, slab: Tensor, add: bool) -> Tensor | None:
            block = self._own_rows(into.block()).columns(columns)
            residual = None if head.weight is None else torch.empty_like(scale)
            for chunk in self._chunks(head, block):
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
                )
            return add_slots(columns, slab, residual)

        def finish_kept(columns: slice, slab: Tensor) -> Tensor | None:
            if is_plain:
                return add_slots(columns, slab, state.summary[Summary.RESIDUAL].to(scale.dtype))
            residual = torch.empty_like(scale)
            step = self.plan.chunk_rows(len(slab), self._row_bytes(head, slab.shape[1]))
            for chunk in spans(len(slab), step):
                row_data = self.labels[chunk], head.shard.first_id, coefficients[:, chunk]
                backend.gradient_from_exponentials(slab[chunk], *row_data, residual[chunk])
            return add_slots(columns, slab, residual)

        # `data`, so that overwriting it doesn't make autograd refuse a second backward.
        memory = None if state.kept is None else state.kept.data
        is_usable = memory is not None and fresh and (is_plain or head.softcap is None)
        kept = finish_kept if is_usable else None
        gradient = LogitGradient(self.plan, scale, self.labels, compute, memory, kept, self.rows)
        into.add(gradient, last=last)

    def _own_rows(self, block: Block) -> Block:
        return block if self.rows is None else block.rows(self.rows)

    def _row_bytes(self, head: Head, columns: int) -> int:
        return _row_bytes(head, self.wanted, self.mask is not None, columns)

    def _chunks(self, head: Head, block: Block) -> list[slice]:
        rows, columns = block.shape
        if not columns:
            return []
        return spans(rows, self.plan.chunk_rows(rows, self._row_bytes(head, columns)))

    def _bits(self, head: Head, rows: slice, block: Block) -> Tensor | None:
        return None if self.mask is None else self.mask.bits(head.backend, rows, block)
