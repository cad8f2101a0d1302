"""The tensor itself: what it absorbs, and what it refuses."""

import dataclasses
import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from megatron_xent._inputs.arguments import FLOATS
from megatron_xent._inputs.logits import LinearLogits
from megatron_xent._inputs.stamp import check_now, stamped
from megatron_xent._inputs.tensor_kinds import LazyTensor
from megatron_xent._lazy.source import Source
from megatron_xent._lazy.token_view import RESHAPES, VIEWS, TokenView, as_index, shares_storage
from megatron_xent._lazy.values import real_logits
from megatron_xent._torch_private import (
    forbid_data_pointer,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    without_subclass_functions,
    without_torch_function,
)

NO_VALUES = (
    "needs the values of LazyLogits, which have none. Give them to a loss of megatron_xent, or "
    "call .materialize() on every tensor-parallel rank"
)
_METADATA = {
    *("__get__", "__hash__", "__len__", "__dir__", "size", "dim", "ndimension", "numel"),
    *("nelement", "element_size", "is_floating_point", "is_complex", "get_device", "is_inference"),
    *("stride", "storage_offset", "is_contiguous", "_is_view"),
}
_PROPERTIES = {"data": "detach", "T": "T", "mT": "mT", "H": "H", "mH": "mH"}  # that aren't metadata
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda", "cpu"}
_PRODUCTS = {"mul", "multiply", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "divide", "true_divide", "__truediv__"}
_IN_PLACE = {f"{name}_": name for name in (*_PRODUCTS, *_QUOTIENTS, "tanh")}
_IN_PLACE |= {"__imul__": "mul", "__itruediv__": "div", "__idiv__": "div"}
_LARGEST_TEMPERATURE = 1e30  # the kernels hold it, and its reciprocal, in fp32


@dataclasses.dataclass
class _Formula:
    """softcap * tanh(z / softcap) / temperature. Views share one, as real ones share a storage."""

    temperature: float
    softcap: float | None
    numel: int
    trains: bool
    is_partly_overwritten: bool = False


class LazyLogits(LazyTensor):
    """A tensor without values, in the shape of the logits that `linear_logits` describes.

    Every loss takes it in place of `LinearLogits`. It absorbs positive Python factors, casts,
    copies, one `tanh`, `detach`, and the indexing and reshaping of its token dimensions. Any other
    operation raises `RuntimeError`. It keeps the grad mode and autocast that it was made under,
    and a use after its operands have been overwritten is an error.
    """

    _source: Source
    _view: TokenView
    _formula: _Formula
    _trains: bool

    def __new__(cls, linear_logits: LinearLogits) -> "LazyLogits":
        if not isinstance(linear_logits, LinearLogits):
            kind = type(linear_logits).__name__
            raise TypeError(f"linear_logits must be LinearLogits, got {kind}")
        return _from_description(linear_logits)

    def __init__(self, linear_logits: LinearLogits) -> None:
        pass

    @torch.compiler.disable(reason="lazy logits have no storage to trace")
    def materialize(self) -> Tensor:
        """This rank's real logits, with their gradient. Call it on every rank of the group."""
        linear = describe(self)
        if linear._stamp is not None:
            check_now(linear._stamp)
        return real_logits(linear, self._source.autocast, self.dtype)

    @torch.compiler.disable(reason="lazy logits have no storage to trace")
    def with_temperature(self, temperature: float | Tensor) -> "LazyLogits":
        """These logits divided by a number, or by a tensor with an entry for each token."""
        linear, source = describe(self, temperature), self._source
        assert linear._origin is not None
        return lazy_logits(Source(linear, source.owner, linear._origin.masked), self.dtype)

    def refuse(self, operation: str) -> NoReturn:
        if (owner := self._source.owner) is not None:
            owner.answer(self, operation, ())
        raise RuntimeError(f"megatron_xent: `{operation}` {NO_VALUES}")

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)

    @classmethod
    @torch.compiler.disable(reason="lazy logits have no storage to trace")
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            name = _PROPERTIES.get(function.__self__.__name__, name)  # type: ignore[attr-defined]
        if name in _METADATA:
            with without_subclass_functions():
                return function(*args, **kwargs)
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if name in _PRODUCTS and isinstance(args[0], Real):
            args = (*args[1:], *kwargs.values(), args[0])
            kwargs = {}
        if args and isinstance(subject := args[0], cls) and kwargs.get("out") is None:
            require_intact(subject)
            result = _absorb(subject, name, function, args[1:], kwargs)
            if result is NotImplemented and (owner := subject._source.owner) is not None:
                result = owner.answer(subject, name, (*args[1:], *kwargs.values()))
            if result is not NotImplemented:
                return result
        elif name in _CASTS or name in RESHAPES:  # a real tensor that takes their dtype or shape
            with without_subclass_functions():
                return function(*args, **kwargs)
        _refuse_first(name, args, kwargs)

    @classmethod
    @torch.compiler.disable(reason="lazy logits have no storage to trace")
    def __torch_dispatch__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        _refuse_first(str(function), args, kwargs)  # reached from C++ and TorchScript


