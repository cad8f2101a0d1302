"""What the start-up line says of FP8 where the loss is the caller's, and so still unknown."""

from megatron_xent import LinearLogits
from megatron_xent._call.fp8_offer import fp8_offer
from megatron_xent._call.head import head_for_planning
from megatron_xent._terms.softmax import plan_softmax
from megatron_xent.kernels.tables import Wanted


def with_fp8_outlook(line: str, logits: LinearLogits) -> str:
    head = head_for_planning(logits)
    if (offer := fp8_offer(head)) is None:
        return line
    plan = plan_softmax(head, Wanted(), fp8=offer)
    losses = " for cross-entropy, log-probs and entropy alone" if plan.is_fp8 else ""
    return f"{line}; {plan.backward}{losses}"
