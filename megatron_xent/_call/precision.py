"""What a call's dtype allows."""

from typing import NamedTuple

import torch

from megatron_xent.kernels.interface import Kernels

# Tensor cores truncate as they accumulate. Over a whole vocabulary, a large part common to all rows
# of W then leaves 1e-2 of error in dX. GEMMs over so few columns, added in fp32, leave none.
SHORT_SUM = 2048


class Precision(NamedTuple):
    slab: torch.dtype
    # Whether a row's factor can be left out of G, and applied to [N, H] data. Only then can E be
    # kept, which needs bf16's exponent range.
    defers_scale: bool
    # fp16 gradients underflow without the loss scale, which only backward knows.
    can_stream: bool


def precision_of(kernels: Kernels, dtype: torch.dtype, is_linear: bool) -> Precision:
    slab = kernels.slab_dtype(dtype)
    return Precision(
        slab, is_linear and slab != torch.float16, is_linear and dtype != torch.float16
    )
