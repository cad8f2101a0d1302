"""The flags that are part of the model, and so have to survive a restart from a checkpoint."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_MODEL_FLAGS = ("fused_lm_head_softcap", "fused_lm_head_mask_padding")


def on_resume(callback: Callable[[Any], None]) -> None:
    """Have Megatron's `load_checkpoint` call back with the saved arguments, unless it fine-tunes.

    A program that has not imported that function cannot resume with it.
    """
    checkpointing: Any = sys.modules.get("megatron.training.checkpointing")
    if checkpointing is None or hasattr(
        check := checkpointing.check_checkpoint_args, "_calls_back"
    ):
        return

    @functools.wraps(check)
    def check_and_call_back(checkpoint_args: Any, *args: Any, **kwargs: Any) -> Any:
        result = check(checkpoint_args, *args, **kwargs)
        callback(checkpoint_args)
        return result

    vars(check_and_call_back)["_calls_back"] = True
    checkpointing.check_checkpoint_args = check_and_call_back


def omitted_flags(saved: Any, given: Any) -> dict[str, Any]:
    """The attributes that `given` has to get back. Rank 0 reports them, and all that differ."""
    if not getattr(saved, "fused_lm_head", False):
        return {}
    omitted = {}
    for name in _MODEL_FLAGS:
        old, new = (getattr(arguments, name, None) or None for arguments in (saved, given))
        if old == new:
            continue
        if new is not None:
            before = f"with {_spelled(name, old)}" if old else "without it"
            _warn(f"{_spelled(name, new)} changes the model: the checkpoint was trained {before}")
        elif not getattr(given, "fused_lm_head", False):
            _warn(
                f"the checkpoint was trained with {_spelled(name, old)}, which is only restored "
                "under --fused-lm-head"
            )
        else:
            omitted[name] = old
            if _is_rank_0():
                print(f"megatron_xent: {_spelled(name, old)} is restored from the checkpoint")
    return omitted


def _spelled(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")


def _warn(text: str) -> None:
    if _is_rank_0():
        warnings.warn(f"megatron_xent: {text}", stacklevel=2)


def _is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
