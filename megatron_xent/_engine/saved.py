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


def save(ctx: Any, state: tuple) -> None:
    """Hand every tensor in nested tuples to autograd, which frees, offloads and guards it."""
    tensors: list[Tensor] = []
    ctx.template, ctx.samples = _with_places(state, tensors, {}), {}
    for index, tensor in enumerate(tensors):
        if tensor.is_inference():  # which has no version that would show a write
            tensors[index], ctx.samples[index] = _savable(tensor), sample_of(tensor)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> tuple[Any, tuple[Tensor, ...]]:
    """The state, and the tensors in it. A checkpoint lets them be unpacked only once."""
    tensors = ctx.saved_tensors
    return _with_tensors(ctx.template, tensors), tensors


# Not torch's pytree, which takes a third of a small call's time.
def _with_places(record: tuple, tensors: list[Tensor], places: dict[int, int]) -> _Template:
    fields = list(record)
    holes: list[tuple[int, Any]] = []
    for index, field in enumerate(record):
        if field is None:
            continue
        if isinstance(field, tuple):
            if type(field) not in _WITHOUT_TENSORS:
                fields[index] = None
                holes.append((index, _with_places(field, tensors, places)))
        elif isinstance(field, Tensor):
            fields[index] = None
            holes.append((index, place := places.setdefault(id(field), len(tensors))))
            if place == len(tensors):
                tensors.append(field)
    return type(record), fields, holes


def _with_tensors(template: _Template, tensors: tuple[Tensor, ...]) -> tuple:
    kind, fields, holes = template
    fields = fields.copy()
    for index, hole in holes:
        fields[index] = tensors[hole] if type(hole) is int else _with_tensors(hole, tensors)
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
