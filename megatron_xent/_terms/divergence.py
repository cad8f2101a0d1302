"""A divergence from a teacher that has a value for every column.

The difference of two close distributions does not survive rounding either of them. So both
models' logits stay in fp32 for a chunk of tokens, and only the finished gradient is rounded.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_xent._autograd import Outputs
from megatron_xent._blocks import (
    BAD,
    IGNORED,
    NO_LABEL,
    Block,
    Kind,
    Match,
    Product,
    Softmax,
    Values,
    Wanted,
    spans,
)
from megatron_xent._divergences import mix
from megatron_xent._gradients import Gradients, LogitGradient, new_slab
from megatron_xent._head import Head
from megatron_xent._plan import MIB, Plan, Scratch, make_plan, slab_stride
from megatron_xent._terms.softmax import new_summary

_MOST_SCRATCH = 2048 * MIB  # about 2048 tokens of two large vocabularies, which fills the GPU


def plan_divergence(student: Head, teacher: Head) -> Plan:
    scratch = Scratch(lambda columns: _row_bytes(student, teacher, columns), _MOST_SCRATCH, share=2)
    return make_plan(
        student.tokens,
        student.shard.most_columns,
        teacher.budget if student.weight is None else student.budget,
        scratch,
        slab_itemsize=student.slab_itemsize,
        can_keep=student.defers_scale,
    )


def _row_bytes(student: Head, teacher: Head, columns: int) -> int:
    total = 0
    for head in (student, teacher):
        total += head.backend.summary_bytes(head.weight, Wanted(), columns)
        if head.weight is not None:
            total += head.scale.itemsize * slab_stride(columns)
    return total


@dataclass(frozen=True)
class DivergenceState:
    match: Tensor  # for an upstream gradient of 1
    kept: Tensor | None
    residual: Tensor


@dataclass(frozen=True)
class DivergenceTerm:
    """Gives the mixed loss, then its two parts."""

    plan: Plan
    teacher: Head
    labels: Tensor
    kind: Kind
    beta: float
    label_weight: float

    def forward(self, head: Head, block: Block) -> tuple[Outputs, Outputs, DivergenceState]:
        rows, columns = block.shape
        kept_columns = min(self.plan.kept_columns, columns)
        kept = new_slab(head, rows, kept_columns) if kept_columns else None
        match = head.scale.new_zeros(len(Match), rows, dtype=torch.float64)
        state = DivergenceState(match, kept, head.scale.new_zeros(rows))
        divergence, label_loss = torch.empty_like(head.scale), torch.empty_like(head.scale)
        teacher = self.teacher.block()
        # Chunks hold collectives, so every rank must cut the same ones.
        for chunk in self._chunks(head, head.shard.most_columns):
            out = None if kept is None else kept[chunk, :kept_columns]
            divergence[chunk], label_loss[chunk] = self._forward_chunk(
                head, block.rows(chunk), teacher.rows(chunk), chunk, state, out
            )
        loss = mix(divergence, label_loss, self.label_weight)
        return (loss,), (divergence, label_loss), state

    def backward(
        self, state: DivergenceState, upstream: Outputs, into: Gradients, *, fresh: bool, last: bool
    ) -> None:
        head, (given,) = into.head, upstream
        assert given is not None
        teacher = self.teacher.block()
        scale, match = given.where(self.labels != IGNORED, 0).contiguous(), state.match
        if not head.defers_scale:
            match = match.clone()
            weights = match[Match.DIVERGENCE_WEIGHT : Match.LABEL_WEIGHT + 1]
            weights.mul_(scale).masked_fill_(scale == 0, 0)
            scale = (scale != 0).to(scale.dtype)

        def compute(columns: slice, slab: Tensor, add: bool) -> Tensor:
            assert not add
            blocks = into.block().columns(columns), teacher.columns(columns)
            residual = torch.empty_like(scale)
            for chunk in self._chunks(head, slab.shape[1]):
                labels = self.labels[chunk]
                head.backend.divergence(
                    _summarize(head, blocks[0].rows(chunk), labels, needs_summary=False)[0],
                    _summarize(self.teacher, blocks[1].rows(chunk), labels, needs_summary=False)[0],
                    labels,
                    match[:, chunk],
                    self.kind,
                    self.beta,
                    sums=False,
                    gradient=slab[chunk],
                    residual=residual[chunk],
                )
            return residual

        memory = None if state.kept is None else state.kept.data
        kept = (lambda *_: state.residual) if memory is not None and fresh else None
        into.add(LogitGradient(self.plan, scale, self.labels, compute, memory, kept), last=last)

    def _chunks(self, head: Head, columns: int) -> list[slice]:
        row_bytes = _row_bytes(head, self.teacher, columns)
        return spans(head.tokens, self.plan.chunk_rows(head.tokens, row_bytes))

    def _forward_chunk(
        self,
        head: Head,
        student_block: Block,
        teacher_block: Block,
        chunk: slice,
        state: DivergenceState,
        kept: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        backend, shard = head.backend, head.shard
        labels, match = self.labels[chunk], state.match[:, chunk]
        no_labels = torch.full_like(labels, NO_LABEL)
        student, student_summary = _summarize(head, student_block, labels)
        teacher, teacher_summary = _summarize(self.teacher, teacher_block, no_labels)
        summaries = shard.stack(torch.stack([student_summary, teacher_summary]))
        ours, results = backend.combine(summaries[:, 0], labels, student.scale, Wanted())
        theirs, _ = backend.combine(summaries[:, 1], no_labels, student.scale, Wanted())

        teacher_logsumexp, counted = theirs[Softmax.LOGSUMEXP], labels != IGNORED
        weight = counted.to(match.dtype)
        if teacher.are_probabilities:
            # Soft cross-entropy takes them as they are, like torch. A KL needs them to sum to 1.
            mass = teacher_logsumexp.exp()
            factor = mass if self.kind == Kind.CROSS_ENTROPY else (mass != 0)
            weight = factor.to(match.dtype).where(counted, 0)
            teacher_logsumexp = teacher_logsumexp.masked_fill(mass == 0, 0)
        scale = student.scale.where(counted, 0)
        match[Match.STUDENT_LOGSUMEXP] = ours[Softmax.LOGSUMEXP]
        match[Match.TEACHER_LOGSUMEXP] = teacher_logsumexp
        match[Match.DIVERGENCE_WEIGHT] = weight * scale * (1 - self.label_weight)
        if self.label_weight:
            match[Match.LABEL_WEIGHT] = scale * self.label_weight
            match[Match.LABEL_MISS] = (ours[Softmax.REST] - ours[Softmax.LOGSUMEXP]).exp()

        def run(*, sums: bool, gradient: Tensor | None) -> Tensor:
            if not student.shape[1]:
                return match.new_zeros(2, len(labels), dtype=torch.float64)
            # A pass for the gradient alone needs only the kept columns.
            columns = slice(0, student.shape[1] if sums or kept is None else kept.shape[1])
            blocks = student.columns(columns), teacher.columns(columns)
            outputs = {"sums": sums, "gradient": gradient, "residual": state.residual[chunk]}
            return backend.divergence(*blocks, labels, match, self.kind, self.beta, **outputs)

        divergence, centre = shard.sum_in_order(
            run(sums=True, gradient=None if self.kind.is_centred else kept)
        )
        if self.kind.is_centred:
            match[Match.CENTRE] = centre
            if kept is not None:
                run(sums=False, gradient=kept)
        divergence = (divergence.clamp(min=0) * weight).where(weight != 0, 0)
        return divergence.masked_fill(labels == BAD, torch.nan), 0 - results.log_prob


def _summarize(
    head: Head, block: Block, labels: Tensor, *, needs_summary: bool = True
) -> tuple[Values, Tensor]:
    """Bring a block into memory if it is a product, and take its statistics on the way."""
    rows, columns = block.shape
    summary, values = new_summary(block), None
    if isinstance(block, Product):
        values = block.scale.new_empty(rows, slab_stride(columns))[:, :columns]
    if columns and (needs_summary or values is not None):
        head.backend.summarize(block, labels, None, Wanted(), summary, values=values)
    if isinstance(block, Product):
        assert values is not None
        return block.stored_as(values), summary
    return block, summary
