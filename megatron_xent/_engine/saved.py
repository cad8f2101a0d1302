"""What autograd and activation checkpointing see of a call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.stamp import sample_of
from megatron_xent._torch_private import (
    disable_dispatch_modes,
    dispatch_modes,
)
from megatron_xent.kernels.tables import Wanted

_OUTSIDE = nullcontext()
_WITHOUT_TENSORS = {Shard, Wanted}
# A tuple's type, its fields, and for each that is missing a tensor's place or another template.
_Template = tuple[type[tuple], list[Any], list[tuple[int, Any]]]


def save(ctx: Any, tensors: list[Any]) -> None:
    """Hand tensors to autograd, which frees, offloads and guards them."""
    ctx.samples = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_inference():  # it has no version to show a write
            tensors[index], ctx.samples[index] = _savable(tensor), sample_of(tensor)
    ctx.save_for_backward(*tensors)


def without_tensors(record: tuple, tensors: list[Tensor], places: dict[int, int]) -> _Template:
    """Moves every tensor in nested tuples to `tensors`. `places` has those that are there, by id.

    torch's pytree would take a third of a small call's time.
    """
    fields = list(record)
    holes: list[tuple[int, Any]] = []
    for index, field in enumerate(record):
        if field is None:
            continue
        if isinstance(field, tuple):
            if type(field) not in _WITHOUT_TENSORS:
                fields[index] = None
                holes.append((index, without_tensors(field, tensors, places)))
        elif isinstance(field, Tensor):
            fields[index] = None
            holes.append((index, place := places.setdefault(id(field), len(tensors))))
            if place == len(tensors):
                tensors.append(field)
    return type(record), fields, holes


def with_tensors(template: _Template, tensors: tuple[Tensor, ...]) -> tuple:
    kind, fields, holes = template
    fields = fields.copy()
    for index, hole in holes:
        fields[index] = tensors[hole] if type(hole) is int else with_tensors(hole, tensors)
    return tuple.__new__(kind, fields)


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


def _savable(tensor: Tensor) -> Tensor:
    """Autograd refuses inference tensors, but takes another view of their memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), *layout)
