"""Notices a write to the operands between the moment that logits were described and their use.

A stamp is a tensor whose storage is the key to what was noted. So it survives
`dataclasses.replace`, and passes through a compiled graph without a guard on any version.
"""

import dataclasses
import weakref
from collections.abc import Callable, Collection
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.logits import LinearLogits, operands_of
from megatron_xent._inputs.read_back import ReadBack, is_capturing
from megatron_xent._inputs.tensor_kinds import is_freed

_FIELDS = ("hidden", "weight", "bias")
_OPERANDS = [*product(("logits", "student", "teacher"), _FIELDS)]  # a code is 1 + a place here
_FEWEST_SAMPLED = 1 << 14

Listener = Callable[[str], None]


class _Noted(NamedTuple):
    tensor: Tensor
    version: int | None
    # Optimizers, DDP's buffers and `.data` all write without moving the version.
    sample: Tensor


_noted: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[str, _Noted]]
_noted = weakref.WeakKeyDictionary()
_listeners: weakref.WeakKeyDictionary[torch.UntypedStorage, Listener] = weakref.WeakKeyDictionary()


@torch.compiler.disable(reason="a graph can't read version counters")
def stamped(logits: LinearLogits, on_plan: Listener | None = None) -> LinearLogits:
    """`on_plan` is told the schedule of each loss on these logits."""
    stamp, operands = torch.zeros(1, device="cpu"), operands_of(logits)
    _noted[stamp.untyped_storage()] = {
        field: _Noted(tensor, _version(tensor), sample_of(tensor))
        for field, tensor in operands.items()
        if tensor is not None
    }
    if on_plan is not None:
        _listeners[stamp.untyped_storage()] = on_plan
    return dataclasses.replace(logits, _stamp=stamp, _stamped=operands)


def listener_of(logits: object) -> Listener | None:
    stamp = getattr(logits, "_stamp", None)
    return None if stamp is None else _listeners.get(stamp.untyped_storage())


def stamped_among(named: dict[str, object]) -> dict[str, LinearLogits]:
    return {
        name: it
        for name, it in named.items()
        if isinstance(it, LinearLogits) and it._stamp is not None
    }


def mark_overwritten(name: str, logits: LinearLogits, code: Tensor) -> None:
    """Set `code`, on the device, if an operand of the argument `name` has changed."""
    assert logits._stamp is not None
    for field, noted in _noted.get(logits._stamp.untyped_storage(), {}).items():
        used = getattr(logits, field)
        is_picked = field == "hidden" and logits._origin is not None  # maybe after the write
        if is_picked or (used is not None and _shares_storage(used, noted.tensor)):
            _mark(name, field, noted, noted.tensor, code)
        elif field in (logits._stamped or ()):  # a graph's own write gives it a new address
            _mark(name, field, noted, used, code)


def check_now(stamp: Tensor, fields: Collection[str] = _FIELDS) -> None:
    """For a use that has no census to travel with. It waits for the GPU."""
    operands = _noted[stamp.untyped_storage()]
    code = operands["weight"].sample.new_zeros(1, dtype=torch.int64)
    for field, noted in operands.items():
        if field in fields:
            _mark("logits", field, noted, noted.tensor, code)
    raise_if_overwritten(ReadBack(code).own(0))


def _shares_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _mark(name: str, field: str, noted: _Noted, now: Tensor, code: Tensor) -> None:
    own = 1 + _OPERANDS.index((name, field))
    if _version(noted.tensor) == noted.version and not is_freed(now):
        code.masked_fill_(differs(now, noted.sample), own)
    elif is_capturing(code):  # then nobody reads the code
        raise_if_overwritten(own)
    else:
        code.fill_(own)


def raise_if_overwritten(code: int) -> None:
    if code:
        name, field = _OPERANDS[code - 1]
        raise RuntimeError(
            f"megatron_xent: the {field} of `{name}` has been overwritten since the logits "
            "were made: compute the loss first. To keep LinearLogits for later, use "
            f"dataclasses.replace(logits, {field}=logits.{field}.clone())"
        )


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def differs(tensor: Tensor, sample: Tensor) -> Tensor:
    """On the sample's device: whether the tensor has changed since that was taken."""
    now = sample_of(tensor)
    if (now.shape, now.device) != (sample.shape, sample.device):
        return sample.new_ones((), dtype=torch.bool)
    return (now != sample).any()


def sample_of(tensor: Tensor) -> Tensor:
    """An entry or more of every row, from all columns in turn. As bytes, so that NaN equals NaN."""
    width = tensor.shape[-1] if tensor.dim() > 1 else 1
    step = max(min(width, tensor.numel() // _FEWEST_SAMPLED), 1)
    step -= step % 2 == 0  # widths are even, and a step that divides one would stay in few columns
    places = torch.arange(0, tensor.numel(), step, device=tensor.device)
    return tensor.detach().take(places).view(torch.uint8)
