"""What autograd and activation checkpointing see of a call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

_OUTSIDE = nullcontext()


class _Place(int):
    """An index into `ctx.saved_tensors`."""


def save(ctx: Any, state: tuple) -> None:
    """Hand every tensor in nested tuples to autograd, which frees, offloads and guards it."""
    places: dict[Tensor, _Place] = {}
    ctx.state = _with_places(state, places)
    ctx.save_for_backward(*[_savable(x) if x.is_inference() else x for x in places])


def restore(ctx: Any) -> Any:
    return _with_tensors(ctx.state, ctx.saved_tensors)


def private_graph() -> AbstractContextManager[None]:
    """Hides what autograd saves in here from the caller's checkpointing and offloading."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def without_selective_checkpointing() -> AbstractContextManager[object]:
    """Makes selective checkpointing recompute a call as a whole.

    Otherwise it replays the outputs of single operations, which kernels have since overwritten.
    """
    for mode in _python_dispatch._get_current_dispatch_mode_stack():
        if type(mode).__module__ == "torch.utils.checkpoint":
            return _python_dispatch._disable_current_modes()
    return _OUTSIDE


def _with_places(tree: tuple, places: dict[Tensor, _Place]) -> tuple:
    items = list(tree)
    for index, item in enumerate(items):
        if item is None:
            continue
        if isinstance(item, tuple):
            items[index] = _with_places(item, places)
        elif issubclass(type(item), Tensor):
            items[index] = places.setdefault(item, _Place(len(places)))
    return tuple.__new__(type(tree), items)


def _with_tensors(tree: tuple, tensors: tuple[Tensor, ...]) -> tuple:
    items = list(tree)
    for index, item in enumerate(items):
        if type(item) is _Place:
            items[index] = tensors[item]
        elif isinstance(item, tuple):
            items[index] = _with_tensors(item, tensors)
    return tuple.__new__(type(tree), items)


def _savable(tensor: Tensor) -> Tensor:
    """Autograd refuses inference tensors, but takes another view of their memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), *layout)
