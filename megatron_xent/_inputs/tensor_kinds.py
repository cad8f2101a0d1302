"""Which tensors a kernel can read. It sees an address and strides, and nothing of a subclass."""

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, Replicate, Shard

from megatron_xent._torch_private import (
    AsyncCollectiveTensor,
    FakeTensor,
    FunctionalTensor,
    NestedTensor,
    are_functorch_transforms_active,
    has_storage,
    is_in_forward_ad,
)


class LazyTensor(Tensor):
    """The base of `LazyLogits`, which are an argument of a loss only as its logits."""

    def refuse(self, operation: str) -> NoReturn:
        raise NotImplementedError


IS_BATCHED = "is batched or wrapped, as by is_grads_batched or torch.func: use a loop"
_PLAIN = (Tensor, torch.nn.Parameter)
_OF_TRACERS = (FakeTensor, FunctionalTensor)


def check_kind(name: str, tensor: Tensor) -> None:
    """Refuse what no call can take, traced or not. torch.compile can trace this."""
    if complaint := _wrong_kind(name, tensor):
        if isinstance(tensor, LazyTensor):
            tensor.refuse(f"the argument {name}")
        raise TypeError(f"megatron_xent: {complaint}")


def readable(name: str, tensor: Tensor) -> Tensor:
    """`tensor` if its memory holds its values. Otherwise a differentiable copy, or an error."""
    is_ordinary = type(tensor) in _PLAIN and has_storage(tensor)
    if not is_ordinary or tensor.is_nested or tensor.is_meta or is_in_forward_ad():
        if isinstance(tensor, LazyTensor):
            tensor.refuse(f"the argument {name}")
        if isinstance(tensor, AsyncCollectiveTensor):
            tensor = tensor.clone()
        if complaint := why_unreadable(name, tensor):
            raise TypeError(f"megatron_xent: {complaint}")
    if tensor._is_zerotensor():
        return tensor.clone()
    if is_freed(tensor):
        raise freed(name)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def why_unreadable(name: str, tensor: Tensor) -> str | None:
    """What `readable` would refuse `tensor` for, short of freed storage."""
    if type(tensor) not in _PLAIN and isinstance(tensor, AsyncCollectiveTensor):
        return None
    if complaint := _wrong_kind(name, tensor):
        return complaint
    if tensor.is_meta:
        return f"{name} is on device meta, and so has no values"
    if type(tensor) in _OF_TRACERS:
        return f"{name} is a {type(tensor).__name__}, and so has no values"
    if not has_storage(tensor):
        return f"{name} {IS_BATCHED}"
    if is_in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None:
        return f"{name} has a tangent, but forward-mode AD is not supported"
    return None


def is_freed(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def freed(name: str) -> ValueError:
    return ValueError(
        f"megatron_xent: the storage of {name} has been freed or moved, as FSDP and offloading do: "
        "it must be in place for the loss, and again for its backward"
    )


def check_transforms() -> None:
    if complaint := unsupported_transform():
        raise RuntimeError(f"megatron_xent: {complaint}")


def unsupported_transform() -> str | None:
    """One that is under way, and would miss what the kernels do."""
    if are_functorch_transforms_active():
        return "torch.func's transforms (vmap, grad, jvp, functionalize) are not supported"
    if torch.jit.is_tracing():
        return "torch.jit.trace is not supported: use torch.compile or torch.export"
    return None


def _wrong_kind(name: str, tensor: Tensor) -> str | None:
    kind = type(tensor)
    if kind not in _PLAIN:
        if isinstance(tensor, DTensor):
            return f"{name} is a DTensor: {_advice_for_dtensor(name, tensor)}"
        if isinstance(tensor, AsyncCollectiveTensor):
            return None
        if issubclass(kind, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
            return f"{name} belongs to a lazy module that has not been initialised"
        # Even with storage, such a subclass may mean other values than those in it.
        intercepts = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if intercepts and kind not in (*_OF_TRACERS, NestedTensor):
            how = "" if kind.dequantize is Tensor.dequantize else f", such as {name}.dequantize()"
            return (
                f"{name} has type {kind.__name__}, a subclass whose values kernels can't read: "
                f"pass a plain tensor{how}"
            )
    if tensor.is_nested:
        return f"{name} is a nested tensor: pack its tokens into a plain one, or pad them"
    if tensor.layout != torch.strided:
        return f"{name} has layout {tensor.layout}: pass {name}.to_dense()"
    return None


def _advice_for_dtensor(name: str, tensor: DTensor) -> str:
    """FSDP and tensor parallelism both split a weight's rows, so a placement can't tell which."""
    field, last = name.split(".")[-1], tensor.dim() - 1
    split = [it for it in tensor.placements if not isinstance(it, Replicate)]
    dims = [it.dim % tensor.dim() if type(it) is Shard else None for it in split]
    local = f"pass {name}.to_local()"
    if field in ("weight", "bias"):
        if dims == [0]:
            otherwise = (
                f"only if tensor parallelism splits it, {local} and the tensor-parallel group"
            )
        else:
            otherwise = f"if all its ranks see the same tokens, pass {name}.full_tensor()"
        return (
            "under FSDP, compute the loss inside the forward of the module that fully_shard has "
            f"wrapped it in, where it is gathered; {otherwise}"
        )
    if not dims:
        return local
    if field in ("values", "support") and dims == [last]:
        return f"it is split by vocabulary, so {local} and the tensor-parallel group"
    if field == "hidden" and dims == [0] and last > 0:
        return f"{local}, with sequence_parallel=True if the tensor-parallel group splits it"
    return f"pass {name}.full_tensor(), or {name}.to_local() if it is split by data parallelism"
