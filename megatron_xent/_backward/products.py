"""The products that backward takes with one slab of G."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.fp8 import Fp8Slab
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent.kernels.matmul import SHORT_SUM, matmul_into
from megatron_xent.kernels.sizes import spans

AnySlab = Tensor | Fp8Slab | SparseGradient


def add_hidden_product(out: Tensor, slab: Tensor, weight: Tensor, add: bool, short: bool) -> None:
    """out (+)= G W, in sums of SHORT_SUM columns if `short`."""
    columns = weight.shape[0]
    if not (short or columns % 8):
        return matmul_into(out, slab, weight, add=add)
    for piece in _aligned_pieces(columns, SHORT_SUM if short else columns):
        matmul_into(out, slab[:, piece], weight[piece], add=add or piece.start > 0)


class WeightProduct(NamedTuple):
    """out (+)= G' (diag(scale) X). Nothing in backward reads it, so it can run at any time
    before its slab is overwritten."""

    out: Tensor
    slab: AnySlab
    hidden: Tensor  # diag(scale) X; or X for the other forms of G, which hold their own scale
    add: bool

    def run(self) -> None:
        out, slab, hidden, add = self
        if not isinstance(slab, Tensor):
            return slab.add_weight_product(out, hidden, add)
        columns = out.shape[0]
        if not columns % 8:
            return matmul_into(out, slab.t(), hidden, add=add)
        for piece in _aligned_pieces(columns, columns):
            matmul_into(out[piece], slab[:, piece].t(), hidden, add=add)


def bias_product(slab: Tensor, scale: Tensor) -> Tensor:
    """scale @ G. The scale is split into a high and a low part, each exact in the slab's dtype."""
    high = scale.to(slab.dtype)
    sums = scale.new_empty(2, slab.shape[1])
    matmul_into(sums, torch.stack([high, (scale - high).to(slab.dtype)]), slab, add=False)
    return sums.sum(0)


def _aligned_pieces(columns: int, step: int) -> list[slice]:
    """cuBLAS is several times slower on other than a multiple of 8, so the odd columns go alone."""
    aligned = columns // 8 * 8
    return spans(aligned, step) + spans(columns, 8, aligned)
