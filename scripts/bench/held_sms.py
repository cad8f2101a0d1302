"""Stands in for a running collective: a kernel on another stream that holds SMs, and sleeps."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from megatron_xent._self_check.timing import Step

HELD_SMS = 16  # each by a block of 512 threads, as NCCL's channels are
# Loading a kernel waits for the whole GPU, so a step that does would otherwise never end.
_LONGEST_HOLD_NS = tl.constexpr(10**9)


@triton.jit
def _hold(is_over: tl.tensor) -> None:
    deadline = globaltimer() + _LONGEST_HOLD_NS
    while (tl.load(is_over, volatile=True) == 0) & (globaltimer() < deadline):
        tl.inline_asm_elementwise(
            "nanosleep.u32 10000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )


def with_held_sms(step: Step) -> Step:
    """The SMs are held from before the step's first kernel until after its last."""
    side, is_over = torch.cuda.Stream(), torch.zeros(1, dtype=torch.int32, device="cuda")
    step()

    def held() -> object:
        is_over.fill_(0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            _hold[HELD_SMS,](is_over, num_warps=16)
        result = step()
        is_over.fill_(1)
        torch.cuda.current_stream().wait_stream(side)
        return result

    return held
