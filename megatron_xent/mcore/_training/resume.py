"""The flags that are part of the model, and so have to survive a restart from a checkpoint."""

import warnings
from typing import Any

import torch.distributed as dist

_MODEL_FLAGS = ("fused_lm_head_softcap", "fused_lm_head_mask_padding")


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
