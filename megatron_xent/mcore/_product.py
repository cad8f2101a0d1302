"""The output layer's matrix product, as a description.

`ColumnParallelLinear.forward` leaves the product to two functions of its module. Wrapping those
leaves the layer's class alone, and lets subclasses and ModelOpt's quantizers run as ever.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent._inputs.tensor_kinds import unsupported_transform, why_unreadable
from megatron_xent.kernels.machine import machine_obstacle
from megatron_xent.mcore._main_grad import claim_main_grad
from megatron_xent.mcore._obstacles import PRODUCTS
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.patching import wrap_once

# Set while an output layer runs. It takes a product's arguments, and gives its result, or None.
MAKE_LAZY: ContextVar[Callable | None] = ContextVar("megatron_xent_product", default=None)

# The kernels never round the logits, so they meet any output_dtype.
_UNDERSTOOD = {"bias", "tp_group", "sequence_parallel", "allreduce_dgrad", "output_dtype"}
_UNDERSTOOD |= {"gradient_accumulation_fusion", "gtp_remat_size", "wgrad_deferral_limit"}


def install() -> None:
    for name in PRODUCTS:
        wrap_once(layers, name, _multiply)


def _multiply(
    stock: Callable, /, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    # Megatron's own call names the other arguments.
    make_lazy = None if args or torch.compiler.is_compiling() else MAKE_LAZY.get()
    logits = None if make_lazy is None else make_lazy(input, weight, kwargs)
    return stock(input, weight, *args, **kwargs) if logits is None else logits


def obstacle(hidden: Tensor, weight: Tensor, arguments: dict[str, Any]) -> str | None:
    """Why only Megatron's own function can give this product."""
    for name, value in arguments.items():
        if name not in _UNDERSTOOD and value is not None and value is not False:
            return f"the product of output_layer is given the argument {name}"
    operands = {"its weight": weight, "its input": hidden, "its bias": arguments.get("bias")}
    for name, operand in operands.items():
        if operand is not None and why_unreadable(name, operand):
            return f"the kernels can't read {name} ({type(operand).__name__} on {operand.device})"
    return machine_obstacle(hidden) or unsupported_transform()


def describe(
    hidden: Tensor,
    weight: Tensor,
    arguments: dict[str, Any],
    config: Any,
    options: HeadOptions,
    is_untied: bool = False,
    softcap: float | None = None,
) -> LinearLogits:
    is_sliced = bool(arguments.get("sequence_parallel"))
    return LinearLogits(
        hidden,
        weight,
        bias=arguments.get("bias"),
        softcap=softcap,
        vocab_size=options.vocab_size,
        group=get_tensor_model_parallel_group_if_none(arguments.get("tp_group")),
        sequence_parallel=is_sliced,
        reduce_hidden_grad=is_sliced or arguments["allreduce_dgrad"],
        accumulate_into_main_grad=claim_main_grad(weight, config, is_untied),
        memory_budget=options.memory_budget,
        fp8_backward=options.fp8_backward,
        backward_samples=options.backward_samples,
    )
