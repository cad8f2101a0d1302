"""Why a head has to stay stock, as far as can be told before it runs. None means that nothing is
in the way. Causes are in words for the user."""

import functools
import sys
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common.language_module import language_module
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel.layers import ColumnParallelLinear
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module

from megatron_xent._call.tensor_kinds import unsupported_transform, why_unreadable
from megatron_xent.kernels.machine import machine_obstacle
from megatron_xent.mcore._culprit import method_name
from megatron_xent.mcore._override import Override
from megatron_xent.mcore._seam import LOSS_METHOD

# These need real logits, or bit-for-bit stock results.
_CONFIG_OPTIONS = ("batch_invariant_mode", "mtp_kl_loss_weight", "config_logger_dir")
# Two of Megatron-FSDP's, which read no values, and ours.
_HARMLESS_HOOKS = (
    "create_custom_backward_hook.<locals>.forward_hook",
    "_release_module_fp8_transpose_cache",
    "PatchedHead._cap_and_mask",
)
_METHODS_WITH_LOGITS = ("forward", "_postprocess", "_scale_logits")
_METHODS_WITH_LABELS = ("forward", "_postprocess", LOSS_METHOD)
_LOSS_SLOT = "vocab_parallel_cross_entropy"
# Megatron's implementations of plain cross-entropy, and its arguments that don't change the loss.
_PLAIN_LOSSES = {
    *(_LOSS_SLOT, "fused_vocab_parallel_cross_entropy", "unfused_cross_entropy"),
    *("te_cross_entropy", "liger_cross_entropy"),
}
_PLAIN_LOSS_ARGUMENTS = {"cuda_graph_capturable", "grad_fp8_format"}


class Vouched(functools.partial):
    """A hook on the layer, or a loss method on the model, that an adapter knows to be no obstacle.

    Such a hook only keeps the logits: see `PatchedHead.keep_for_later`. Such a method returns what
    the class's method does, or reads no logits.
    """


def projection_obstacle(layer: Any) -> str | None:
    """What makes the layer's own forward more than a sharded matrix product."""
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "gtp_remat_size is above 1"
    if layer.explicit_expert_comm:
        return "is_expert is set on the output layer"
    if not is_megatrons(forward := ColumnParallelLinear.forward):
        return f"{name_of(forward)} replaces the forward of ColumnParallelLinear"
    chosen = (name for name in _CONFIG_OPTIONS if getattr(layer.config, name, None))
    return next((f"{name} is set" for name in chosen), None)


