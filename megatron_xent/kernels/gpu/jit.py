"""Compiles a kernel once, whatever the number of tokens."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(
    *specialized: str, jit: Callable[..., Any] = triton.jit
) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, except that only the named arguments may cause another compilation.

    Triton otherwise compiles anew for each size that is 1 or a multiple of 16, and for each
    pointer's alignment. That pays only where it makes wide loads possible.
    """

    def decorate(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        assert set(specialized) <= set(parameters)
        values = (name for name, it in parameters.items() if it.annotation is not tl.constexpr)
        loose = [name for name in values if name not in specialized]
        compiled = jit(function, do_not_specialize=loose)
        if isinstance(compiled, triton.JITFunction) and compiled.cache_key:
            # The key now covers every constant. Checking them again costs a third of each launch.
            compiled.used_global_vals = {}
        return compiled

    return decorate
