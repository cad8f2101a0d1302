"""One plan for each signature: what a call works out from its logits' metadata alone.

The number of tokens is no part of a signature, since packing changes it in every call. A plan is a
cache and no state: it holds no tensor and no process group, and making it again gives the same.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from megatron_xent._inputs.logits import (
    LinearLogits,
    Logits,
    autocast_of,
    budget_of,
    per_token_input,
    samples_of,
)
from megatron_xent._inputs.shard import Shard
from megatron_xent._plan.budget import Sizes
from megatron_xent._plan.precision import Precision, precision_of
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.machine import require_kernels

_MOST_PLANS = 256  # only a program that keeps changing an option gets there


@dataclass(frozen=True, slots=True)
class HeadPlan:
    kernels: Kernels
    precision: Precision
    needed: tuple[bool, bool, bool]  # which of source, weight and bias get a gradient
    budget: int
    softcap: float | None = None
    autocast: torch.dtype | None = None  # what the operands are cast to
    reduce_hidden_grad: bool = True
    permits_fp8: bool = False
    samples: int = 0  # that forward draws from each row of G. 0 for an exact backward, or none
    dx_samples: int = 0  # in its place, where dW stays exact: backward draws them for dX alone
    softmaxes: dict[Hashable, Sizes] = field(default_factory=dict)  # filled by `softmax_sizes`


_plans: dict[Hashable, HeadPlan] = {}


def plan_head(logits: Logits, shard: Shard, exact_dw: bool) -> HeadPlan:
    """Logits that are refused get no plan, so they are refused in every call."""
    signature = _signature(logits, shard, exact_dw)
    if (plan := _plans.get(signature)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[signature] = _make_plan(logits, exact_dw)
    return plan


def _signature(logits: Logits, shard: Shard, exact_dw: bool) -> Hashable:
    """All that `_make_plan` and `softmax_sizes` read."""
    source = per_token_input(logits)
    shared = source.dtype, source.device, _needed(logits), shard.most_columns, logits.softcap
    if not isinstance(logits, LinearLogits):
        return shared
    return (
        shared,
        logits.weight.dtype,
        autocast_of(logits),
        logits.memory_budget,
        logits.reduce_hidden_grad,
        logits.fp8_backward,
        logits.backward_samples,
        exact_dw,
    )


def _needed(logits: Logits) -> tuple[bool, bool, bool]:
    if not torch.is_grad_enabled():
        return False, False, False
    if not isinstance(logits, LinearLogits):
        return logits.values.requires_grad, False, False
    trains_bias = logits.bias is not None and logits.bias.requires_grad
    return logits.hidden.requires_grad, logits.weight.requires_grad, trains_bias


def _make_plan(logits: Logits, exact_dw: bool) -> HeadPlan:
    source, needed = per_token_input(logits), _needed(logits)
    kernels = kernels_for(source)
    softcap = None if logits.softcap is None else float(logits.softcap)
    if not isinstance(logits, LinearLogits):
        precision = precision_of(kernels, source.dtype, is_linear=False)
        return HeadPlan(kernels, precision, needed, budget_of(logits), softcap)
    autocast = autocast_of(logits)
    if autocast is None and source.dtype != logits.weight.dtype:
        raise TypeError(
            f"hidden has dtype {source.dtype}, but weight has {logits.weight.dtype}: "
            "cast one of them, or use torch.autocast"
        )
    require_kernels(source)
    asked = samples_of(logits) if any(needed) else 0
    samples, dx_samples = (0, asked) if exact_dw else (asked, 0)
    return HeadPlan(
        kernels=kernels,
        precision=precision_of(
            kernels, autocast or source.dtype, is_linear=True, is_sampled=samples > 0
        ),
        needed=needed,
        budget=budget_of(logits),
        softcap=softcap,
        autocast=autocast,
        reduce_hidden_grad=bool(logits.reduce_hidden_grad),
        permits_fp8=logits.fp8_backward,
        samples=samples,
        dx_samples=dx_samples,
    )
