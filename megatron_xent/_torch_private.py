"""The private functions and classes of torch that the package uses, so that a new torch breaks one
file. Only CUDA's, which other builds lack, stay with their callers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import graph_break
from torch._dynamo.exc import TorchDynamoException
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.modules.module import _global_forward_hooks as global_forward_hooks
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "AsyncCollectiveTensor",
    "FakeTensor",
    "FunctionalTensor",
    "NestedTensor",
    "TorchDynamoException",
    "detect_fake_mode",
    "disable_dispatch_modes",
    "dispatch_modes",
    "global_forward_hooks",
    "graph_break",
    "is_fake",
    "tree_leaves",
    "tree_map_only",
]

are_functorch_transforms_active = torch._C._are_functorch_transforms_active
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
current_backward = torch._C._current_graph_task_id
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
will_engine_execute_node = torch._C._will_engine_execute_node
without_torch_function = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def applier_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python, which serves only the transforms that we refuse."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def checkpoint_hook() -> Callable | None:
    """What saves tensors for the innermost non-reentrant checkpoint, if one is under way."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


def forbid_data_pointer(tensor: torch.Tensor, message: str) -> None:
    """Or a C++ extension would be handed a null pointer for a tensor without storage."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def can_swap(tensor: torch.Tensor) -> bool:
    """Whether `torch.utils.swap_tensors` takes it. Autograd must not hold it, for one."""
    with without_torch_function():
        holders = tensor._use_count()  # type: ignore[attr-defined]
    return holders == 1 and not weakref.getweakrefs(tensor)


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0
