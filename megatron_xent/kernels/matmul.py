"""The backward GEMMs, in cuBLAS. They accumulate in fp32 and round once."""

import torch
from torch import Tensor

from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.tables import accumulator_dtype

# Tensor cores truncate as they accumulate. Over a whole vocabulary, a large part common to all rows
# of W then leaves 1e-2 of error in dX. GEMMs over so few columns, added in fp32, leave none.
SHORT_SUM = 2048
_UPCAST_SPAN = 4096  # bounds the copies that upcasting makes


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """out = left @ right, or out += left @ right."""
    if out.dtype == left.dtype == right.dtype:
        torch.addmm(out, left, right, beta=int(add), out=out)
    elif out.is_cuda and out.dtype == torch.float32 and left.dtype == right.dtype != torch.float64:
        torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)
    else:
        _matmul_upcast(out, left, right, add)


def _matmul_upcast(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    wide = accumulator_dtype(torch.promote_types(left.dtype, out.dtype))
    for rows in spans(len(out), _UPCAST_SPAN):
        # Never in `out`'s strides: cuBLASLt refuses those of a transposed matrix's single row.
        total = out.new_zeros(out[rows].shape, dtype=wide)
        if add:
            total += out[rows]
        for inner in spans(len(right), _UPCAST_SPAN):
            total.addmm_(left[rows, inner].to(wide), right[inner].to(wide))
        out[rows] = total
