"""Which of the two forward GEMM kernels takes a weight. Both give the same bits."""

import warnings

import triton
from torch import Tensor

from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.gemm import is_addressable
from megatron_xent.kernels.gpu.jit import cannot_build
from megatron_xent.kernels.gpu.tile_table import GemmTile

_build_failure: str | None = None
_built_variants: set[tuple] = set()


def why_not_hopper(weight: Tensor) -> str | None:
    """None if the Hopper kernel takes this weight."""
    if tile_table.gpu_of(weight.device).major != 9:
        return "the GPU is not a Hopper"
    if weight.itemsize != 2 or tile_table.gemm_tile(weight).warpgroups is None:
        return "the Hopper kernel has tiles only for bf16 and fp16"
    if not is_addressable(weight, 8):
        return "TMA can't address the weight"
    if triton.knobs.runtime.interpret:
        return "Gluon has no interpreter"
    return _build_failure


def launched_on_hopper(
    block: Product,
    tile: GemmTile,
    labels: Tensor,
    exponentials: Tensor | None,
    values: Tensor | None,
    table: Tensor,
    claims: Tensor,
    fields: int,
    gate: tuple[Tensor, int],
    quick_cap: bool,
) -> bool:
    """False if the kernel can't be built, in which case nothing ran and it is not tried again."""
    global _build_failure
    absent = exponentials is None, values is None, block.bias is None, block.softcap is None
    variant = tile, block.weight.dtype, fields, absent, quick_cap
    try:
        from megatron_xent.kernels.gpu.forward import hopper

        hopper.summarize_on_hopper(
            block, tile, labels, exponentials, values, table, claims, fields, gate, quick_cap
        )
    except Exception as error:  # Gluon is experimental, and its compiler raises errors of any type
        if variant in _built_variants:
            raise
        _build_failure = cannot_build("the Hopper kernel", error)
        warnings.warn(
            f"megatron_xent: {_build_failure}. The general kernel takes over: it gives the same "
            "results, a little more slowly.",
            stacklevel=2,
        )
        return False
    _built_variants.add(variant)
    return True


def describe_forward(weight: Tensor) -> str:
    tile, obstacle = tile_table.gemm_tile(weight), why_not_hopper(weight)
    sizes = f"{tile.rows} x {tile.columns} x {tile.depth} tiles, {tile.stages} stages"
    return f"the general kernel, {sizes}: {obstacle}" if obstacle else f"the Hopper kernel, {sizes}"
