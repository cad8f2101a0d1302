"""Compiles a kernel once, whatever the number of tokens, and launches it with little Python."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from megatron_xent.kernels.gpu.launch_key import Reader, Role, reader_for

# The compiler contracts to FMAs differently in each variant of a kernel, which changes the bits.
SAME_BITS: dict[str, Any] = {"enable_fp_fusion": False}

IS_TRITON_3_4 = triton.__version__.startswith("3.4.")

_KNOBS = triton.knobs.runtime


class Kernel:
    """Called with the grid, then the kernel's arguments in order."""

    def __init__(self, function: Any, roles: list[Role], options: dict[str, Any]) -> None:
        # Triton 3.9 warns unless a kernel states this, since its default is about to change.
        self.function, self._options = function, {"enable_fp_fusion": True, **options}
        self._roles = roles
        self._readers: dict[tuple[type, ...], Reader] = {}
        self._variants: dict[tuple, tuple] = {}
        self._is_interpreted = not isinstance(function, triton.JITFunction)
        if not self._is_interpreted and IS_TRITON_3_4:
            # Its disk cache ignores global constants, and would keep old ones after our upgrade.
            function._unsafe_update_src(f"{function.src}# {_digest_of_sources()}\n")

    def __call__(self, grid: int | tuple[int, int], *args: Any, **options: int) -> None:
        x, y = grid if isinstance(grid, tuple) else (grid, 1)
        # Profilers add launch hooks, which only Triton's own launch path calls.
        hooks = _KNOBS.launch_enter_hook
        if self._is_interpreted or getattr(hooks, "calls", hooks):
            self.function[x, y](*args, **self._options, **options)
            return
        device, types = torch._C._cuda_getDevice(), tuple(map(type, args))
        if (read := self._readers.get(types)) is None:
            read = self._readers[types] = reader_for(self._roles, args)
        of_arguments, addresses = read(*args)
        key = device, read, of_arguments, tuple(options.values()) if options else None
        if (variant := self._variants.get(key)) is None:
            compiled = self.function[x, y](*args, **self._options, **options)
            self._variants[key] = compiled.run, compiled.function, compiled.packed_metadata
            return
        launch, function, metadata = variant
        stream = torch._C._cuda_getCurrentRawStream(device)
        launch(x, y, 1, stream, function, metadata, None, None, None, *addresses)


def kernel(
    *specialized: str,
    jit: Callable[..., Any] = triton.jit,
    **options: Any,
) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit`, except that only the named arguments may cause another compilation.

    Triton otherwise compiles anew for each size that is 1 or a multiple of 16, and for each
    pointer's alignment. That pays only where it makes wide loads possible. It always does so within
    a tuple, so nothing that changes with the number of tokens may go into one. Nor may another
    tuple: Triton loses the type of a nested member that it has made a constant.
    """

    def decorate(function: Callable[..., None]) -> Kernel:
        parameters = inspect.signature(function).parameters
        assert set(specialized) <= set(parameters)
        roles = dict.fromkeys(parameters, Role.LOOSE) | dict.fromkeys(specialized, Role.SPECIALIZED)
        roles |= {
            name: Role.CONSTANT for name in roles if parameters[name].annotation is tl.constexpr
        }
        loose = [name for name, role in roles.items() if role is Role.LOOSE]
        return Kernel(jit(function, do_not_specialize=loose), [*roles.values()], options)

    return decorate


@functools.cache
def _digest_of_sources() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cannot_build(name: str, error: BaseException) -> str:
    cause = f"{type(error).__name__}: {_last_line(error)}"
    return f"Triton {triton.__version__} can't build {name} ({cause})"


def _last_line(error: BaseException) -> str:
    """Triton chains one error for each device function, and starts each with its source."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().rpartition("\n")[2]
