"""A divergence from a teacher that has a value for every column.

The difference of two close distributions does not survive rounding either of them. So both
models' logits stay in fp32 for a chunk of tokens, and only the finished gradient is rounded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last, LogitGradient, new_slab
from megatron_xent._plan.budget import ROW_ALIGNMENT, Demand, Plan, Scratch, make_plan, slab_stride
from megatron_xent._plan.head import Head
from megatron_xent._terms.softmax import new_summary
from megatron_xent._terms.teacher import Teacher, borrowed_bytes, columns_at, ids_in
from megatron_xent.kernels.blocks import Block, Product, Rows, Values, within
from megatron_xent.kernels.divergences import Kind, Objective
from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.sizes import MIB
from megatron_xent.kernels.tables import BAD, IGNORED, NO_LABEL, Match, Results, Softmax, Wanted

_MOST_SCRATCH = 2048 * MIB  # about 2048 tokens of two large vocabularies, which fills the GPU


def plan_divergence(student: Head, teacher: Head) -> Plan:
    heads, columns = (student, teacher), student.shard.most_columns
    parts = [head.kernels.summary_bytes(head.weight, Wanted()) for head in heads]
    column_bytes = sum(head.scale.itemsize for head in heads if head.weight is not None)
    parts.append((column_bytes * ROW_ALIGNMENT, ROW_ALIGNMENT))  # the logits themselves
    borrowed = borrowed_bytes(student.shard, teacher)
    if borrowed and teacher.weight is not None:  # a second block has its own padding
        parts.append((teacher.scale.itemsize * ROW_ALIGNMENT, columns))
    budget = teacher.plan.budget if student.weight is None else student.plan.budget
    scratch = Scratch(tuple(parts), _MOST_SCRATCH, share=2)
    slabs = student.slab_itemsize, student.precision.defers_scale
    return make_plan(Demand(student.tokens, columns, budget, scratch, *slabs, borrowed=borrowed))


class DivergenceState(NamedTuple):
    match: Tensor  # for an upstream gradient of 1
    kept: Tensor | None
    residual: Tensor

    def pick(self, rows: Tensor) -> "DivergenceState":
        """Without the slab."""
        return DivergenceState(self.match.index_select(1, rows), None, self.residual[rows])


class DivergenceTerm(NamedTuple):
    """Gives the mixed loss, and its two parts, which must be detached."""

    plan: Plan
    teacher: Teacher
    labels: Tensor
    objective: Objective
    teacher_rows: Rows | None = None  # which of the teacher's tokens are the student's, if not all

    def pick(self, rows: Rows, plan: Plan) -> "DivergenceTerm":
        teacher_rows = within(self.teacher_rows, rows)
        return self._replace(plan=plan, labels=self.labels[rows], teacher_rows=teacher_rows)

    def forward(self, head: Head, block: Block) -> tuple[Results, DivergenceState]:
        rows, columns = block.shape
        kept_columns = min(self.plan.kept_columns, columns)
        kept = new_slab(head, rows, kept_columns) if kept_columns else None
        match = head.scale.new_zeros(len(Match), rows, dtype=torch.float64)
        state = DivergenceState(match, kept, head.scale.new_zeros(rows))
        divergence, label_loss = torch.empty_like(head.scale), torch.empty_like(head.scale)
        teachers = self._teacher_blocks(head)
        # Chunks hold collectives, so every rank must cut the same ones.
        for chunk in self.plan.chunks(rows, head.shard.most_columns):
            out = None if kept is None else kept[chunk, :kept_columns]
            theirs = [teacher.rows(chunk) for teacher in teachers]
            losses = self._forward_chunk(head, block.rows(chunk), theirs, chunk, state, out)
            divergence[chunk], label_loss[chunk] = losses
        loss = self.objective.mix(divergence, label_loss)
        return Results(loss, divergence=divergence, label_loss=label_loss), state

    def backward(
        self, state: DivergenceState, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        head, given = into.head, upstream.loss
        assert given is not None
        scale, match = given.where(self.labels != IGNORED, 0).contiguous(), state.match
        if not head.precision.defers_scale:
            match = match.clone()
            weights = match[Match.DIVERGENCE_WEIGHT : Match.LABEL_WEIGHT + 1]
            weights.mul_(scale).masked_fill_(scale == 0, 0)
            scale = (scale != 0).to(scale.dtype)

        def compute(columns: slice, slab: Tensor, add: bool) -> Tensor:
            assert not add
            ours, teachers = into.block().columns(columns), self._teacher_blocks(head)
            theirs = [teacher.columns(columns_at(teacher, ids_in(ours))) for teacher in teachers]
            residual = torch.empty_like(scale)
            for chunk in self.plan.chunks(*slab.shape):
                labels, out = self.labels[chunk], (slab[chunk], residual[chunk])
                student, *others = (
                    _summarize(head.kernels, block.rows(chunk), labels, needs_summary=False)[0]
                    for block in (ours, *theirs)
                )
                rows = labels, match[:, chunk], self.objective
                _compare(head.kernels, student, others, *rows, False, *out)
                del student, others  # the budget has room for one chunk
            return residual

        memory = None if state.kept is None else state.kept.data
        kept = state.residual if memory is not None and fresh else None
        into.add(LogitGradient(self.plan, scale, self.labels, compute, memory, kept), last)

    def _teacher_blocks(self, head: Head) -> list[Block]:
        blocks, rows = self.teacher.blocks(head.shard), self.teacher_rows
        return blocks if rows is None else [block.rows(rows) for block in blocks]

    def _forward_chunk(
        self,
        head: Head,
        student_block: Block,
        teacher_blocks: list[Block],
        chunk: slice,
        state: DivergenceState,
        kept: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        kernels, shard, objective = head.kernels, head.shard, self.objective
        labels, match = self.labels[chunk], state.match[:, chunk]
        no_labels = torch.full_like(labels, NO_LABEL)
        student, student_summary = _summarize(kernels, student_block, labels)
        teachers, teacher_summaries = zip(
            *[_summarize(kernels, block, no_labels) for block in teacher_blocks], strict=True
        )
        summaries = shard.stack(torch.stack([student_summary, *teacher_summaries]))
        ours, results = kernels.combine(summaries[:, 0], labels, student.scale, Wanted(loss=True))
        of_teacher = summaries[:, 1:].flatten(0, 1)  # each block merges like a rank
        theirs, _ = kernels.combine(of_teacher, no_labels, student.scale, Wanted())

        teacher_logsumexp, counted = theirs[Softmax.LOGSUMEXP], labels != IGNORED
        weight = counted.to(match.dtype)
        if self.teacher.head.are_probabilities:
            # Soft cross-entropy takes them as they are, like torch. A KL needs them to sum to 1.
            mass = teacher_logsumexp.exp()
            factor = mass if objective.kind == Kind.CROSS_ENTROPY else (mass != 0)
            weight = factor.to(match.dtype).where(counted, 0)
            teacher_logsumexp = teacher_logsumexp.masked_fill(mass == 0, 0)
        scale = student.scale.where(counted, 0)
        match[Match.STUDENT_LOGSUMEXP] = ours[Softmax.LOGSUMEXP]
        match[Match.TEACHER_LOGSUMEXP] = teacher_logsumexp
        match[Match.DIVERGENCE_WEIGHT] = weight * scale * (1 - objective.label_weight)
        if objective.label_weight:
            match[Match.LABEL_WEIGHT] = scale * objective.label_weight
            match[Match.LABEL_MISS] = (ours[Softmax.REST] - ours[Softmax.LOGSUMEXP]).exp()

        sums = match.new_zeros(2, len(labels))
        # A centred gradient needs a sum over the whole row, and so a second pass.
        first_pass = None if objective.kind.is_centred else kept
        rows, residual = (labels, match, objective), state.residual[chunk]
        if student.shape[1]:
            own = _compare(kernels, student, teachers, *rows, True, first_pass, residual)
            assert own is not None
            sums = own
        divergence, centre = shard.sum_in_order(sums)
        if objective.kind.is_centred:
            match[Match.CENTRE] = centre
            if kept is not None:
                student = student.columns(slice(0, kept.shape[1]))
                _compare(kernels, student, teachers, *rows, False, kept, residual)
        divergence = (divergence.clamp(min=0) * weight).where(weight != 0, 0)
        assert results.loss is not None
        return divergence.masked_fill(labels == BAD, torch.nan), results.loss


def _compare(
    kernels: Kernels, student: Values, teachers: Sequence[Values], labels: Tensor, match: Tensor,
    objective: Objective, sums: bool, gradient: Tensor | None, residual: Tensor,
) -> Tensor | None:  # fmt: skip
    """`Kernels.divergence`, against blocks that together cover the student's columns."""
    rows, ids = (labels, match, objective), ids_in(student)
    if len(teachers) == 1:
        teacher = teachers[0].columns(slice(0, len(ids)))
        return kernels.divergence(student, teacher, *rows, sums, gradient, residual)
    total = match.new_zeros(2, len(labels)) if sums else None
    if gradient is not None:
        residual.zero_()
    for teacher in teachers:
        columns = columns_at(student, ids_in(teacher))
        if columns.start == columns.stop:
            continue
        ours, theirs = student.columns(columns), teacher.columns(columns_at(teacher, ids))
        out = None
        if gradient is not None and columns.start < gradient.shape[1]:
            out = gradient[:, columns]
        own_residual = torch.empty_like(residual)
        own = kernels.divergence(ours, theirs, *rows, sums, out, own_residual)
        if out is not None:
            residual += own_residual
        if total is not None and own is not None:
            total += own
    return total


def _summarize(
    kernels: Kernels, block: Block, labels: Tensor, *, needs_summary: bool = True
) -> tuple[Values, Tensor]:
    """Bring a block into memory if it is a product, and take its statistics on the way."""
    rows, columns = block.shape
    summary, values = new_summary(block), None
    if isinstance(block, Product):
        values = block.scale.new_empty(rows, slab_stride(columns))[:, :columns]
    if columns and (needs_summary or values is not None):
        kernels.summarize(block, labels, None, Wanted(exact_cap=True), summary, values=values)
    if isinstance(block, Product):
        assert values is not None
        return block.stored_as(values), summary
    return block, summary
