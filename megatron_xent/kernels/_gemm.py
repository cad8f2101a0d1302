"""The persistent GEMM that the forward and recompute kernels share, up to their epilogues."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_xent._blocks import Product, ceil_div, round_up
from megatron_xent.kernels import _tile_table
from megatron_xent.kernels._tile_table import GemmTile, programs

_STORE_BYTES = 256  # of each row of a tile at a time: what fits beside the pipeline's stages


@triton.jit
def tile_position(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = tile // (GROUP * tiles_n) * GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    place = tile % (GROUP * tiles_n)
    return first + place % height, place // height


@triton.jit
def product_tile(
    x: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[BM, BN] raw logits in fp32, 0 past the last column."""
    columns = column + tl.arange(0, BN)
    raw = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(H, BK)):
        if w_strides is None:
            right = w.load([column, step * BK])
        else:
            depths = step * BK + tl.arange(0, BK)
            offsets = columns.to(tl.int64)[:, None] * w_strides[0]
            offsets += depths.to(tl.int64)[None, :] * w_strides[1]
            right = tl.load(w + offsets, (columns < V)[:, None] & (depths < H)[None, :], other=0.0)
        # [BM, BK] x [BK, BN]
        raw = tl.dot(x.load([row, step * BK]), right.T, raw, input_precision=PRECISION)
    if bias is not None:
        raw += tl.load(bias + columns, columns < V, other=0.0)[None, :]
    return raw


@triton.jit
def store_tile(out: tl.tensor, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    """Store in pieces as wide as the descriptor's block. It drops what is out of bounds."""
    if tile.shape[1] == out.block_shape[1]:
        out.store([row, column], tile)
    else:
        half: tl.constexpr = tile.shape[1] // 2
        left, right = tile.reshape(tile.shape[0], 2, half).permute(0, 2, 1).split()
        store_tile(out, row, column, left)
        store_tile(out, row, column + half, right)


def gemm_launch(block: Product, tile: GemmTile) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the arguments that every GEMM kernel takes."""
    (rows, columns), weight = block.shape, block.weight
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    # Copying a weight that a descriptor can't address would cost memory that grows with V.
    addressable = _is_addressable(weight, 16 // weight.itemsize)
    tf32 = weight.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (programs(tile, weight.device, tiles),), {
        "x": _descriptor(aligned_rows(block.hidden), tile.rows, tile.depth),
        "w": _descriptor(weight, tile.columns, tile.depth) if addressable else weight,
        "w_strides": None if addressable else weight.stride(),
        "bias": block.bias,
        "scales": block.scale,
        "softcap": block.softcap,
        "first_id": block.first_id,
        "N": rows,
        "V": columns,
        "H": weight.shape[1],
        "BM": tile.rows,
        "BN": tile.columns,
        "BK": tile.depth,
        "GROUP": tile.group,
        "FLATTEN": tile.flatten,
        "PRECISION": "tf32" if tf32 else "ieee",
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        # Contracting to FMAs differs between variants of a kernel, and their bits must not.
        "enable_fp_fusion": False,
    }


def suits_warpgroups(block: Product, tile: GemmTile) -> bool:
    """Whether `_hopper` can compute this product."""
    # Gluon has no interpreter, and its interface changes with each release of Triton.
    has_gluon = triton.__version__.startswith("3.6.") and not triton.knobs.runtime.interpret
    is_plain = block.dtype == torch.bfloat16 and block.bias is None and block.softcap is None
    is_hopper = tile.warpgroups is not None and _tile_table.gpu_of(block.weight.device).major == 9
    return is_hopper and has_gluon and is_plain and _is_addressable(block.weight, 8)


def store_descriptor(out: Tensor | None, tile: GemmTile) -> TensorDescriptor | None:
    if out is None:
        return None
    columns = min(tile.columns // 2, _STORE_BYTES * tile.columns // 256 // out.itemsize)
    return _descriptor(out, tile.rows, columns)


def aligned_rows(hidden: Tensor) -> Tensor:
    """`hidden` itself if it can be, in the one layout that fixes the order of every sum."""
    if _is_addressable(hidden, 16):
        return hidden
    rows, columns = hidden.shape
    return hidden.new_empty(rows, round_up(columns, 16))[:, :columns].copy_(hidden)


def _is_addressable(matrix: Tensor, row_multiple: int) -> bool:
    row_stride, column_stride = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and row_stride % row_multiple == 0
    return aligned and column_stride == 1 and row_stride >= matrix.shape[1]


def _descriptor(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, columns])
