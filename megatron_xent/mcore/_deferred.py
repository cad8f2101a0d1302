"""A tensor without storage that stands for the logits, between the output layer and the loss.

Megatron calls the layer first and hands over the labels later. In between it may scale the logits
(muP), and afterwards read their maximum (MTP's metrics). The stand-in answers those itself. Any
other use runs the stock layer, so that results never depend on this trick.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_xent import LinearLogits

_METADATA = {
    Tensor.dim,
    Tensor.is_floating_point,
    Tensor.numel,
    Tensor.size,
    *(
        getattr(Tensor, name).__get__
        for name in ("device", "dtype", "grad_fn", "is_cuda", "ndim", "requires_grad", "shape")
    ),
}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}


@dataclasses.dataclass(frozen=True)
class Projection:
    """One call of the output layer, and the ways to carry it out."""

    fused: LinearLogits
    stock: Callable[[Tensor], Tensor]  # from hidden states to real logits
    warn: Callable[[str], None]
    shape: tuple[int, ...]
    dtype: torch.dtype
    scale: float = 1.0
    batch_first: bool = False
    # Megatron-FSDP's gradient hooks, which only note the moment. None refuses to take any.
    signals: list[Callable] | None = None

    def logits(self, temperature: float | Tensor = 1.0) -> LinearLogits:
        """The scaled logits, sequence first."""
        return dataclasses.replace(self.fused, temperature=temperature / self.scale)

    def signal_backward_of(self, result: Tensor) -> None:
        """Move the hooks to the tensor whose gradient leads into the layer's backward."""
        for hook in self.signals or ():
            result.register_hook(hook)

    def run_stock(self, hidden: Tensor) -> Tensor:
        logits = self.stock(hidden)
        logits = logits if self.scale == 1 else logits * self.scale
        return logits.transpose(0, 1).contiguous() if self.batch_first else logits


class DeferredLogits(Tensor):
    """This rank's [s, b, V] logits, for as long as nobody has needed their values."""

    projection: Projection
    grad_enabled: bool
    dense: Tensor | None = None
    shard_max: tuple[Tensor, Tensor] | None = None  # set by a fused loss that found the maxima

    def materialize(self, reader: str) -> Tensor:
        if self.dense is None:
            self.projection.warn(f"`{reader}` reads the logits")
            with torch.set_grad_enabled(self.grad_enabled):
                self.dense = self.projection.run_stock(self.projection.fused.hidden)
            self.projection.signal_backward_of(self.dense)
        return self.dense

    def _answer(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that needs no logits, or NotImplemented."""
        projection = self.projection
        if function is Tensor.view_as and args and args[0] is self:
            return self
        if function is Tensor.register_hook and projection.signals is not None:
            return projection.signals.extend(args)
        operands = (*args, *kwargs.values())
        if len(operands) > 2 or any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented
        if function in _PRODUCTS and len(args) == 1 and not kwargs and args[0] > 0:
            return defer(dataclasses.replace(projection, scale=projection.scale * args[0]))
        if function is Tensor.contiguous and not operands:
            return self
        if projection.batch_first:
            return NotImplemented
        if function is Tensor.transpose and operands == (0, 1):
            sequence, batch, *rest = projection.shape
            shape = (batch, sequence, *rest)
            return defer(dataclasses.replace(projection, shape=shape, batch_first=True))
        if self.shard_max is not None and operands == (-1,):
            if function in (torch.max, Tensor.max):
                return torch.return_types.max(self.shard_max)
            if function in (torch.argmax, Tensor.argmax):
                return self.shard_max[1]
        return NotImplemented

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0].dense is None:
            answer = args[0]._answer(function, args[1:], kwargs)
            if answer is not NotImplemented:
                return answer
        reader = torch.overrides.resolve_name(function) or function.__name__
        args, kwargs = tree_map_only(cls, lambda logits: logits.materialize(reader), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        # Reached from C++ only, below autograd: the gradient goes through _Defer.backward.
        args, kwargs = tree_map_only(
            cls, lambda logits: logits.materialize(str(function)).detach(), (args, kwargs or {})
        )
        return function(*args, **kwargs)


class _Defer(torch.autograd.Function):
    """Ties the stand-in to the layer's inputs.

    Someone else's `Function.apply(stand_in)` bypasses `__torch_function__`, and its gradient would
    be lost without this edge. The fused loss starts from the inputs, so it never comes this way.
    """

    @staticmethod
    def forward(ctx: Any, projection: Projection, *inputs: Tensor | None) -> DeferredLogits:
        ctx.projection = projection
        return Tensor._make_wrapper_subclass(
            DeferredLogits,
            projection.shape,
            dtype=projection.dtype,
            device=projection.fused.hidden.device,
        )

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        fused = ctx.projection.fused
        hidden = fused.hidden.detach().requires_grad_()
        with torch.enable_grad():
            logits = ctx.projection.run_stock(hidden)
        inputs: tuple[Any, ...] = (None, hidden, fused.weight, fused.bias)
        wanted = [
            tensor for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed
        ]
        grads = iter(torch.autograd.grad(logits, wanted, grad_logits, allow_unused=True))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


def defer(projection: Projection) -> DeferredLogits:
    fused = projection.fused
    logits = _Defer.apply(projection, fused.hidden, fused.weight, fused.bias)
    logits.projection, logits.grad_enabled = projection, torch.is_grad_enabled()
    return logits
