"""When the head's weight gradient goes straight into `main_grad`, which needs no Apex here."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def claim_main_grad(weight: Tensor, config: Any, is_untied: bool) -> bool:
    """Whether the gradient can go there. If so, prepare the weight for it."""
    if not _takes_main_grad(weight, config):
        return False
    # Ahead of backward, where a stock user of this weight would else return garbage.
    vars(weight)["zero_out_wgrad"] = True
    # DDP adds the placeholder gradient to main_grad, which costs nothing if it is sparse.
    # An embedding's own placeholder cannot be summed with a sparse one.
    under_ddp = hasattr(weight, "grad_added_to_main_grad")
    vars(weight)["sparse_placeholder_grad"] = under_ddp and is_untied
    return True


def _takes_main_grad(weight: Tensor, config: Any) -> bool:
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return False
    # Megatron-FSDP allocates main_grad only once it has seen an ordinary gradient.
    if hasattr(weight, "__fsdp_param__") or getattr(weight, "main_grad", None) is None:
        return False
    if config.gradient_accumulation_fusion:
        return True
    # Megatron's DDP would add it there anyway, unless a hook wants to see or change it first.
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return hasattr(weight, "grad_added_to_main_grad") and not has_hooks


def needs_missing_apex(config: Any) -> bool:
    """Whether the constructor of `ColumnParallelLinear` would refuse this configuration."""
    return config.gradient_accumulation_fusion and not layers._grad_accum_fusion_available


def construct_without_apex(
    construct: Callable, layer: Any, *args: Any, config: Any, **kwargs: Any
) -> None:
    """Run a layer's constructor. Without Apex, its stock path gives an ordinary gradient."""
    shown = config
    if needs_missing_apex(config):
        shown = copy.copy(config)
        shown.gradient_accumulation_fusion = False
    construct(layer, *args, config=shown, **kwargs)
    layer.config = config
