"""A divergence from a teacher that has a value for every column.

The difference of two close distributions does not survive rounding either of them. So both
models' logits stay in fp32 for a chunk of tokens, and only the finished gradient is rounded.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last, LogitGradient, new_slab, unpadded
from megatron_xent._plan.budget import Demand, Plan, Scratch, make_plan
from megatron_xent._plan.head import Head
from megatron_xent._terms.softmax import SUMMARY_FIELDS, new_summary
from megatron_xent._terms.teacher import Teacher, borrowed_bytes, columns_at, ids_in
from megatron_xent.kernels.blocks import Block, Product, Rows, Values, within
from megatron_xent.kernels.divergences import Objective
from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.sizes import MIB, SLAB_STEP, round_up
from megatron_xent.kernels.tables import IGNORED, Match, Results, Wanted

_MOST_SCRATCH = 2048 * MIB  # about 2048 tokens of two large vocabularies, which fills the GPU
_MATCH_FIELDS = len(Match)
_STORED = Wanted(exact_cap=True)

# Gets a chunk's rows, the student's logits there, and the G and residual that it may add to.
AfterChunk = Callable[[slice, Values, Tensor | None, Tensor], None]


def plan_divergence(student: Head, teacher: Head, of_stored: Wanted | None = None) -> Plan:
    """`of_stored` is what the caller will ask of the student's logits while they are in memory."""
    heads, columns = (student, teacher), student.shard.most_columns
    parts = [head.kernels.summary_bytes(head.weight, Wanted()) for head in heads]
    if of_stored is not None:
        parts.append(student.kernels.summary_bytes(None, of_stored))
    column_bytes = sum(head.scale.itemsize for head in heads if head.weight is not None)
    parts.append((column_bytes * SLAB_STEP, SLAB_STEP))  # the logits themselves
    borrowed = borrowed_bytes(student.shard, teacher)
    if borrowed and teacher.weight is not None:  # a second block has its own padding
        parts.append((teacher.scale.itemsize * SLAB_STEP, columns))
    budget = teacher.plan.budget if student.weight is None else student.plan.budget
    scratch = Scratch(tuple(parts), _MOST_SCRATCH, share=2)
    demand = Demand(
        rows=student.tokens,
        columns=columns,
        budget=budget,
        scratch=scratch,
        slab_itemsize=student.slab_itemsize,
        can_keep=student.precision.defers_scale,
        borrowed=borrowed,
    )
    return make_plan(demand)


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

    def forward(
        self, head: Head, block: Block, after_chunk: AfterChunk | None = None
    ) -> tuple[Results, DivergenceState]:
        rows, columns = block.shape
        kept_columns = min(self.plan.kept_columns, columns)
        kept = new_slab(head, rows, kept_columns) if kept_columns else None
        match = head.scale.new_empty(_MATCH_FIELDS, rows, dtype=torch.float64)
        residual, loss, divergence, label_loss = (head.scale.new_empty(rows) for _ in range(4))
        results = Results(loss, divergence=divergence, label_loss=label_loss)
        whole = _Chunk(self.labels, match, self.objective, residual)
        teachers = self._teacher_blocks(head)
        gradient = None if kept is None else unpadded(kept, rows, kept_columns)
        # Chunks hold collectives, so every rank must cut the same ones.
        chunks = self.plan.chunks(rows, head.shard.most_columns)
        if len(chunks) == 1 and not after_chunk:  # views cost the host about as much as launches
            self._forward_chunk(head, [block, *teachers], whole, gradient, results)
        else:
            for chunk in chunks:
                blocks = [each.rows(chunk) for each in (block, *teachers)]
                out = None if gradient is None else gradient[chunk]
                part = whole.pick(chunk)
                student = self._forward_chunk(head, blocks, part, out, results.pick(chunk))
                if after_chunk:
                    after_chunk(chunk, student, out, part.residual)
                del student  # the budget has room for one chunk
        return results, DivergenceState(match, kept, residual)

    def backward(
        self,
        state: DivergenceState,
        upstream: Results,
        into: Collector,
        fresh: bool,
        last: Last,
        after_chunk: AfterChunk | None = None,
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
            whole = _Chunk(self.labels, match, self.objective, torch.empty_like(scale))
            for chunk in self.plan.chunks(*slab.shape):
                part = whole.pick(chunk)
                student, *others = (
                    _in_memory(head.kernels, block.rows(chunk), part.labels)
                    for block in (ours, *theirs)
                )
                part.compare(head.kernels, student, others, gradient=slab[chunk], sums=False)
                if after_chunk:
                    after_chunk(chunk, student, slab[chunk], part.residual)
                del student, others
            return whole.residual

        memory = None if state.kept is None else state.kept.data
        kept = state.residual if memory is not None and fresh else None
        into.add(LogitGradient(self.plan, scale, self.labels, compute, memory, kept), last)

    def _teacher_blocks(self, head: Head) -> list[Block]:
        blocks, rows = self.teacher.blocks(head.shard), self.teacher_rows
        return blocks if rows is None else [block.rows(rows) for block in blocks]

    def _forward_chunk(
        self, head: Head, blocks: list[Block], chunk: "_Chunk", kept: Tensor | None, out: Results
    ) -> Values:
        """Fill `out`, `kept` and the chunk's tables. Return the first block, the student's."""
        kernels, shard, (labels, match, objective, _) = head.kernels, head.shard, chunk
        # 1. Both models' logits, and their logsumexps over all ranks.
        summaries = match.new_empty(len(blocks), SUMMARY_FIELDS, labels.shape[0])
        student, *teachers = [
            _in_memory(kernels, block, labels, summary)
            for block, summary in zip(blocks, summaries.unbind(), strict=True)
        ]
        are_probabilities = self.teacher.head.are_probabilities
        kernels.match_rows(
            shard.stack(summaries), labels, student.scale, objective, are_probabilities, match
        )
        # 2. One pass gives the divergence, and the gradient unless that is centred on a row's sum.
        is_centred, sums = objective.kind.is_centred, None
        if shard.columns:
            gradient = None if is_centred else kept
            sums = chunk.compare(kernels, student, teachers, gradient=gradient, sums=True)
        sums = match.new_zeros(2, len(labels)) if sums is None else sums
        kernels.finish_divergence(shard.stack(sums), labels, match, objective, out)
        # 3. A centred gradient takes a second pass.
        if is_centred and kept is not None:
            first = student.columns(slice(0, kept.shape[1]))
            chunk.compare(kernels, first, teachers, gradient=kept, sums=False)
        return student


class _Chunk(NamedTuple):
    """What comparing some tokens' logits reads and writes, beside the logits and G."""

    labels: Tensor
    match: Tensor
    objective: Objective
    residual: Tensor

    def pick(self, rows: slice) -> "_Chunk":
        return _Chunk(self.labels[rows], self.match[:, rows], self.objective, self.residual[rows])

    def compare(
        self,
        kernels: Kernels,
        student: Values,
        teachers: Sequence[Values],
        *,
        gradient: Tensor | None,
        sums: bool,
    ) -> Tensor | None:
        """`Kernels.divergence`, against blocks that together cover the student's columns."""
        rows, residual, ids = self[:3], self.residual, ids_in(student)
        if len(teachers) == 1:
            teacher = teachers[0].columns(slice(0, len(ids)))
            return kernels.divergence(student, teacher, *rows, sums, gradient, residual)
        total = self.match.new_zeros(2, len(residual)) if sums else None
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


def _in_memory(
    kernels: Kernels, block: Block, labels: Tensor, summary: Tensor | None = None
) -> Values:
    """Store a block's logits if it is a product, and fill its `summary` on the way."""
    (rows, columns), values = block.shape, None
    if isinstance(block, Product):
        values = unpadded(block.scale.new_empty(rows, round_up(columns, SLAB_STEP)), rows, columns)
    if columns and (summary is not None or values is not None):
        out = new_summary(block) if summary is None else summary
        kernels.summarize(block, labels, None, _STORED, out, values=values)
    elif summary is not None:
        summary.copy_(new_summary(block))
    if isinstance(block, Product):
        assert values is not None
        return block.stored_as(values)
    return block
