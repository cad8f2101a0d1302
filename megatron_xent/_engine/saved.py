"""What autograd and activation checkpointing see of a call."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from megatron_xent._call.plan import Plan
from megatron_xent._call.precision import Precision
from megatron_xent._call.shard import Shard
from megatron_xent._call.stamp import sample_of
from megatron_xent.kernels.tables import Wanted

_OUTSIDE = nullcontext()
_WITHOUT_TENSORS = frozenset({type(None), bool, int, float, Plan, Precision, Shard, Wanted})

# A tuple's type, its items without the tensors, and where saved tensors or other templates go.
_Template = tuple[type, list[Any], list[tuple[int, "int | _Template"]]]


def save(ctx: Any, state: tuple) -> None:
    """Hand every tensor in nested tuples to autograd, which frees, offloads and guards it."""
    tensors: list[Tensor] = []
    ctx.template, ctx.samples = _template(state, tensors, {}), {}
    for index, tensor in enumerate(tensors):
        if tensor.is_inference():  # which has no version that would show a write
            tensors[index], ctx.samples[index] = _savable(tensor), sample_of(tensor)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> tuple[Any, tuple[Tensor, ...]]:
    """The state, and the tensors in it. A checkpoint lets them be unpacked only once."""
    tensors = ctx.saved_tensors
    return _fill(ctx.template, tensors), tensors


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


def _template(tree: tuple, tensors: list[Tensor], places: dict[int, int]) -> _Template:
    items = list(tree)
    holes: list[tuple[int, Any]] = []
    for index, item in enumerate(tree):
        if type(item) in _WITHOUT_TENSORS:
            continue
        if isinstance(item, tuple):
            holes.append((index, _template(item, tensors, places)))
            items[index] = None
        elif isinstance(item, Tensor):
            if id(item) not in places:
                places[id(item)] = len(tensors)
                tensors.append(item)
            holes.append((index, places[id(item)]))
            items[index] = None
    return type(tree), items, holes


def _fill(template: _Template, tensors: tuple[Tensor, ...]) -> tuple:
    kind, blank, holes = template
    items = blank.copy()
    for index, hole in holes:
        items[index] = tensors[hole] if isinstance(hole, int) else _fill(hole, tensors)
    return tuple.__new__(kind, items)


def _savable(tensor: Tensor) -> Tensor:
    """Autograd refuses inference tensors, but takes another view of their memory."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), *layout)
