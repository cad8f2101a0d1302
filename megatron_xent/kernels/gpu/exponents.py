"""Takes capped logits z to exponents z * to_log2, at any temperature.

Kernels subtract a base from an exponent in one FMA. From FAR on, fp32 can't hold a base that is
near enough. There `to_log2` is raised to a power of two, so that the top's exponent is exact and
is its own base. That only lowers other logits' powers. They are at least one fp32 step below the
top, which is FAR / 2 ** 24 = 16 in the exponent, and so had next to no probability.
"""

import triton
import triton.language as tl

from megatron_xent.kernels.gpu.constants import LN2, LOG2E

FAR = tl.constexpr(2.0**28)


@triton.jit
def is_far(exponent: tl.tensor) -> tl.tensor:
    return tl.abs(exponent) >= FAR


@triton.jit
def factor_near(exponent: tl.tensor, to_log2: tl.tensor) -> tl.tensor:
    """What stands for `to_log2` among logits whose top, or base, has this exponent."""
    raised = (to_log2.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
    return tl.where(is_far(exponent), raised.to(tl.float32, bitcast=True), to_log2)


@triton.jit
def is_masked(z: tl.tensor, to_log2: tl.tensor) -> tl.tensor:
    """Whether fp32 can't hold the exponent, as for the lowest number, which callers write for -inf.

    A low temperature doesn't make a logit so.
    """
    return z * tl.minimum(to_log2, LOG2E) <= -(2.0**127)


@triton.jit
def in_nats(z: tl.tensor, to_log2: tl.tensor) -> tl.tensor:
    """z / temperature in fp64, with exactly the factor that the exponentials got."""
    return z.to(tl.float64) * (to_log2.to(tl.float64) * LN2)
