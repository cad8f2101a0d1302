"""Names the user's code that a warning or an error is about."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.nn import Module

_PLUMBING = ("torch.", "megatron_xent.", "contextlib")


def method_name(owner: Any, method: str) -> str:
    """By the class that defines it, since a mixin is often added under its base's name."""
    definer = next((kind for kind in type(owner).__mro__ if method in vars(kind)), type(owner))
    return f"{definer.__name__}.{method}"


def calling_module() -> str:
    """The Python module that made the torch call under way."""
    return next(map(_module_of, _callers()), "")


def calling_method() -> str:
    """The layer's or model's method that is running, and its helper if one made the call."""
    helper = ""
    for frame in _callers():
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        for kind in type(owner).__mro__ if isinstance(owner, Module) else ():
            method = inspect.unwrap(vars(kind).get(code.co_name, len))
            if getattr(method, "__code__", None) is code:
                return f"{kind.__name__}.{code.co_name}{helper}"
        helper = helper or f" (through {code.co_name})"
    return f"code outside the model{helper}"


def _callers() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not _module_of(frame).startswith(_PLUMBING):
            yield frame


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
