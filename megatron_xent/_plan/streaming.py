"""Whether streaming beats recomputing, and in what chunks. Pure, so that all ranks agree."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from megatron_xent._plan.budget import (
    ROW_STEP,
    Plan,
    even_chunks,
    least_scratch,
    make_plan,
    slab_shape,
)
from megatron_xent.kernels.sizes import MIB, ceil_div

# Overhead of one streamed chunk, in tokens: 400 means the time of one GEMM over 400 tokens.
_SUMMING_COST = 400  # dW is read and written in fp32
_REREADING_COST = 100  # only W is read again
# In GEMMs. To check a guess the host waits in backward, and the GPU idles until its next launch.
_GUESSING_COST = 0.1
_ROUND_CHUNK = 1024  # cuBLAS fills the GPU best with multiples of this
# The flops that an H100's GEMM does meanwhile, at 680 TFLOP/s. Estimated, not measured.
_FLOPS_PER_COLLECTIVE = 2e10  # 30 us of latency
_FLOPS_PER_SENT_BYTE = 2000  # 340 GB/s, three quarters of NVLink's nominal rate
# Set by the self-check, whose head is so small that several ranks would never stream it.
FREE_COLLECTIVES = ContextVar("megatron_xent_free_collectives", default=False)


@dataclass(frozen=True)
class StreamPlan:
    chunk_rows: int
    chunk: Plan
    sum_bytes: int  # for dW

    @property
    def backward(self) -> str:
        return self.chunk.backward

    def __str__(self) -> str:
        held = self.sum_bytes + self.chunk.held_bytes
        return f"stream schedule ({self.chunk_rows} tokens at a time), {ceil_div(held, MIB)} MiB"


class Traffic(NamedTuple):
    """What a call sends within its group."""

    collectives: int  # in each forward pass, and so in each streamed chunk
    hidden_grad_bytes: int  # that a rank sends to sum dX
    hidden_size: int  # turns flops into GEMMs


def faster_stream(
    plan: Plan, sum_bytes: int, is_guess: bool = False, traffic: Traffic | None = None
) -> StreamPlan | None:
    """The stream schedule, if it fits and beats recomputing what `plan` doesn't keep."""
    demand = plan.demand
    if not plan.recomputes:
        return None
    budget, scratch = demand.budget - sum_bytes, demand.scratch
    left = budget - demand.borrowed
    fp8 = None if demand.fp8 is None or demand.fp8.obstacle else demand.fp8
    reserved = max(min(scratch.most, left // scratch.share), least_scratch(demand, fp8))
    _, width = slab_shape(ROW_STEP, demand.columns, fp8 is not None)
    most = (left - reserved) // (demand.slab_itemsize * width)
    if most < ROW_STEP:
        return None
    rows = even_chunks(demand.rows, most, _ROUND_CHUNK if most >= 2 * _ROUND_CHUNK else ROW_STEP)
    chunk = make_plan(demand._replace(rows=rows, budget=budget))
    overhead = (_SUMMING_COST if sum_bytes else _REREADING_COST) / rows
    overhead += plan.fp8_gain - chunk.fp8_gain
    if traffic is not None and not FREE_COLLECTIVES.get():
        overhead += _waiting_cost(plan, traffic, ceil_div(demand.rows, rows), sum_bytes > 0)
    if overhead + is_guess * _GUESSING_COST >= 1 - plan.kept_columns / demand.columns:
        return None
    return StreamPlan(rows, chunk, sum_bytes)


def _waiting_cost(plan: Plan, traffic: Traffic, chunks: int, has_weight_gemm: bool) -> float:
    """In GEMMs, how much longer streaming waits for collectives than `plan` does."""
    rows, columns = plan.demand.rows, plan.demand.columns
    gemm = 2 * rows * traffic.hidden_size * columns
    latency = (chunks - 1) * traffic.collectives * _FLOPS_PER_COLLECTIVE / gemm
    # Both send dX once. Recomputing hides that behind its last slab's dW GEMM, if it has one.
    last_slab = (columns - 1) % plan.slab_columns + 1 if has_weight_gemm else 0
    sending = traffic.hidden_grad_bytes * _FLOPS_PER_SENT_BYTE / gemm
    return latency + min(sending, last_slab / columns)
