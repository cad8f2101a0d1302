"""Saves nested tuples and dataclasses for backward.

Every tensor in them goes to autograd, which frees it, offloads it, and notices writes to it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megatron_xent._call.plan import Plan
from megatron_xent._call.shard import Shard

_WITHOUT_TENSORS = (Plan, Shard)  # not worth walking


class _Place(int):
    """An index into `ctx.saved_tensors`."""


def save(ctx: Any, state: tuple[object, ...]) -> None:
    tensors: list[Tensor] = []

    def put(tensor: Tensor) -> object:
        if tensor.is_inference():  # autograd refuses these, but takes another view of their memory
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            tensor = blank.set_(tensor.untyped_storage(), *layout)
        tensors.append(tensor)
        return _Place(len(tensors) - 1)

    ctx.state = _replace_leaves(state, Tensor, put)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> Any:
    return _replace_leaves(ctx.state, _Place, ctx.saved_tensors.__getitem__)


def private_graph() -> AbstractContextManager[None]:
    """Hides what autograd saves in here from the caller's checkpointing and offloading."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _replace_leaves(tree: Any, kind: type, function: Callable[[Any], object]) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) is tuple:
        return tuple([_replace_leaves(item, kind, function) for item in tree])
    if isinstance(tree, _WITHOUT_TENSORS) or not hasattr(tree, "__dataclass_fields__"):
        return tree
    twin = object.__new__(type(tree))
    for name, item in vars(tree).items():
        is_plain = item is None or type(item) in (int, bool)
        vars(twin)[name] = item if is_plain else _replace_leaves(item, kind, function)
    return twin