def lazy_logits(source: Source, dtype: torch.dtype | None = None) -> LazyLogits:
    """All the tokens of a product, in its own shape."""
    linear, trains = source.linear, source.trains()
    layout = torch.empty(*source.shape, len(linear.weight), device="meta")
    temperature = 1.0 if isinstance(linear.temperature, Tensor) else linear.temperature
    formula = _Formula(temperature, linear.softcap, layout.numel(), trains)
    dtype = dtype or source.autocast or linear.hidden.dtype
    return _make(source, TokenView(layout, layout), formula, dtype, trains)


def describe(logits: LazyLogits, temperature: float | Tensor = 1.0) -> LinearLogits:
    """What the kernels take, divided by `temperature`. Under sequence parallelism it gathers the
    hidden states, unless the logits still have all their tokens in the product's order."""
    require_intact(logits)
    formula = logits._formula
    linear = logits._source.describe(
        logits._view, formula.temperature, formula.softcap, logits._trains
    )
    if not isinstance(temperature, Tensor) and temperature == 1:
        return linear
    own, linear = linear.temperature, dataclasses.replace(linear, temperature=temperature)
    if not isinstance(own, Tensor) and own == 1:
        return linear
    if isinstance(temperature, Tensor):
        temperature = temperature.double()  # a 16-bit one would round the product
    return dataclasses.replace(linear, temperature=temperature * own)


@torch.compiler.disable(reason="lazy logits have no storage to trace")
def _from_description(linear: LinearLogits) -> LazyLogits:
    if linear._stamp is not None:
        check_now(linear._stamp, linear._stamped or ())
    return lazy_logits(Source(stamped(linear)))


def _make(
    source: Source, view: TokenView, formula: _Formula, dtype: torch.dtype, trains: bool
) -> LazyLogits:
    layout = view.layout
    with without_torch_function():
        logits = make_wrapper_subclass(
            LazyLogits,
            layout.shape,
            layout.stride(),
            dtype=dtype,
            device=source.device,
            requires_grad=trains,
        )
        vars(logits).update(_source=source, _view=view, _formula=formula, _trains=trains)
        if source.linear._stamp is not None:  # then code other than ours and Megatron's sees them
            forbid_data_pointer(logits, f"megatron_xent: `compiled code` {NO_VALUES}")
            if trains:
                logits.register_hook(_refuse_gradient)
    if source.made is not None:
        source.made.append(weakref.ref(logits))
    return logits


