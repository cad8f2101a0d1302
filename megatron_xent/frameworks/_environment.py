"""The head's options from environment variables, for frameworks whose hooks take no arguments."""

import math
import os
import warnings
from typing import Any

import torch

from megatron_xent import LinearLogits

BUDGET, STRICT = "MEGATRON_XENT_BUDGET_MB", "MEGATRON_XENT_STRICT"
SAMPLES, FP8 = "MEGATRON_XENT_BACKWARD_SAMPLES", "MEGATRON_XENT_FP8_BACKWARD"
_TRUTH = {"": False, "0": False, "false": False, "1": True, "true": True}


def head_options() -> dict[str, Any]:
    """`strict`, and each other option whose variable is set."""
    options: dict[str, Any] = {"strict": _is_on(STRICT)}
    if budget := _text_of(BUDGET):
        options["memory_budget"] = _in_bytes(budget)
    if samples := _text_of(SAMPLES):
        options["backward_samples"] = _as_samples(samples)
    if _is_on(FP8):
        if samples:
            raise ValueError(f"{SAMPLES}={samples} can't be used with {FP8}=1: unset one of them")
        options["fp8_backward"] = True
    return options


def variables_set() -> dict[str, str]:
    return {name: text for name in (BUDGET, STRICT, SAMPLES, FP8) if (text := _text_of(name))}


def without_backward(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out the choice of a backward, which would make a frozen model print its own line."""
    return {k: v for k, v in options.items() if k not in ("backward_samples", "fp8_backward")}


def may_read_logits(reader: str) -> str:
    """Why a head stays stock where only a run could show whether lazy logits would do."""
    return f"{reader} may read the logits. If it doesn't, set {STRICT}=1 to fuse it"


def report_other_backend(cause: str) -> None:
    """`leave_stock` for a trainer that has no Megatron model, and may have no Megatron."""
    message = f"megatron_xent: the LM head stays stock: {cause}"
    if _is_on(STRICT):
        raise RuntimeError(f"{message}, which strict mode forbids")
    warnings.warn(message, stacklevel=2)


def _text_of(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_on(name: str) -> bool:
    if (text := _text_of(name)).lower() not in _TRUTH:
        raise ValueError(f"{name} must be 0 or 1, got {text!r}")
    return _TRUTH[text.lower()]


def _as_samples(text: str) -> int:
    """`LinearLogits` checks the number, since `HeadOptions` needs Megatron, which may be absent."""
    one, cause = torch.ones(1, 1, device="cpu"), ""
    try:
        if text.isdecimal():
            LinearLogits(one, one, backward_samples=int(text))
            return int(text)
    except ValueError as error:
        cause = f": {error}"
    raise ValueError(f"{SAMPLES} must be a number of samples, such as 128, got {text!r}{cause}")


def _in_bytes(mebibytes: str) -> int:
    try:
        if (size := math.ceil(float(mebibytes) * 2**20)) > 0:
            return size
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{BUDGET} must be a positive number of MiB, got {mebibytes!r}")
