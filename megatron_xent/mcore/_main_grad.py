"""When the head's weight gradient goes straight into `main_grad`, which needs no Apex here."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megatron_xent._inputs.main_grad import YIELDS_TO_HOOKS, has_hooks
from megatron_xent._inputs.read_back import is_capturing


def claim_main_grad(weight: Tensor, config: Any, is_untied: bool) -> bool:
    """Whether the gradient can go there. If so, prepare the weight for it."""
    under_ddp = hasattr(weight, "grad_added_to_main_grad")
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return False
    # Megatron-FSDP allocates main_grad only once it has seen an ordinary gradient.
    if hasattr(weight, "__fsdp_param__") or getattr(weight, "main_grad", None) is None:
        return False
    if not (under_ddp or config.gradient_accumulation_fusion):
        return False
    # Ahead of backward, where a stock user of this weight would else return garbage.
    vars(weight)["zero_out_wgrad"] = True
    # Megatron's DDP would add it there anyway, unless a hook wants to see or change it first.
    vars(weight)[YIELDS_TO_HOOKS] = not config.gradient_accumulation_fusion
    # DDP adds the placeholder gradient to main_grad, which costs nothing if it is sparse.
    # An embedding's own placeholder cannot be summed with a sparse one.
    vars(weight)["sparse_placeholder_grad"] = under_ddp and is_untied
    return True


def hook_takes_gradient(weight: Tensor, config: Any, group: dist.ProcessGroup) -> bool:
    """Under sequence parallelism, on any rank of `group`: they must all gather X at one point."""
    if config.gradient_accumulation_fusion:
        return False
    if not config.sequence_parallel:
        return has_hooks(weight)
    # The host can't wait during a CUDA graph's capture, so the warm-up's answer stands.
    if not is_capturing(weight):
        hooked = torch.full((1,), int(has_hooks(weight)), device=weight.device)
        dist.all_reduce(hooked, group=group)
        vars(weight)["is_hooked_on_any_rank"] = bool(hooked)
    return vars(weight).get("is_hooked_on_any_rank", True)


def construct_without_apex(
    construct: Callable, layer: Any, *args: Any, config: Any, **kwargs: Any
) -> None:
    """Run a layer's constructor. Without Apex, its stock path gives an ordinary gradient."""
    shown = config
    if config.gradient_accumulation_fusion and not layers._grad_accum_fusion_available:
        shown = copy.copy(config)
        shown.gradient_accumulation_fusion = False
    construct(layer, *args, config=shown, **kwargs)
    layer.config = config
