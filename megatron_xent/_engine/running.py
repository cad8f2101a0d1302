"""The setting in which terms run."""

import torch

from megatron_xent._plan.head import Head
from megatron_xent._torch_private import is_any_autocast_enabled
from megatron_xent.kernels.sizes import MIB


class Running:
    """Selects the head's device, turns autocast off, and adds advice to an out-of-memory error.

    Autocast is off because `make_head` has already cast the operands.
    """

    def __init__(self, head: Head, is_backward: bool = False) -> None:
        self._head, self._is_backward = head, is_backward

    def __enter__(self) -> None:
        source, self._autocast = self._head.source, None
        self._device = torch.cuda._exchange_device(source.get_device()) if source.is_cuda else -1
        if is_any_autocast_enabled():
            self._autocast = torch.autocast(source.device.type, enabled=False)
            self._autocast.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._autocast is not None:
            self._autocast.__exit__(None, None, None)
        if self._device >= 0:
            torch.cuda._maybe_exchange_device(self._device)
        if not isinstance(error, torch.OutOfMemoryError) or self._head.weight is None:
            return
        budget = self._head.plan.budget
        advice = (
            f"megatron_xent may hold up to memory_budget={budget} bytes here "
            f"(--fused-lm-head-budget-mb {budget // MIB}). Lower it: it changes speed, "
            "and no token's result."
        )
        if self._is_backward and self._head.main_grad is not None:
            advice += " main_grad may hold a part of this gradient, so zero it before a retry."
        error.args = (f"{error}\n{advice}",)
