"""A tensor without storage that stands for the logits, between the product and the loss.

Megatron calls the layer first and hands over the labels later. In between a model may scale, cast
or cap the logits, and afterwards read their maximum (MTP's metrics). The stand-in answers those
itself. Any other use runs the stock product, so that results never depend on this trick.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_xent._call.arguments import FLOATS
from megatron_xent._call.tensor_kinds import LazyTensor
from megatron_xent.mcore._culprit import calling_method, calling_module
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._product import Product
from megatron_xent.mcore._stock_path import cap_and_mask
from megatron_xent.mcore._transform import IN_PLACE, Transform

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "is_meta", "layout", "ndim", "shape")
_METADATA = {
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.element_size),
    *(Tensor.is_floating_point, Tensor.get_device, torch.is_floating_point, torch.numel),
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "grad_fn", "requires_grad")),
}
_DATA = vars(torch._C.TensorBase)["data"].__get__
_CASTS = ("bfloat16", "clone", "cuda", "double", "float", "half", "to", "type", "type_as")
NO_POINTER = "megatron_xent: compiled code asks for the address of logits that were never formed"


class Projection:
    """A product that was held back, and all the logits that have been derived from it."""

    def __init__(self, product: Product, on_read: Callable[[str], None]) -> None:
        self.product, self.on_read = product, on_read
        self.derived: weakref.WeakSet[_Values] = weakref.WeakSet()
        self.is_formed = False
        # Megatron-FSDP's gradient hooks, which only note the moment that backward arrives.
        self.signals: list[Callable] = []
        # Set once a model has returned the stand-in to a framework; see _lazy.py.
        self.describe: Callable | None = None

    def defer(self) -> "DeferredLogits":
        return _stand_in(_Values(self, Transform()), self.product.dtype, batch_first=False)

    def form(self) -> None:
        """Give values to every stand-in at once, so that a later write reaches no other."""
        if self.is_formed:
            return
        with self.product.as_when_called(), torch._C.DisableTorchFunction():
            logits = self.product.run_stock(self.product.hidden)
            self.signal_backward_of(logits)
            for values in self.derived:
                values.dense = values.transform(logits)
                values.first_node = values.dense.grad_fn
        self.is_formed = True

    def signal_backward_of(self, result: Tensor) -> None:
        """Move the hooks to the tensor whose gradient leads into the layer's backward."""
        for hook in self.signals:
            result.register_hook(hook)


@dataclasses.dataclass(eq=False)
class _Values:
    """What a stand-in shares with its views, as real tensors share their storage."""

    projection: Projection
    transform: Transform
    is_batch_major: bool = False  # in memory
    dense: Tensor | None = None  # [s, b, V]
    first_node: Any = None  # the grad_fn that `dense` was formed with
    shard_max: tuple[Tensor, Tensor] | None = None  # set by a fused loss that found the maxima

    def __post_init__(self) -> None:
        self.projection.derived.add(self)


