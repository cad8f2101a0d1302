"""The head's options on real logits, so that none is lost where the head is not fused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_xent import LazyLogits
from megatron_xent._call.shard import Shard
from megatron_xent._lazy.values import mask_padding
from megatron_xent.mcore._options import HeadOptions


def cap_and_mask(logits: Tensor, options: HeadOptions, group: Any) -> Tensor:
    """`group` splits the logits. Lazy ones were given `vocab_size` when they were made."""
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.vocab_size is None or isinstance(logits, LazyLogits):
        return logits
    return mask_padding_of(logits, options.vocab_size, group)


def mask_padding_of(logits: Tensor, vocab_size: int, group: Any) -> Tensor:
    return mask_padding(logits, Shard.of(group, logits.shape[-1], vocab_size))


class SecondCapGuard(TorchFunctionMode):
    """Refuses the option `softcap` on a model that takes a tanh of its logits, real or lazy."""

    def __init__(self, is_lm_head: Callable[[int], bool], suspects: Callable[[], str]) -> None:
        super().__init__()
        self._is_lm_head, self._suspects, self._is_on = is_lm_head, suspects, False

    def start(self) -> None:
        if not self._is_on:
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
        if function in (torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_):
            shape = (args[0] if args else kwargs["input"]).shape
            if len(shape) > 1 and self._is_lm_head(shape[-1]):
                raise ValueError(
                    f"megatron_xent: {self._suspects()} already caps the logits, and softcap "
                    "(--fused-lm-head-softcap) would cap them twice. Leave the option out."
                )
        return function(*args, **kwargs)


def first_of(output: Any) -> Any:
    """Layers return (logits, bias), and some models (logits, loss mask)."""
    return output[0] if isinstance(output, tuple) else output


def with_first(output: Any, first: Tensor) -> Any:
    return (first, *output[1:]) if isinstance(output, tuple) else first
