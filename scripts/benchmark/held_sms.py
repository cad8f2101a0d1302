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
def _meet(arrivals: tl.tensor, ALL: tl.constexpr) -> None:
    """Arrive, and sleep until so many have."""
    tl.atomic_add(arrivals, 1)
    deadline = globaltimer() + _LONGEST_HOLD_NS
    while (tl.load(arrivals, volatile=True) < ALL) & (globaltimer() < deadline):
        tl.inline_asm_elementwise(
            "nanosleep.u32 10000; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )


def with_held_sms(step: Step) -> Step:
    """The SMs are held from before the step's first kernel until after its last."""
    side, arrivals = torch.cuda.Stream(), torch.zeros(1, dtype=torch.int32, device="cuda")
    step()

    def held() -> object:
        arrivals.zero_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            _meet[HELD_SMS,](arrivals, HELD_SMS + 2, num_warps=16)
        # The step's stream arrives twice: to wait for the holders, and to let them go.
        _meet[1,](arrivals, HELD_SMS + 1, num_warps=1)
        result = step()
        arrivals.add_(1)
        torch.cuda.current_stream().wait_stream(side)
        return result

    return held
