"""Says which compiled variant a launch's arguments need, faster than Triton's binder.

The binder asks each argument for its type in every launch. Here the types select a function that
is written for them, once, and that reads only what can still differ. Its key tells apart all that
Triton's does, and more, so a launch never takes another's variant.
"""

import functools
from collections.abc import Callable, Sequence
from enum import Enum

from torch import Tensor

# Takes a launch's arguments. Returns their key, and the arguments with addresses for tensors.
Reader = Callable[..., tuple[tuple, tuple]]


class Role(Enum):
    """What the compiler may know of an argument, besides its type."""

    LOOSE = "nothing"
    SPECIALIZED = "its alignment, and whether it is 1"
    CONSTANT = "its value"


def reader_for(roles: Sequence[Role], types: Sequence[type]) -> Reader:
    names = [f"a{place}" for place in range(len(types))]
    keys, passed = zip(*map(_source_for, names, roles, types), strict=True)
    source = f"lambda {', '.join(names)}: (({''.join(keys)}), ({', '.join(passed)},))"
    return eval(source, {"key_of_tuple": _key_of_tuple})


def _source_for(name: str, role: Role, kind: type) -> tuple[str, str]:
    """The argument's part of the key, and what the launcher gets for it."""
    if role is Role.CONSTANT:
        return f"{name}, ", name
    if issubclass(kind, Tensor):
        # An address skips the launcher's check that it is a GPU's, so the key has that too.
        key = f"{name}.dtype, {name}.is_cuda, "
        if role is Role.LOOSE:
            return key, f"{name}.data_ptr()"
        return f"{key}({name} := {name}.data_ptr()) % 128, ", name
    if issubclass(kind, int):
        width = f"{name} >> 31, "
        return width if role is Role.LOOSE else f"{width}{name} % 16, {name} == 1, ", name
    if issubclass(kind, tuple):
        return f"key_of_tuple({name}), ", name
    if kind.__name__.endswith("Descriptor"):  # whose layout goes with its dtype
        return f"{name}.base.dtype, *{name}.block_shape, ", name
    assert issubclass(kind, float | None), f"a kernel can't take {kind}"
    return "", name


def _key_of_tuple(members: tuple) -> tuple:
    read = _reader_of_members(*map(type, members))
    return read, read(*members)[0]


@functools.cache
def _reader_of_members(*types: type) -> Reader:
    """Triton specializes every member of a tuple."""
    return reader_for([Role.SPECIALIZED] * len(types), types)
