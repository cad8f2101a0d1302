"""Tries code that has been put inside Megatron on a few numbers, to see if it changes anything."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megatron_xent._call.read_back import is_capturing
from megatron_xent._engine.saved import private_graph
from megatron_xent.mcore._obstacles import LOSS, is_ours, name_of
from megatron_xent.patching import unwrapped


@functools.lru_cache(16)
def replaced_product(function: Callable, device: torch.device, group: Any) -> str | None:
    """Names a function in the place of Megatron's product, unless it only wraps that."""
    if is_ours(function):
        return None
    off = dict.fromkeys(("gradient_accumulation_fusion", "allreduce_dgrad", "sequence_parallel"))
    weight = _numbers(device, 1, 8)

    def product(hidden: Tensor) -> Tensor:
        return function(hidden, weight, bias=None, tp_group=group, **off)

    is_wrapper = getattr(function, "__module__", None) == layers.__name__
    if is_wrapper and _agree(product, lambda x: x @ weight.T, _numbers(device, 2, 1, 8), 1e-5):
        return None
    names = []
    while function is not None and not is_ours(function):
        names.append(name_of(function))
        function = unwrapped(getattr(function, "__wrapped__", None))
    return f"{' or '.join(names)} replaces the product of ColumnParallelLinear"


def loss_is_cross_entropy(model: Any, head: Any) -> bool:
    """Every rank of the group calls this, and gets the same answer."""
    like, ranks = next(model.parameters()), head.ranks
    if is_capturing(like):
        return False
    # From flat to far beyond any cap, with labels on every shard.
    spreads = torch.tensor([0.1, 1, 10, 100], device=like.device).view(4, 1, 1)
    whole = _numbers(like.device, 4, 2, head.width) * spreads
    labels = torch.linspace(0, head.width - 1, 8, device=like.device).long().view(2, 4)
    width, stock = head.width // ranks, unwrapped(getattr(LanguageModule, LOSS))
    start = head.group.rank() * width if ranks > 1 else 0

    def expected(own: Tensor) -> Tensor:
        logits = whole.slice_scatter(own, -1, start, start + width)
        return torch.nn.functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")

    # Megatron's compiled loss rounds its gradient to bf16.
    own = whole[..., start : start + width]
    agrees = _agree(lambda own: stock(model, labels, own.clone()), expected, own, 1e-2)
    return all(head.of_each_rank(model, int(agrees)))


def _numbers(device: torch.device, *shape: int) -> Tensor:
    with torch.inference_mode(False):
        return (
            torch.arange(torch.Size(shape).numel(), device=device)
            .double()
            .sin()
            .float()
            .view(shape)
        )


def _agree(function: Callable, expected: Callable, values: Tensor, tolerance: float) -> bool:
    """In their values, and to `tolerance` in their gradients."""
    autocast = torch.autocast(values.device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), autocast, private_graph():
        values = values.clone().requires_grad_()
        ours, theirs = expected(values), function(values)
        gradients = [torch.autograd.grad(it.sum(), values)[0] for it in (ours, theirs)]
    error = (gradients[0] - gradients[1]).norm() / gradients[0].norm()
    is_close = torch.allclose(ours, theirs.to(ours.dtype), rtol=1e-5, atol=1e-5)
    return is_close and bool(error < tolerance)