class DeferredLogits(LazyTensor):
    """This rank's [s, b, V] logits, for as long as nobody has needed their values."""

    shared: _Values
    batch_first: bool
    _node: Any  # the grad_fn that we gave it
    _dense_node: Any = None  # the grad_fn of the real logits that it was last linked to

    @property
    def is_pending(self) -> bool:
        """Whether the product and the transform still tell all: values and gradient."""
        # An autograd function's forward runs without grad mode, and has a backward of its own.
        has_lost_grad = self.shared.projection.product.grad_enabled and not torch.is_grad_enabled()
        return self.is_untouched and not has_lost_grad

    @property
    def is_untouched(self) -> bool:
        return self.shared.dense is None and self.grad_fn is self._node

    def capped_and_masked(self, options: HeadOptions) -> "DeferredLogits":
        transform, group = self.shared.transform, self.shared.projection.product.group
        changes: dict[str, Any] = {"vocab_size": options.vocab_size}
        if options.softcap is not None:
            changes["softcap"] = options.softcap / transform.scale
        step = functools.partial(cap_and_mask, options=options, group=group)
        return self._derive(transform.then(step, **changes))

    def materialize(self, reader: str) -> Tensor:
        values = self.shared
        if values.dense is None:
            values.projection.on_read(f"{calling_method()} needs the logits for `{reader}`")
            values.projection.form()
        self._keep_histories_together()
        return self._dense()

    def _dense(self) -> Tensor:
        dense = self.shared.dense
        assert dense is not None
        if not self.batch_first:
            return dense
        # Autograd refuses a view that was taken without grad mode, once someone writes to it.
        return (dense if torch.is_grad_enabled() else dense.detach()).transpose(0, 1)

    def _keep_histories_together(self) -> None:
        """Writes in place give a tensor a new grad_fn. The stand-in and its values both need it."""
        values = self.shared
        assert values.dense is not None
        is_stale = values.dense.grad_fn is not (self._dense_node or values.first_node)
        if not torch.is_grad_enabled():
            if is_stale and self._node is not None:
                self._node.register_prehook(_refuse_stale_gradient)
            return
        if self.grad_fn is not self._node:
            _TakeHistory.apply(self._dense(), self)
        elif is_stale:
            _TakeHistory.apply(self, self._dense())
        self._node, self._dense_node = self.grad_fn, values.dense.grad_fn

    def _derive(
        self, transform: Transform, dtype: torch.dtype | None = None, **changes: Any
    ) -> "DeferredLogits":
        values = dataclasses.replace(self.shared, transform=transform, shard_max=None, **changes)
        return _stand_in(values, dtype or self.dtype, self.batch_first)

    def _answer(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that needs no logits, or NotImplemented."""
        values = self.shared
        operands = (*args[1:], *kwargs.values())
        is_subject = bool(args) and args[0] is self
        if is_subject and values.shard_max and not self.batch_first and _are(operands, -1):
            needs_gradient = self.requires_grad and torch.is_grad_enabled()
            if function in (torch.max, Tensor.max) and not needs_gradient:
                return torch.return_types.max(values.shard_max)
            if function in (torch.argmax, Tensor.argmax):
                return values.shard_max[1]
        if not self.is_pending:
            return NotImplemented
        if transform := values.transform.absorb(function, args, kwargs):
            if function not in IN_PLACE:
                return self._derive(transform)
            vars(values.transform).update(vars(transform))  # which views and `_Defer` hold too
            values.shard_max = None
            return self
        if not is_subject:
            return NotImplemented
        if function is torch.clone or any(function is getattr(Tensor, name) for name in _CASTS):
            return self._cast(function, args, kwargs)
        if function is Tensor.view_as and operands[0] is self:
            return self
        if function is Tensor.register_hook and "megatron_fsdp" in calling_module():
            return values.projection.signals.extend(operands)
        if function == _DATA and calling_module() == "megatron.core.transformer.module":
            return torch.empty(0, dtype=self.dtype, device=self.device)  # Float16Module's type test
        if function is Tensor.contiguous and not operands:
            if self.batch_first == values.is_batch_major or 1 in self.shape[:2]:
                return self
            step = _batch_major if self.batch_first else Tensor.contiguous
            return self._derive(values.transform.then(step), is_batch_major=self.batch_first)
        swaps_tokens = self.dim() == 3 and (_are(operands, 0, 1) or _are(operands, 1, 0))
        if function in (torch.transpose, Tensor.transpose) and swaps_tokens:
            return _stand_in(values, self.dtype, not self.batch_first)
        return NotImplemented

    def _cast(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Torch has many ways to spell a cast. An empty tensor shows what this one means."""
        args, kwargs = tree_map_only(
            DeferredLogits,
            lambda logits: torch.empty(0, dtype=logits.dtype, device=logits.device),
            (args, kwargs),
        )
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if result is args[0]:
            return self
        if (dtype := result.dtype) not in FLOATS or result.device != self.device:
            return NotImplemented
        step = functools.partial(Tensor.to, dtype=dtype, copy=True)
        return self._derive(self.shared.transform.then(step), dtype)

    @classmethod
    @torch.compiler.disable(reason="the stand-in has no storage to trace")
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        for operand in (*args, *kwargs.values()):
            if isinstance(operand, cls):
                if (answer := operand._answer(function, args, kwargs)) is not NotImplemented:
                    return answer
                break
        reader = torch.overrides.resolve_name(function) or function.__name__
        real = tree_map_only(cls, lambda logits: logits.materialize(reader), (args, kwargs))
        result = function(*real[0], **real[1])
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, cls):
                leaf._keep_histories_together()
        # An autograd function that writes in place has to return the tensor that it was given.
        is_own_write = args and result is real[0][0] and reader.endswith("_")
        return args[0] if is_own_write and not torch.is_grad_enabled() else result

    @classmethod
    @torch.compiler.disable(reason="the stand-in has no storage to trace")
    def __torch_dispatch__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        # Reached from C++ only, below autograd: the gradient goes through the stand-in's grad_fn.
        def read(logits: DeferredLogits) -> Tensor:
            with torch.overrides.enable_reentrant_dispatch(), torch.no_grad():
                return logits.materialize(str(function)).detach()

        args, kwargs = tree_map_only(cls, read, (args, kwargs or {}))
        return function(*args, **kwargs)


