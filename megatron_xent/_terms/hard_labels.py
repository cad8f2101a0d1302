"""A divergence and a cross-entropy that has its own temperature, from one set of GEMMs.

The divergence stores the student's logits for each chunk of tokens. The cross-entropy reads them
there as dense logits, and adds its gradient to the same G.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._terms.divergence import DivergenceState, DivergenceTerm
from megatron_xent._terms.softmax import combine_ranks, new_summary
from megatron_xent.kernels.blocks import Block, Rows, Values
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.tables import Coefficient, Results, Wanted


class HardLabels(NamedTuple):
    """`loss` is the divergence plus `weight` times `label_loss`. Nothing else has a gradient."""

    inner: DivergenceTerm
    labels: Tensor
    wanted: Wanted
    weight: float
    sharpness: float  # the cross-entropy's logits are the divergence's times this

    @property
    def plan(self) -> Plan:
        return self.inner.plan

    def pick(self, rows: Rows, plan: Plan) -> "HardLabels":
        return self._replace(inner=self.inner.pick(rows, plan), labels=self.labels[rows])

    def forward(
        self, head: Head, block: Block
    ) -> tuple[Results, tuple[DivergenceState, SoftmaxRows]]:
        parts: list[tuple[Results, SoftmaxRows]] = []

        def add_labels(chunk: slice, student: Values, kept: Tensor | None, rest: Tensor) -> None:
            student, labels = self._sharpened(student), self.labels[chunk]
            own, summary = head._replace(scale=student.scale), new_summary(student)
            if head.shard.columns:
                head.kernels.summarize(student, labels, None, self.wanted, summary)
            softmax, results = combine_ranks(own, summary, labels, self.wanted)
            parts.append((results, rows := SoftmaxRows(summary, softmax, None)))
            if kept is not None and self.weight:
                table = self._coefficients(own, rows, labels, torch.ones_like(own.scale))
                student = student.columns(slice(0, kept.shape[1]))
                self._add_gradient(head, student, labels, table, kept, rest)

        soft, state = self.inner.forward(head, block, add_labels)
        each, tables = zip(*parts, strict=True)
        hard = Results.joined(each)
        assert soft.loss is not None and hard.loss is not None
        loss = soft.loss.add(hard.loss, alpha=self.weight) if self.weight else soft.loss
        summary, softmax = (torch.cat([rows[field] for rows in tables], 1) for field in (0, 1))
        results = hard._replace(loss=loss, divergence=soft.divergence, label_loss=hard.loss)
        return results, (state, SoftmaxRows(summary, softmax, None))

    def backward(
        self,
        state: tuple[DivergenceState, SoftmaxRows],
        upstream: Results,
        into: Collector,
        fresh: bool,
        last: Last,
    ) -> None:
        if not self.weight:
            return self.inner.backward(state[0], upstream, into, fresh, last)
        head = into.head._replace(scale=into.head.scale * self.sharpness)
        assert upstream.loss is not None
        # Where the upstream gradient is not applied to dX and X afterwards, it belongs in G.
        given = torch.ones_like(head.scale) if head.precision.defers_scale else upstream.loss
        table = self._coefficients(head, state[1], self.labels, given)

        def add_labels(chunk: slice, student: Values, slab: Tensor | None, rest: Tensor) -> None:
            assert slab is not None
            student = self._sharpened(student)
            self._add_gradient(head, student, self.labels[chunk], table[:, chunk], slab, rest)

        self.inner.backward(state[0], upstream, into, fresh, last, add_labels)

    def _sharpened(self, student: Values) -> Values:
        return student._replace(scale=student.scale * self.sharpness)

    def _coefficients(self, head: Head, rows: SoftmaxRows, labels: Tensor, given: Tensor) -> Tensor:
        return head.kernels.coefficients(
            rows=rows,
            labels=labels,
            scale=head.scale,
            softcap=head.softcap,
            first_id=head.shard.first_id,
            vocab_size=head.shard.vocab_size,
            wanted=self.wanted,
            upstream=Results(loss=given * self.weight),
            largest_slot=None,
            defers_scale=False,
            factor=None,
        )

    def _add_gradient(
        self,
        head: Head,
        student: Values,
        labels: Tensor,
        coefficients: Tensor,
        slab: Tensor,
        residual: Tensor,
    ) -> None:
        own = torch.empty_like(residual)
        head.kernels.softmax_gradient(
            block=student,
            labels=labels,
            bits=None,
            coefficients=coefficients,
            is_plain=not self.wanted.total,
            out=slab,
            add=True,
            residual=own,
            whole_sums=False,
        )
        at_label = coefficients[Coefficient.SLOT, :, None]
        head.kernels.add_slots(slab, student.first_id, labels[:, None], at_label, own)
        residual += own
