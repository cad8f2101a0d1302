"""Checks on arguments that need no look at tensor values. Every error names its argument."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megatron_xent._inputs.tensor_kinds import check_kind, check_transforms

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INTEGERS += (torch.uint16, torch.uint32)  # type: ignore[assignment]
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
REALS = (*FLOATS, *_FP8, torch.float8_e8m0fnu, *INTEGERS, torch.uint64, torch.bool)
_LARGEST_FP32 = 2.0**126  # whose reciprocal is not denormal

Check = TypeVar("Check", bound=Callable[..., Any])


def once_for_each_value(check: Check) -> Check:
    """Remembers what a check of plain options has passed, and what it returned."""
    remembered = functools.lru_cache(maxsize=256, typed=True)(check)

    @functools.wraps(check)
    def checked(*options: Any, **named: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            try:
                return remembered(*options, **named)
            except TypeError:  # maybe for a value without a hash, which the check will name
                pass
        return check(*options, **named)

    return cast(Check, checked)


def check_tensor(
    name: str,
    value: object,
    dtypes: Collection[torch.dtype],
    *,
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    check_kind(name, value)
    if value.dtype not in dtypes:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {value.dtype}, expected one of {allowed}")
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {tuple(shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the logits are on {device}")


def check_broadcasts(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    """Dimensions are never added: [B] for labels [B, S] would pass as [1, S] when B equals S."""
    sizes = tuple(value.shape)
    fits = [size == 1 or size == full for size, full in zip(sizes, shape, strict=False)]
    if len(sizes) != len(shape) or not all(fits):
        raise ValueError(f"{name} has shape {sizes}, expected {shape}, or that with some sizes 1")


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, strict: bool = False
) -> None:
    """Require a finite number from `low` to `high`, both excluded if `strict`."""
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    # Not math.isfinite, which torch.compile can't trace.
    if number < math.inf and (low < number < high if strict else low <= number <= high):
        return
    if high < math.inf:
        wanted = f"{'strictly ' if strict else ''}between {low} and {high}"
    else:
        wanted = f"finite and {'greater than' if strict else 'at least'} {low}"
    raise ValueError(f"{name} must be {wanted}, got {value!r}")


def check_fits_fp32(name: str, value: float, *, divides: bool = False) -> None:
    """Require that fp32 holds this non-negative number, and its reciprocal if it divides."""
    low = 1 / _LARGEST_FP32 if divides else 0
    if not low <= value <= _LARGEST_FP32:
        raise ValueError(
            f"{name} must be between {low:.2g} and {_LARGEST_FP32:.2g} to fit fp32, got {value!r}"
        )


def check_integer(name: str, value: object) -> None:
    if not isinstance(value, (int, Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_no_gradient(name: str, value: Tensor) -> None:
    if value.requires_grad:
        check_transforms()  # torch.func.grad may be the cause
        raise ValueError(f"{name} requires grad, but it would get no gradient: detach it")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
