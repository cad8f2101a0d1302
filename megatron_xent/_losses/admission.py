"""Looks at every tensor of a public call, before any of them reaches a kernel or a tracer."""

import copy
from typing import Any

from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from megatron_xent._inputs.logits import LOGITS, LinearLogits, per_token_input
from megatron_xent._inputs.tensor_kinds import readable
from megatron_xent._lazy.tensor import LazyLogits, describe
from megatron_xent._losses.call_encoding import RECORDS
from megatron_xent._torch_private import (
    FakeTensor,
    detect_fake_mode,
    is_fake,
    is_in_fake_mode,
    is_in_forward_ad,
)

PLAIN_OPTIONS = {type(None), bool, int, float, str}  # which need no look


def admitted(name: str, value: Any) -> Any:
    """An argument, with every tensor in it one that kernels can read, and lazy logits described."""
    if isinstance(value, Tensor):
        if not (isinstance(value, LazyLogits) and name in ("logits", "student", "teacher")):
            return readable(name, value)
        if (owner := value._source.owner) is not None:
            owner.meet(value)
        value = describe(value)
    if not isinstance(value, RECORDS):
        return value
    prefix, given = "" if name == "logits" else f"{name}.", value
    for field, item in vars(given).items():
        if type(item) in PLAIN_OPTIONS:
            continue
        if isinstance(item, Tensor) and (usable := readable(prefix + field, item)) is not item:
            if field == "weight" and given.accumulate_into_main_grad:  # type: ignore[union-attr]
                raise TypeError(
                    f"megatron_xent: {prefix}weight has to be copied before kernels can read it, "
                    "so it can't be used with accumulate_into_main_grad=True"
                )
            value = copy.copy(value)
            vars(value)[field] = usable
    return value


def is_symbolic(logits: object) -> bool:
    """Whether a call is being recorded, as by make_fx or torch.export, or is for shapes alone."""
    if get_proxy_mode() is not None or is_in_fake_mode():
        return True
    if not isinstance(logits, LOGITS):
        return False
    source = per_token_input(logits)
    return type(source) is FakeTensor or source.is_meta


def graph_obstacle(logits: object) -> str | None:
    """Why a call can't be an operator. torch.compile can trace this."""
    if isinstance(logits, LinearLogits) and logits.accumulate_into_main_grad:
        return "accumulate_into_main_grad=True writes to weight.main_grad, which a graph can't see"
    if is_in_forward_ad():
        return "under forward-mode AD a call looks for tangents, which a graph would drop"
    return None


def check_all_fake(tensors: list[Tensor]) -> None:
    mode = detect_fake_mode(tensors)
    if mode and not mode.allow_non_fake_inputs and not all(map(is_fake, tensors)):
        raise TypeError(
            "megatron_xent: under FakeTensorMode or beside a fake tensor, every tensor must be fake"
        )
