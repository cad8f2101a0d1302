"""Notices a write to a weight between the moment that logits were described and their use.

A stamp is a tensor whose storage is the key to what was noted. So it survives
`dataclasses.replace`, and passes through a compiled graph without a guard on any version.
"""

import weakref

import torch
from torch import Tensor

_noted: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[str, tuple[Tensor, int]]]
_noted = weakref.WeakKeyDictionary()


@torch.compiler.disable(reason="a graph can't read version counters")
def stamp_of(**tensors: Tensor | None) -> Tensor:
    stamp = torch.zeros(1, device="cpu")
    _noted[stamp.untyped_storage()] = {
        field: (tensor, tensor._version)
        for field, tensor in tensors.items()
        if tensor is not None and not tensor.is_inference()  # which has no counter
    }
    return stamp


def check_stamp(name: str, logits: object, stamp: Tensor) -> None:
    for field, (tensor, version) in _noted.get(stamp.untyped_storage(), {}).items():
        used = getattr(logits, field)  # `replace` may have put a copy there
        if tensor._version != version and used is not None and used.data_ptr() == tensor.data_ptr():
            raise RuntimeError(
                f"megatron_xent: the {field} of `{name}` has been overwritten since model_logits "
                f"described it: compute the loss first, or keep a copy with "
                f"dataclasses.replace(logits, {field}=logits.{field}.clone())"
            )
