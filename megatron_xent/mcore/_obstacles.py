"""Why a head has to stay stock, in words for the user. None means that nothing is in the way."""

import sys
import warnings
import weakref
from typing import Any

import torch.distributed as dist
from megatron.core.tensor_parallel import layers
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module

# These need real logits, another kind of layer, or bit-for-bit stock results.
_CONFIG_OPTIONS = (
    "fp8_output_proj",
    "defer_embedding_wgrad_compute",
    "batch_invariant_mode",
    "mtp_kl_loss_weight",
    "config_logger_dir",
)
# Megatron-FSDP's hooks. One asks to be told when backward reaches the layer; neither reads values.
_BACKWARD_SIGNAL = "create_custom_backward_hook.<locals>.forward_hook"
_HARMLESS_HOOKS = (_BACKWARD_SIGNAL, "_release_module_fp8_transpose_cache")


def config_obstacle(config: Any) -> str | None:
    return next((f"{name} is set" for name in _CONFIG_OPTIONS if getattr(config, name, None)), None)


def projection_obstacle(layer: Any) -> str | None:
    """What makes the layer's own forward more than a sharded matrix product."""
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "gtp_remat_size is above 1"
    if layer.explicit_expert_comm:
        return "is_expert is set on the output layer"
    for method in (layers.ColumnParallelLinear.forward, layer._forward_impl):
        if getattr(method, "__globals__", None) is not vars(layers):
            return f"{_name(method)} replaces the forward of ColumnParallelLinear"
    return config_obstacle(layer.config)


def interception_obstacle(model: Module, layer: Module, fused_forward: Any) -> str | None:
    """Who stands between the layer and the loss, and may need the logits' values."""
    if isinstance(model, FSDPModule) or isinstance(layer, FSDPModule):
        return "torch FSDP2 (use_torch_fsdp2) reshards the head's weight"
    if "forward" in vars(layer):
        return f"output_layer has a forward of its own, {_name(layer.forward)}"
    if type(layer).forward is not fused_forward:
        return f"output_layer is a {type(layer).__name__}, with a forward of its own"
    for hooks in (layer._forward_hooks, layer._backward_hooks, layer._backward_pre_hooks):
        for hook in hooks.values():
            if not _name(hook).endswith(_HARMLESS_HOOKS):
                return f"output_layer has a hook, {_name(hook)}"
    # The module is absent before 0.20, and loaded by the models from then on.
    observation = sys.modules.get("megatron.core.tensor_observation")
    for kind in ("output_logits", "mtp_logits"):
        if observation and observation.is_observing_tensor(kind):
            return f"a tensor observer reads {kind}"
    return None


def awaits_backward(layer: Module) -> bool:
    return any(_name(hook).endswith(_BACKWARD_SIGNAL) for hook in layer._forward_hooks.values())


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


class StockPathWarnings:
    """Warns once for each cause."""

    def __init__(self, config: Any) -> None:
        self._given: set[str] = set()
        self._pipelined = config.pipeline_model_parallel_size > 1

    def __call__(self, cause: str) -> None:
        if cause in self._given:
            return
        self._given.add(cause)
        # Megatron's scripts mute UserWarning on all ranks but 0, which a pipeline leaves headless.
        muted = self._pipelined and dist.is_initialized() and dist.get_rank() > 0
        category = RuntimeWarning if muted else UserWarning
        warnings.warn(f"megatron_xent: the LM head stays stock: {cause}", category, stacklevel=2)


_WARNINGS: weakref.WeakKeyDictionary[Module, StockPathWarnings] = weakref.WeakKeyDictionary()


def warnings_of(model: Any) -> StockPathWarnings:
    """A model's warnings, which are not repeated when it is patched again."""
    return _WARNINGS.setdefault(model, StockPathWarnings(model.config))
