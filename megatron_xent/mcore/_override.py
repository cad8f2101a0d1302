"""Overriding one object's attributes, in ways that can be undone and survive `deepcopy`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


class Override:
    """Installs itself as `owner.name`. `function` is a bound method, which `deepcopy` rebinds."""

    def __init__(self, owner: Any, name: str, function: Callable) -> None:
        self._owner, self.name = owner, name
        self._function: Callable | None = function
        self._shadowed = vars(owner).get(name)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._function or self.original)(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Megatron inspects these methods to learn which arguments it may pass."""
        return inspect.signature(self.original)

    @property
    def original(self) -> Callable:
        if self._shadowed is not None:
            return self._shadowed
        # Not `__get__`, which torch.compile can't trace.
        return functools.partial(getattr(type(self._owner), self.name), self._owner)

    def wraps(self, function: Callable) -> bool:
        """Whether the overridden method is this function."""
        return self._shadowed is None and getattr(type(self._owner), self.name) is function

    def rival(self) -> Callable | None:
        """What someone else has put on this very object, before or since."""
        current = vars(self._owner).get(self.name)
        return self._shadowed if current is self else current

    def remove(self) -> None:
        # Someone who has wrapped this override since keeps calling it, and now gets the original.
        self._function = None
        if vars(self._owner).get(self.name) is self:
            delattr(self._owner, self.name)
            if self._shadowed is not None:
                setattr(self._owner, self.name, self._shadowed)


class Arguments:
    """A call's arguments by name, however they were passed."""

    def __init__(self, names: list[str], args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), kwargs
        self._positions = {name: index for index, name in enumerate(names[: len(args)])}

    def get(self, name: str) -> Any:
        return (
            self.args[self._positions[name]] if name in self._positions else self.kwargs.get(name)
        )

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._positions:
            self.args[self._positions[name]] = value
        else:
            self.kwargs[name] = value


@contextlib.contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of this very object, for the length of the block."""
    state = vars(owner)
    previous = {name: state[name]} if name in state else {}
    state[name] = value
    try:
        yield
    finally:
        del state[name]
        state.update(previous)
