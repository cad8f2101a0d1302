"""What, besides speed, decides whether a call's backward runs in FP8."""

from typing import ClassVar

import torch

from megatron_xent._plan.fp8_cost import Fp8Offer
from megatron_xent._plan.head import Head
from megatron_xent.kernels.machine import tensor_core_slowdown


class ForcedFp8:
    """Within this block, a call that permits FP8 takes it even where it is slower, as on a CPU.

    It is for tests and studies, which check `slabs`, the count of those that went through FP8.
    """

    current: ClassVar["ForcedFp8 | None"] = None  # not a thread's own: backward has another

    def __enter__(self) -> "ForcedFp8":
        self.slabs, self._outer, ForcedFp8.current = 0, ForcedFp8.current, self
        return self

    def __exit__(self, *error: object) -> None:
        ForcedFp8.current = self._outer

    def require_a_run(self) -> None:
        if not self.slabs:
            raise RuntimeError("the FP8 backward was forced, but did not run")


def fp8_offer(head: Head) -> Fp8Offer | None:
    """The same on every rank. None unless the call permits FP8 and has a backward."""
    if not (head.plan.permits_fp8 and any(head.needed)):
        return None
    assert head.weight is not None
    weight, is_forced = head.weight, ForcedFp8.current is not None
    obstacle: str | None
    if not any(head.needed[:2]):
        obstacle = "only the bias is trained"
    elif weight.dtype != torch.bfloat16:
        obstacle = f"the head is in {str(weight.dtype).removeprefix('torch.')}, not bfloat16"
    elif not (weight.is_cuda or is_forced):
        obstacle = "the head is not on a GPU"
    else:
        obstacle = head.kernels.why_not_fp8(weight)
    slowdown = tensor_core_slowdown(weight.device)
    return Fp8Offer(weight.shape[1], *head.needed[:2], obstacle, is_forced, slowdown)