def _are(operands: tuple, *numbers: int) -> bool:
    return all(isinstance(operand, int) for operand in operands) and operands == numbers


def _batch_major(logits: Tensor) -> Tensor:
    return logits.transpose(0, 1).contiguous().transpose(0, 1)


def _stand_in(values: _Values, dtype: torch.dtype, batch_first: bool) -> DeferredLogits:
    product = values.projection.product
    inputs = product.hidden, product.weight, product.bias
    with torch.set_grad_enabled(product.grad_enabled):
        logits = _Defer.apply(product, values.transform, dtype, batch_first, *inputs)
    logits.shared, logits.batch_first, logits._node = values, batch_first, logits.grad_fn
    return logits


class _Defer(torch.autograd.Function):
    """Ties a stand-in to the layer's inputs.

    Someone else's `Function.apply(stand_in)` bypasses `__torch_function__`, and its gradient would
    be lost without this edge. The fused loss starts from the inputs, so it never comes this way.
    """

    @staticmethod
    def forward(
        ctx: Any,
        product: Product,
        transform: Transform,
        dtype: torch.dtype,
        batch_first: bool,
        *inputs: Tensor | None,
    ) -> DeferredLogits:
        ctx.product, ctx.transform, ctx.batch_first = product, transform, batch_first
        shape = product.shape
        logits = Tensor._make_wrapper_subclass(
            DeferredLogits,
            (shape[1], shape[0], *shape[2:]) if batch_first else shape,
            dtype=dtype,
            device=product.hidden.device,
        )
        # Or a C++ extension would be handed a null pointer.
        with torch._C.DisableTorchFunctionSubclass():
            storage = logits.untyped_storage()._cdata
        torch._C._set_storage_data_ptr_access_error_msg(storage, NO_POINTER)
        ctx.set_materialize_grads(False)
        return logits

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_logits is None:
            return (None,) * len(ctx.needs_input_grad)
        product = ctx.product
        hidden = product.hidden.detach().requires_grad_()
        with product.as_when_called():
            logits = ctx.transform(product.run_stock(hidden))
            logits = logits.transpose(0, 1) if ctx.batch_first else logits
        inputs: tuple[Any, ...] = (*[None] * 4, hidden, product.weight, product.bias)
        wanted = [
            tensor for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed
        ]
        grads = iter(torch.autograd.grad(logits, wanted, grad_logits, allow_unused=True))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


class _TakeHistory(torch.autograd.Function):
    """From now on, the gradient of `target` goes to `source`, which has the same values."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(target)
        ctx.set_materialize_grads(False)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


def _refuse_stale_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    if any(gradient is not None for gradient in gradients):
        raise RuntimeError(
            "megatron_xent: the logits were changed through a view, and then given to an autograd "
            "function. Write to the logits themselves, or pass that function the view."
        )
