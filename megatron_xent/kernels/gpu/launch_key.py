"""Says which compiled variant a launch's arguments need, faster than Triton's binder.

The binder asks each argument for its type in every launch. Here the types select a function that
is written for them, once, and that reads only what can still differ. Its key tells apart all that
Triton's does, and more, so a launch never takes another's variant.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from torch import Tensor

# Takes a launch's arguments. Returns their key, and the arguments with addresses for tensors.
Reader = Callable[..., tuple[tuple, tuple]]


class Role(Enum):
    """What the compiler may know of an argument, besides its type."""

    LOOSE = "nothing"
    SPECIALIZED = "its alignment, and whether it is 1"
    CONSTANT = "its value"


def reader_for(roles: Sequence[Role], arguments: Sequence[Any]) -> Reader:
    """For all arguments that have the same types as these."""
    names = [f"a{place}" for place in range(len(arguments))]
    keys, passed = zip(*map(_source_for, names, roles, arguments), strict=True)
    source = f"lambda {', '.join(names)}: (({''.join(keys)}), ({', '.join(passed)},))"
    return eval(source, {"key_of_members": _key_of_members})


def _source_for(name: str, role: Role, value: Any) -> tuple[str, str]:
    """The argument's part of the key, and what the launcher gets for it."""
    if role is Role.CONSTANT:
        return f"{name}, ", name
    if isinstance(value, Tensor):
        # An address skips the launcher's check that it is a GPU's, so the key has that too.
        key = f"{name}.dtype, {name}.is_cuda, "
        if role is Role.LOOSE:
            return key, f"{name}.data_ptr()"
        return f"{key}({name} := {name}.data_ptr()) % 128, ", name
    if isinstance(value, int):
        width = f"{name} >> 31, "
        return width if role is Role.LOOSE else f"{width}{name} % 16, {name} == 1, ", name
    if isinstance(value, tuple):
        are_sizes = all(type(member) is int for member in value)
        return f"{name}, " if are_sizes else f"key_of_members({name}), ", name
    if hasattr(value, "block_shape"):  # a TMA descriptor, whose layout goes with its dtype
        return f"{name}.base.dtype, *{name}.block_shape, ", name
    assert value is None or isinstance(value, float), f"a kernel can't take {type(value)}"
    return "", name


_member_readers: dict[tuple[type, ...], Reader] = {}


def _key_of_members(members: tuple) -> tuple:
    """Triton specializes every member of a tuple."""
    types = tuple(map(type, members))
    if (read := _member_readers.get(types)) is None:
        read = _member_readers[types] = reader_for([Role.SPECIALIZED] * len(types), members)
    return read, read(*members)[0]