def _absorb(logits: LazyLogits, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    """The result of an operation on `logits` that needs no values, or NotImplemented."""
    view, device = logits._view, logits._source.device
    if name in _IN_PLACE:
        return _write(logits, _formula_after(logits, _IN_PLACE[name], args, kwargs))
    if name in _PRODUCTS or name in _QUOTIENTS or name == "tanh":
        if (formula := _formula_after(logits, name, args, kwargs)) is None:
            return NotImplemented
        return _derive(logits, view._replace(layout=view.layout.clone()), formula)
    if name in ("clone", "contiguous", "__deepcopy__"):
        copied = view.layout.clone() if name[0] == "_" else function(view.layout, *args, **kwargs)
        return logits if copied is view.layout else _derive(logits, view._replace(layout=copied))
    if name == "detach":
        return _make(logits._source, view, logits._formula, logits.dtype, False)
    if name in _CASTS:
        return _cast(logits, function, args, kwargs)
    if name == "view" and any(isinstance(it, torch.dtype) for it in (*args, *kwargs.values())):
        return NotImplemented
    if name == "index_select":
        given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
        dim = range(view.layout.dim())[given["dim"]]
        name, args = "__getitem__", ((*[slice(None)] * dim, given["index"].reshape(-1)),)
    if name == "__getitem__":
        args = (as_index(args[0]),)
    if name == "__getitem__" and any(isinstance(entry, Tensor) for entry in args[0]):
        views = view.gather(args[0], device)
    elif name in VIEWS or name in RESHAPES:
        views = view.apply(name, lambda twin: function(twin, *args, **kwargs), device)
    else:
        return NotImplemented
    if isinstance(views, list):
        return tuple(_derive(logits, part) for part in views)
    return NotImplemented if views is None else _derive(logits, views)


def _formula_after(logits: LazyLogits, name: str, args: tuple, kwargs: dict) -> _Formula | None:
    formula = logits._formula
    if name == "tanh":
        if formula.softcap is not None or isinstance(logits._source.linear.temperature, Tensor):
            return None
        return dataclasses.replace(formula, softcap=formula.temperature)
    factor = args[0] if args else kwargs.get("other")
    # Not a tensor, which may want a gradient, and can't be read without waiting for the GPU.
    if not (isinstance(factor, Real) and float(factor) > 0) or kwargs.get("rounding_mode"):
        return None
    temperature = formula.temperature
    temperature = temperature / float(factor) if name in _PRODUCTS else temperature * float(factor)
    if not 1 / _LARGEST_TEMPERATURE < temperature < _LARGEST_TEMPERATURE:
        return None
    return dataclasses.replace(formula, temperature=temperature)


def _write(logits: LazyLogits, after: _Formula | None) -> Any:
    formula = logits._formula
    # A write that autograd doesn't see would change the values, and not their gradient.
    if after is None or (formula.trains and not (logits._trains and torch.is_grad_enabled())):
        return NotImplemented
    if (numel := logits._view.layout.numel()) == formula.numel:
        vars(formula).update(vars(after))
    else:  # the other views now hold two formulas
        formula.is_partly_overwritten = True
        logits._formula = dataclasses.replace(after, numel=numel)
    return logits


def _cast(logits: LazyLogits, function: Callable, args: tuple, kwargs: dict) -> Any:
    """Torch has many ways to spell a cast. An empty tensor shows what this one means."""
    (before, *args), kwargs = tree_map_only(
        LazyLogits,
        lambda it: torch.empty(0, dtype=it.dtype, device=it.device),
        ((logits, *args), kwargs),
    )
    after = function(before, *args, **kwargs)
    if not isinstance(after, Tensor):  # the name of their type
        return after
    if after.dtype not in FLOATS or after.device != before.device:
        return NotImplemented
    if after is before:
        return logits
    view = logits._view._replace(layout=logits._view.layout.clone())
    return _derive(logits, view, dtype=after.dtype)


def _derive(
    logits: LazyLogits,
    view: TokenView,
    formula: _Formula | None = None,
    dtype: torch.dtype | None = None,
) -> LazyLogits:
    formula, trains = formula or logits._formula, logits._trains and torch.is_grad_enabled()
    if not shares_storage(view.layout, logits._view.layout):
        formula = _Formula(formula.temperature, formula.softcap, view.layout.numel(), trains)
    return _make(logits._source, view, formula, dtype or logits.dtype, trains)


def require_intact(logits: LazyLogits) -> None:
    with without_torch_function():
        node = logits.grad_fn
    # `Function.apply` gets past `__torch_function__`, and a fused loss would skip its backward.
    if node is not None:
        logits.refuse(f"{type(node).__name__.removesuffix('Backward')}.apply")
    if logits._formula.is_partly_overwritten:
        logits.refuse("a write to some of the tokens, followed by a use of the others,")


def _refuse_first(operation: str, args: tuple, kwargs: dict | None) -> NoReturn:
    lazy = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LazyLogits))
    for logits in lazy:
        logits.refuse(operation)
    raise RuntimeError(f"megatron_xent: `{operation}` {NO_VALUES}")


def _refuse_gradient(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(f"megatron_xent: `the backward of an autograd function` {NO_VALUES}")
