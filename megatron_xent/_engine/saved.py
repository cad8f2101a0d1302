"""What autograd and activation checkpointing see of a call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.stamp import sample_of
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.precision import Precision
from megatron_xent._torch_private import (
    disable_dispatch_modes,
    dispatch_modes,
    tree_flatten,
    tree_unflatten,
)
from megatron_xent.kernels.tables import Wanted

_OUTSIDE = nullcontext()
_WITHOUT_TENSORS = (Plan, Precision, Shard, Wanted)


class _Saved(int):
    """A tensor's place among those that autograd holds."""


def save(ctx: Any, state: tuple) -> None:
    """Hand every tensor in nested tuples to autograd, which frees, offloads and guards it."""
    leaves, structure = tree_flatten(state, _is_leaf)
    tensors = [*{id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values()]
    places = {id(tensor): _Saved(index) for index, tensor in enumerate(tensors)}
    ctx.template, ctx.samples = ([places.get(id(leaf), leaf) for leaf in leaves], structure), {}
    for index, tensor in enumerate(tensors):
        if tensor.is_inference():  # which has no version that would show a write
            tensors[index], ctx.samples[index] = _savable(tensor), sample_of(tensor)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> tuple[Any, tuple[Tensor, ...]]:
    """The state, and the tensors in it. A checkpoint lets them be unpacked only once."""
    (leaves, structure), tensors = ctx.template, ctx.saved_tensors
    filled = [tensors[leaf] if type(leaf) is _Saved else leaf for leaf in leaves]
    return tree_unflatten(filled, structure), tensors


def private_graph() -> AbstractContextManager[None]:
    """Hides what autograd saves in here from the caller's checkpointing and offloading."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def without_selective_checkpointing() -> AbstractContextManager[object]:
    """Makes selective checkpointing recompute a call as a whole.

    Otherwise it replays the outputs of single operations, which kernels have since overwritten.
    """
    for mode in dispatch_modes():
        if type(mode).__module__ == "torch.utils.checkpoint":
            return disable_dispatch_modes()
    return _OUTSIDE


def _is_leaf(item: object) -> bool:
    return isinstance(item, _WITHOUT_TENSORS) or not isinstance(item, tuple)


def _savable(tensor: Tensor) -> Tensor:
    """Autograd refuses inference tensors, but takes another view of their memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), *layout)
