"""Changing another project's code at run time: check it first, and wrap each function once."""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

__all__ = ["Host", "assigned", "is_from", "unwrapped", "wrap_once"]


@dataclass(frozen=True)
class Host:
    """A project that the plugin runs inside."""

    name: str
    tried: str  # the versions, in words

    def require(self, path: str, *, takes: Sequence[str] = (), uses: Sequence[str] = ()) -> Any:
        """Return what is at `path`, such as "package.module:Class.method", or refuse this version.

        A function there must have the parameters in `takes`, and mention the globals and attributes
        in `uses`: rebinding a name that it no longer reads would have no effect.
        """
        module, _, attribute = path.partition(":")
        try:
            found = pkgutil.resolve_name(f"{module}:{attribute}")
        except AttributeError:
            self.refuse(path)
        except ModuleNotFoundError as error:
            if "." not in (error.name or "") or not f"{module}.".startswith(f"{error.name}."):
                raise  # the host, or something that it needs, is not installed
            self.refuse(path)
        if takes and not set(takes) <= inspect.signature(found).parameters.keys():
            self.refuse(f"{path} to take {', '.join(takes)}")
        code = getattr(inspect.unwrap(found), "__code__", None) if uses else None
        if uses and (code is None or not set(uses) <= set(_names_in(code))):
            self.refuse(f"{path} to use {', '.join(uses)}")
        return found

    def refuse(self, expected: str) -> NoReturn:
        raise RuntimeError(
            f"megatron_xent does not support this version of {self.name}: it expected {expected}. "
            f"It was tried with {self.name} {self.tried}. Use that, or the stock head."
        )


def wrap_once(owner: Any, name: str, wrapper: Callable) -> None:
    """Make a module's function or a class's method call `wrapper(stock, *args, **kwargs)`.

    It lasts, and repeating it changes nothing, unless someone has replaced the function since.
    """
    stock = getattr(owner, name)
    if _wrapper_of(stock) == wrapper:
        return

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    # Dynamo counts recompilations by code object, so each wrapper needs its own.
    function: Any = wrapped
    function.__code__ = function.__code__.replace(co_name=name)
    # With the function itself, since `functools.wraps` copies attributes to the next wrapper.
    vars(wrapped)["_megatron_xent"] = wrapped, wrapper
    setattr(owner, name, wrapped)


def unwrapped(function: Any) -> Any:
    """The function without the wrappers that `wrap_once` has put directly around it."""
    while _wrapper_of(function) is not None:
        function = function.__wrapped__
    return function


def is_from(package: str | tuple[str, ...], function: Any) -> bool:
    """Whether a function, and each one that it wraps, is the package's own code, or our wrapper."""
    function = unwrapped(getattr(function, "__func__", function))
    module = getattr(function, "__globals__", {}).get("__name__", "")  # `wraps` fakes __module__
    inner = getattr(function, "__wrapped__", None)
    prefixes = tuple(f"{it}." for it in ([package] if isinstance(package, str) else package))
    return f"{module}.".startswith(prefixes) and (inner is None or is_from(package, inner))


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


def _wrapper_of(function: Any) -> Callable | None:
    marked, wrapper = getattr(function, "_megatron_xent", (None, None))
    return wrapper if marked is function else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
