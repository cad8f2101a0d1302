"""What the Hopper kernel needs of Gluon, under whichever name this Triton has for it.

Importing this raises ImportError if something is missing. Version strings can't tell: containers
ship snapshots that are called 3.6 and have the names of 3.7.
"""

from types import ModuleType
from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma


def _feature(module: ModuleType, *names: str) -> Any:
    """Newest name first, since a retired one may stay behind only to raise an error."""
    for name in names:
        if hasattr(module, name):
            return getattr(module, name)
    raise ImportError(f"this Triton's Gluon has no {names[0]}")


Accumulator = _feature(hopper, "warpgroup_mma_accumulator")
barrier = _feature(gl, "barrier", "thread_barrier")
tma_load = _feature(tma, "async_load", "async_copy_global_to_shared")
tma_store = _feature(tma, "async_store", "async_copy_shared_to_global")
