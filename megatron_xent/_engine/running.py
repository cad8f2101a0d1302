"""The setting in which terms run."""

import torch

from megatron_xent._call.head import Head
from megatron_xent.kernels.sizes import MIB


class Running:
    """Selects the head's device, turns autocast off, and adds advice to an out-of-memory error.

    Autocast is off because `make_head` has already cast the operands.
    """

    def __init__(self, head: Head, writes_main_grad: bool = False) -> None:
        self._head, self._writes_main_grad = head, writes_main_grad
        self._device, self._kind = torch.cuda.device_of(head.source), head.source.device.type

    def __enter__(self) -> None:
        self._device.__enter__()
        self._autocasts = torch.is_autocast_enabled(self._kind)
        if self._autocasts:
            torch.set_autocast_enabled(self._kind, False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._autocasts:
            torch.set_autocast_enabled(self._kind, True)
        self._device.__exit__(kind, error, traceback)
        if not isinstance(error, torch.OutOfMemoryError) or self._head.weight is None:
            return
        advice = (
            f"megatron_xent may hold up to memory_budget={self._head.budget} bytes here "
            f"(--fused-lm-head-budget-mb {self._head.budget // MIB}). Lower it: it changes speed, "
            "and no token's result."
        )
        if self._writes_main_grad:
            advice += " main_grad may hold a part of this gradient, so zero it before a retry."
        error.args = (f"{error}\n{advice}",)
