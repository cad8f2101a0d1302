"""What a model does to its logits elementwise, as far as the kernels can do it too.

Any chain of positive factors with one tanh in it is `scale * softcap * tanh(z / softcap)`.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]  # never in place

_PRODUCTS = {torch.mul, torch.multiply, Tensor.mul, Tensor.multiply}
_PRODUCTS |= {Tensor.__mul__, Tensor.__rmul__}
_PRODUCTS_IN_PLACE = {Tensor.mul_, Tensor.multiply_, Tensor.__imul__}
_QUOTIENTS = {torch.div, torch.divide, torch.true_divide, Tensor.__truediv__}
_QUOTIENTS |= {Tensor.div, Tensor.divide, Tensor.true_divide}
_QUOTIENTS_IN_PLACE = {Tensor.div_, Tensor.divide_, Tensor.true_divide_, Tensor.__itruediv__}
_TANHS_IN_PLACE = {torch.tanh_, Tensor.tanh_}
TANHS = {torch.tanh, Tensor.tanh, *_TANHS_IN_PLACE}
IN_PLACE = _PRODUCTS_IN_PLACE | _QUOTIENTS_IN_PLACE | _TANHS_IN_PLACE

_LARGEST_SCALE = 1e30  # the kernels hold it, and its reciprocal, in fp32


@dataclass
class Transform:
    """The same function twice: as options for the kernels, and as steps for real logits."""

    scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    steps: tuple[Step, ...] = ()

    def __call__(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step(logits)
        return logits

    def then(self, step: Step, **changes: Any) -> "Transform":
        longer = copy.copy(self)
        vars(longer).update(changes, steps=(*self.steps, step))
        return longer

    def absorb(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> "Transform | None":
        """This followed by a torch function of the logits. None if the kernels can't do that."""
        if kwargs.get("out") is not None or kwargs.get("rounding_mode") is not None:
            return None
        named = [kwargs[name] for name in ("input", "other") if name in kwargs]
        first, *others = *args, *named
        if function in TANHS and not others and self.softcap is None:
            return self.then(torch.tanh, softcap=1 / self.scale)
        if len(others) != 1:
            return None
        number = others[0] if isinstance(first, Tensor) else first
        if not _is_positive(number):
            return None
        if function in _PRODUCTS or function in _PRODUCTS_IN_PLACE:
            return self._scaled(lambda logits: logits * number, self.scale * float(number))
        if (function in _QUOTIENTS or function in _QUOTIENTS_IN_PLACE) and number is not first:
            return self._scaled(lambda logits: logits / number, self.scale / float(number))
        return None

    def _scaled(self, step: Step, scale: float) -> "Transform | None":
        return self.then(step, scale=scale) if 1 / _LARGEST_SCALE < scale < _LARGEST_SCALE else None


def _is_positive(value: Any) -> bool:
    """A tensor is not: it may want a gradient, and reading it would wait for the GPU."""
    return isinstance(value, Real) and float(value) > 0