def operand_obstacle(hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> str | None:
    """What only torch's own operations can multiply, such as a quantised weight or an AMD GPU's."""
    operands = {"its weight": weight, "its input": hidden, "its bias": bias}
    for name, operand in operands.items():
        if operand is not None and why_unreadable(name, operand):
            return f"the kernels can't read {name} ({type(operand).__name__} on {operand.device})"
    return machine_obstacle(hidden) or unsupported_transform()


def layer_obstacle(model: Any) -> str | None:
    """What keeps the product of a model's output layer from being held back."""
    layer = model.output_layer
    # The other kinds of model ignore this option.
    if isinstance(model, GPTModel) and getattr(model.config, "fp8_output_proj", False):
        return "fp8_output_proj is set"
    if isinstance(model, FSDPModule) or isinstance(layer, FSDPModule):
        return "torch FSDP2 (use_torch_fsdp2) reshards the head's weight"
    linears = [part for part in layer.modules() if isinstance(part, ColumnParallelLinear)]
    if not linears:
        return f"{method_name(layer, 'forward')} does not use a ColumnParallelLinear"
    found = (*map(_interception_obstacle, [layer, *linears]), *map(projection_obstacle, linears))
    return next(filter(None, found), None) or _observer_obstacle()


def fsdp_obstacle(model: Module, weight: Tensor | None = None) -> str | None:
    """For a loss after the model's call. The weight tells of a wrapper around `model`."""
    kinds = {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    if kinds & {"MegatronFSDP", "FsdpModule"} or hasattr(weight, "__fsdp_param__"):
        return "Megatron-FSDP holds the head's weight only while the model runs"
    return None


def _interception_obstacle(layer: Module) -> str | None:
    """Who was put on this very layer, most likely to see the logits' values."""
    if "forward" in vars(layer):
        return f"output_layer has a forward of its own, {name_of(layer.forward)}"
    for hooks in (layer._forward_hooks, layer._backward_hooks, layer._backward_pre_hooks):
        for hook in hooks.values():
            if not (isinstance(hook, Vouched) or name_of(hook).endswith(_HARMLESS_HOOKS)):
                return f"output_layer has a hook, {name_of(hook)}"
    return None


def _observer_obstacle() -> str | None:
    # The module is absent before 0.20, and loaded by the models from then on.
    observation = sys.modules.get("megatron.core.tensor_observation")
    for kind in ("output_logits", "mtp_logits"):
        if observation and observation.is_observing_tensor(kind):
            return f"a tensor observer reads {kind}"
    return None


def loss_obstacle(model: Any) -> str | None:
    """What makes Megatron's own loss method anything but plain cross-entropy."""
    if not is_megatrons(method := getattr(language_module.LanguageModule, LOSS_METHOD)):
        return f"{name_of(method)} replaces LanguageModule.{LOSS_METHOD}"
    places: list[tuple[Any, str]]
    if hasattr(model, _LOSS_SLOT):  # from 0.20 on. The kernel behind it moved in 0.21
        kernels = sys.modules.get("megatron.core.ops.loss.cross_entropy")
        places = [(model, _LOSS_SLOT), (kernels or tensor_parallel.cross_entropy, _LOSS_SLOT)]
    else:
        places = [(tensor_parallel, _LOSS_SLOT), (language_module, f"fused_{_LOSS_SLOT}")]
    for owner, name in places:
        function = getattr(owner, name, None)
        if function is not None and not _is_plain_loss(function):
            where = getattr(owner, "__name__", type(owner).__name__)
            return f"{where}.{name} is {name_of(function)}, not Megatron's plain cross-entropy"
    return None


def _is_plain_loss(function: Any) -> bool:
    if isinstance(function, functools.partial):
        is_plain = not function.args and function.keywords.keys() <= _PLAIN_LOSS_ARGUMENTS
        return is_plain and _is_plain_loss(function.func)
    return is_megatrons(function) and function.__name__ in _PLAIN_LOSSES


def runs_foreign_code(model: Any) -> bool:
    """Whether code that is not Megatron's may stand between the product and the loss."""
    own = ("megatron.core.", "megatron_xent.")
    if not all(type(part).__module__.startswith(own) for part in (model, model.output_layer)):
        return True
    return _has_foreign_methods(model, _METHODS_WITH_LOGITS)


def foreign_code_sees_labels(model: Any) -> bool:
    """Whether code that is not Megatron's gets the labels on their way to the loss."""
    hooks = model._forward_pre_hooks.values()
    return not all(map(is_megatrons, hooks)) or _has_foreign_methods(model, _METHODS_WITH_LABELS)


def _has_foreign_methods(model: Any, names: tuple[str, ...]) -> bool:
    """Among these of its class, or among any that were set on the instance."""
    methods = (getattr(type(model), name, None) for name in names)
    if not all(map(is_megatrons, filter(None, methods))):
        return True
    shadowing = (value for name, value in vars(model).items() if hasattr(type(model), name))
    return any(it.rival() if isinstance(it, Override) else callable(it) for it in shadowing)


def is_megatrons(function: Any) -> bool:
    """By its globals, since a wrapper often copies the name and module of what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("megatron.core.")


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"{name_of(function.func)} with {', '.join(function.keywords) or 'arguments'} bound"
    return getattr(function, "__qualname__", type(function).__name__)
