"""What to tell people of FP8 before the loss is known."""

from megatron_xent._call.fp8_offer import fp8_offer
from megatron_xent._call.head import head_for_planning
from megatron_xent._call.logits import LinearLogits
from megatron_xent._engine.run import plan_stream
from megatron_xent._engine.stream import Forecast
from megatron_xent._terms.softmax import plan_softmax
from megatron_xent.kernels.tables import Wanted


def with_fp8_outlook(line: str, logits: LinearLogits) -> str:
    """`line`, followed by what a loss on all tokens would get, if these logits permit FP8."""
    head = head_for_planning(logits) if logits.fp8_backward else None
    if head is None or (offer := fp8_offer(head)) is None:
        return line
    plan = plan_softmax(head, Wanted(), fp8=offer)
    stream = plan_stream(head, plan, Forecast(lambda results, rows: results.loss, head.scale))
    outcome = plan.backward
    if stream is not None and stream.backward != outcome:
        outcome = f"if the loss streams, {stream.backward}; otherwise {outcome}"
    if plan.is_fp8 or (stream is not None and stream.chunk.is_fp8):
        outcome += " (FP8 serves cross-entropy, log-probs and entropy alone)"
    return f"{line}; {outcome}"
