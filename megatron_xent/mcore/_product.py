"""The output layer's matrix product, held back until it is known who needs it.

`ColumnParallelLinear.forward` leaves the product to a function of its module. Standing in for that
function leaves the layer's class alone, and lets subclasses and ModelOpt's quantizers run as ever.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import get_pg_size, get_tensor_model_parallel_group_if_none
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent.mcore._obstacles import operand_obstacle
from megatron_xent.mcore._override import assigned
from megatron_xent.mcore._seam import PRODUCT_FUNCTIONS
from megatron_xent.mcore._weight_gradient import claim_main_grad

# The kernels never round the logits, so they meet any output_dtype.
_UNDERSTOOD = {"bias", "tp_group", "sequence_parallel", "allreduce_dgrad", "output_dtype"}
_UNDERSTOOD |= {"gradient_accumulation_fusion", "gtp_remat_size", "wgrad_deferral_limit"}


class Product:
    """One call of one of Megatron's product functions, with its arguments by name."""

    def __init__(
        self, function: Callable, hidden: Tensor, weight: Tensor, arguments: dict[str, Any]
    ) -> None:
        self._function, self._arguments = function, arguments
        self.hidden, self.weight, self.bias = hidden, weight, arguments.get("bias")
        self.group = get_tensor_model_parallel_group_if_none(arguments.get("tp_group"))
        self.ranks = get_pg_size(self.group)
        self._sequence_parallel = bool(arguments.get("sequence_parallel"))
        length = len(hidden) * (self.ranks if self._sequence_parallel else 1)
        self.shape = (length, *hidden.shape[1:-1], len(weight))
        self.grad_enabled = torch.is_grad_enabled()
        device = hidden.device.type
        is_cast = torch.is_autocast_enabled(device)
        self._autocast = torch.get_autocast_dtype(device) if is_cast else None
        self.dtype = arguments.get("output_dtype") or self._autocast or hidden.dtype
        self._operand_obstacle = operand_obstacle(hidden, weight, self.bias)
        self._operand_marks = [] if self._operand_obstacle else self._mark_operands()

    def obstacle(self) -> str | None:
        if getattr(self._function, "__module__", None) != layers.__name__:
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            return f"{name} replaces the product of ColumnParallelLinear"
        for name, value in self._arguments.items():
            if name not in _UNDERSTOOD and value is not None and value is not False:
                return f"the product of output_layer is given the argument {name}"
        return self._operand_obstacle

    def operands_have_changed(self) -> bool:
        return self._mark_operands() != self._operand_marks

    def _mark_operands(self) -> list[tuple[int, int]]:
        operands = (x for x in (self.hidden, self.weight, self.bias) if x is not None)
        return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in operands]

    @contextlib.contextmanager
    def as_when_called(self) -> Iterator[None]:
        """Restore the grad mode and autocast under which the layer asked for the product."""
        casts = self._autocast is not None
        with (
            torch.set_grad_enabled(self.grad_enabled),
            torch.autocast(self.hidden.device.type, self._autocast, enabled=casts),
        ):
            yield

    def run_stock(self, hidden: Tensor) -> Tensor:
        return self._function(hidden, self.weight, **self._arguments)

    def describe(self, config: Any, is_untied: bool, **options: Any) -> LinearLogits:
        return LinearLogits(
            self.hidden,
            self.weight,
            bias=self.bias,
            group=self.group,
            sequence_parallel=self._sequence_parallel,
            reduce_hidden_grad=self._sequence_parallel or self._arguments["allreduce_dgrad"],
            accumulate_into_main_grad=claim_main_grad(self.weight, config, is_untied),
            **options,
        )


@contextlib.contextmanager
def intercepting_products(handle: Callable[[Product], Tensor]) -> Iterator[None]:
    """Have `handle` answer for Megatron's product functions, for the length of the block."""

    def intercept(function: Callable) -> Callable:
        def product(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if args:  # not Megatron's own call, which names them
                return function(input, weight, *args, **kwargs)
            return handle(Product(function, input, weight, kwargs))

        product.__dict__ = vars(function)  # where Megatron notes that it has warned
        return product

    with contextlib.ExitStack() as stack:
        for name in PRODUCT_FUNCTIONS:
            stack.enter_context(assigned(layers, name, intercept(getattr(layers, name))))
        yield
