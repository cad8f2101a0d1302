"""What a call's dtype allows."""

from typing import NamedTuple

import torch

from megatron_xent.kernels.interface import Kernels


class Precision(NamedTuple):
    slab: torch.dtype
    # Whether a row's factor can be left out of G, and applied to [N, H] data. Only then can E
    # serve as G, which needs bf16's exponent range.
    defers_scale: bool
    # fp16 gradients underflow without the loss scale, which only backward knows.
    can_stream: bool


def precision_of(
    kernels: Kernels, dtype: torch.dtype, is_linear: bool, is_sampled: bool = False
) -> Precision:
    slab = kernels.slab_dtype(dtype)
    if is_sampled and slab == torch.float16:  # no GEMM reads it, so it can have bf16's range
        slab = torch.bfloat16
    return Precision(
        slab, is_linear and slab != torch.float16, is_linear and dtype != torch.float16
    )
