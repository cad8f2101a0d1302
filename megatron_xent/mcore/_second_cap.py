"""Refuses the option `softcap` on a model that caps its logits itself."""

from collections.abc import Callable, Collection
from typing import Any

from torch.overrides import TorchFunctionMode

from megatron_xent.mcore._culprit import calling_method
from megatron_xent.mcore._transform import TANHS


class SecondCapGuard(TorchFunctionMode):
    """Watches for a tanh of anything as wide as the logits, real or not, from layer to loss."""

    def __init__(self, widths: Collection[int]) -> None:
        super().__init__()
        self._widths, self._is_on = widths, False

    def start(self) -> None:
        if self._widths and not self._is_on:
            self._is_on = True
            self.__enter__()

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self.__exit__(None, None, None)

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in TANHS:
            shape = (args[0] if args else kwargs["input"]).shape
            if len(shape) > 1 and shape[-1] in self._widths:
                raise ValueError(
                    f"megatron_xent: {calling_method()} already caps the logits, and softcap "
                    "(--fused-lm-head-softcap) would cap them twice. Leave the option out."
                )
        return function(*args, **kwargs)
