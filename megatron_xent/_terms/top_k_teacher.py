"""A divergence from a teacher's top K ids, with all other ids as one more bucket."""

from typing import NamedTuple

from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._terms.listed import raw_logits_at
from megatron_xent._terms.masks import UnlistedMask
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.divergences import Objective
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.listed import TopKLogits, TopKRows
from megatron_xent.kernels.slots import Slots
from megatron_xent.kernels.tables import Results, Wanted


class TopKState(NamedTuple):
    raw: Tensor  # the listed ids' logits
    rest: SoftmaxRows

    def pick(self, rows: Tensor) -> "TopKState":
        """Without the slab."""
        return TopKState(self.raw[rows], self.rest.pick(rows))

    def logits(self, head: Head) -> TopKLogits:
        return TopKLogits(self.raw, self.rest.softmax, head.scale, head.softcap, head.weight)


class TopKTerm(NamedTuple):
    """Gives the mixed loss, and its two parts, which must be detached.

    The rest is a softmax without the listed ids. Their gradients take the slots that this leaves
    in its G, and so go through the same two GEMMs.
    """

    plan: Plan
    teacher: TopKRows
    objective: Objective

    @classmethod
    def of(cls, head: Head, teacher: TopKRows, objective: Objective) -> "TopKTerm":
        return cls(plan_softmax(head, Wanted(), UnlistedMask(teacher.ids)), teacher, objective)

    def pick(self, rows: Rows, plan: Plan) -> "TopKTerm":
        return TopKTerm(plan, self.teacher.pick(rows), self.objective)

    def forward(self, head: Head, block: Block) -> tuple[Results, TopKState]:
        _, rest = self._rest().forward(head, block)
        raw = raw_logits_at(head, block, self.teacher.ids, like_gemm=True)
        state = TopKState(raw, rest)
        return head.kernels.top_k_losses(state.logits(head), self.teacher, self.objective), state

    def backward(
        self, state: TopKState, upstream: Results, into: Collector, fresh: bool, last: Last
    ) -> None:
        assert upstream.loss is not None
        head, teacher = into.head, self.teacher
        student = state.logits(head)
        gradient = head.kernels.top_k_gradient(student, teacher, self.objective, upstream.loss)
        slots = Slots(teacher.ids, gradient.raw, gradient.largest)
        of_rest = Results(logsumexp=gradient.rest)
        self._rest().backward(state.rest, of_rest, into, fresh, last, slots)

    def _rest(self) -> SoftmaxTerm:
        return SoftmaxTerm(self.plan, self.teacher.rest_labels, mask=UnlistedMask(self.teacher.ids))
