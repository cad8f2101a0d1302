"""z = softcap * tanh(raw / softcap), and its slope. The hardware's tanh has only 11 good bits."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product
from megatron_xent.kernels.gpu.constants import LOG2E
from megatron_xent.kernels.gpu.instructions import fast_reciprocal, saturated_difference

_LARGEST_QUICK_CAP = 64.0


def caps_quickly(block: Block) -> bool:
    return isinstance(block, Product) and is_quick_cap(block.softcap, block.weight)


def is_quick_cap(softcap: float | None, weight: Tensor | None) -> bool:
    """Whether the short formula will do, which an epilogue can hide behind the MMAs.

    It is off by 2e-7 of the cap, however small the logit. Under the caps that models use, tensor
    cores lose as much in summing a logit. Forward and recompute must choose alike.
    """
    is_moderate = softcap is not None and softcap <= _LARGEST_QUICK_CAP
    return is_moderate and weight is not None and weight.itemsize == 2


@triton.jit
def capped(raw: tl.tensor, softcap: tl.tensor, QUICK: tl.constexpr = False) -> tl.tensor:
    if QUICK:
        growth = tl.exp2(raw * (2 * LOG2E / softcap))
        raw = tl.fma(fast_reciprocal(1.0 + growth), -2.0 * softcap, softcap)
    elif softcap is not None:
        ratio = raw * (1.0 / softcap)
        decay = tl.exp2(tl.abs(ratio) * (-2 * LOG2E))
        large = tl.fdiv(1.0 - decay, 1.0 + decay) * tl.where(raw < 0, -softcap, softcap)
        # Near 0 that difference cancels, and the series is exact to fp32.
        square = ratio * ratio
        series = tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15)
        series = tl.fma(tl.fma(series, square, -1 / 3), square, 1.0)
        raw = tl.where(square < 1 / 16, raw * series, large)
    return raw


@triton.jit
def times_slope(gradient: tl.tensor, z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Carry a gradient back through `capped`, whose result was `z`. A masked `z` gives 0."""
    if softcap is not None:
        tanh = z * (1.0 / softcap)
        gradient *= saturated_difference(1.0, tanh, tanh)
    return gradient
