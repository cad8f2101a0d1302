"""Forces the FP8 backward, and reads its kernels' layout independently of them."""

import contextlib

import torch

from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent.kernels.fp8 import BLOCK, OPERAND_LIMIT


@contextlib.contextmanager
def in_fp8():
    with ForcedFp8() as forced:
        yield
    forced.require_a_run()


def padded_slab(values):
    """A copy of `values` in memory that is padded to whole blocks, with NaN."""
    shape = [-(-size // BLOCK) * BLOCK for size in values.shape]
    return values.new_full(shape, torch.nan)[: len(values), : values.shape[1]].copy_(values)


def both_layouts(slab):
    """What a split slab holds for dX and for dW, each as [rows, columns] with its padding."""
    rows, columns = (-(-size // BLOCK) for size in slab.shape)
    memory = slab.as_strided((rows * BLOCK, columns * BLOCK), slab.stride())
    blocks = memory.view(torch.float8_e5m2).float().view(rows, BLOCK, columns, 2, BLOCK)
    straight, turned = blocks.unbind(3)
    return [it.reshape(rows * BLOCK, -1) for it in (straight, turned.permute(0, 3, 2, 1))]


def multiply_in_torch(out, tail, transposed, units, operand, add, pieces=1):
    """Stands in for the Gluon GEMM, which has no interpreter. Sums in fp64."""
    straight, turned = both_layouts(tail)
    left = (turned.T if transposed else straight)[: len(out) // pieces].double()
    right = operand.values.T.double() * operand.tops / OPERAND_LIMIT
    cuts = [piece * (len(right) // BLOCK) // pieces * BLOCK for piece in range(1, pieces)]
    parts = zip(left.tensor_split(cuts, 1), right.tensor_split(cuts), strict=True)
    product = torch.cat([a @ b * (1 if units is None else units[:, None]) for a, b in parts])
    out.copy_(out + product if add else product)
