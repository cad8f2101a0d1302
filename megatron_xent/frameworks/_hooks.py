"""The places in a framework that an adapter relies on, checked before anything is changed."""

import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn


@dataclass(frozen=True)
class Framework:
    name: str
    tried: str  # the versions, in words

    def require(self, path: str, *, takes: Sequence[str] = (), uses: Sequence[str] = ()) -> Any:
        """What is at `path`, such as "package.module:Class.method".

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
                raise  # the framework, or something that it needs, is not installed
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


def is_from(package: str, function: Any) -> bool:
    """Whether a function, and each one that it wraps, is the package's own code."""
    module = getattr(function, "__globals__", {}).get("__name__", "")  # `wraps` fakes __module__
    inner = getattr(function, "__wrapped__", None)
    return module.partition(".")[0] == package and (inner is None or is_from(package, inner))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
