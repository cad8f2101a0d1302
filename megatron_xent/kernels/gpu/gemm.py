"""The persistent GEMM that the forward and recompute kernels share, up to their epilogues."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_xent.kernels.blocks import Product, ceil_div, round_up
from megatron_xent.kernels.gpu import tile_table as _tile_table
from megatron_xent.kernels.gpu.tile_table import GemmTile, programs

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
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
def _load_operand(
    matrix: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    H: tl.tensor,
    HEIGHT: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """From a descriptor if `strides` is None, else from a pointer. 0 out of bounds."""
    if strides is None:
        piece = matrix.load([row, depth])
    else:
        across, along = row + tl.arange(0, HEIGHT)[:, None], depth + tl.arange(0, BK)[None, :]
        at = matrix + across.to(tl.int64) * strides[0] + along.to(tl.int64) * strides[1]
        piece = tl.load(at, (across < rows) & (along < H), other=0.0)
    return piece


@triton.jit
def product_tile(
    x: tl.tensor,
    x_strides: tl.tuple,
    w: tl.tensor,
    w_strides: tl.tuple,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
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
        right = _load_operand(w, w_strides, column, V, step * BK, H, BN, BK)
        left = _load_operand(x, x_strides, row, N, step * BK, H, BM, BK)
        raw = tl.dot(left, right.T, raw, input_precision=PRECISION)  # [BM, BK] x [BK, BN]
    if bias is not None:
        raw += tl.load(bias + columns, columns < V, other=0.0)[None, :]
    return raw


@triton.jit
def store_tile(
    out: tl.tensor,
    bounds: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    N: tl.tensor,
    tile: tl.tensor,
) -> None:
    """Drops what is out of bounds. `out` and `bounds` are as `destination` gives them."""
    if bounds is not None:
        rows = row + tl.arange(0, tile.shape[0])[:, None]
        columns = column + tl.arange(0, tile.shape[1])[None, :]
        tl.store(
            out + rows.to(tl.int64) * bounds[0] + columns, tile, (rows < N) & (columns < bounds[1])
        )
    elif tile.shape[1] == out.block_shape[1]:
        out.store([row, column], tile)
    else:
        half: tl.constexpr = tile.shape[1] // 2
        left, right = tile.reshape(tile.shape[0], 2, half).permute(0, 2, 1).split()
        store_tile(out, None, row, column, N, left)
        store_tile(out, None, row, column + half, N, right)


def gemm_launch(block: Product, tile: GemmTile) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the arguments that every GEMM kernel takes."""
    (rows, columns), weight = block.shape, block.weight
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    # Copying a weight that a descriptor can't address would cost memory that grows with V.
    has_copy_engine, hidden = _has_copy_engine(weight), aligned_rows(block.hidden)
    addressable = has_copy_engine and _is_addressable(weight, 16 // weight.itemsize)
    tf32 = weight.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (programs(tile, weight.device, tiles),), {
        "x": _descriptor(hidden, tile.rows, tile.depth) if has_copy_engine else hidden,
        "x_strides": None if has_copy_engine else hidden.stride(),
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
        "DTYPE": _DTYPES[weight.dtype],
        "PRECISION": "tf32" if tf32 else "ieee",
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        # Contracting to FMAs differs between variants of a kernel, and their bits must not.
        "enable_fp_fusion": False,
    }


def suits_warpgroups(block: Product, tile: GemmTile) -> bool:
    """Whether `_hopper` can compute this product."""
    is_plain = block.dtype == torch.bfloat16 and block.bias is None and block.softcap is None
    is_hopper = tile.warpgroups is not None and _tile_table.gpu_of(block.weight.device).major == 9
    return is_hopper and is_plain and _has_gluon() and _is_addressable(block.weight, 8)


def _has_gluon() -> bool:
    """Gluon has no interpreter, and its interface changes with each release of Triton."""
    if not triton.__version__.startswith("3.6.") or triton.knobs.runtime.interpret:
        return False
    from triton.experimental.gluon import language as gl

    # Some containers hold a later snapshot that is still called 3.6. Those renamed this function.
    return hasattr(gl, "thread_barrier")


def destination(out: Tensor | None, tile: GemmTile) -> tuple[Any, tuple[int, int] | None]:
    """A descriptor; or the tensor, with its row stride and the column that stores stop at."""
    if out is None:
        return None, None
    if not _has_copy_engine(out):
        return out, (out.stride(0), round_up(out.shape[1], 16))  # a slab's rows have room for that
    columns = min(tile.columns // 2, _STORE_BYTES * tile.columns // 256 // out.itemsize)
    return _descriptor(out, tile.rows, columns), None


def _has_copy_engine(tensor: Tensor) -> bool:
    """Without one, Triton lowers descriptors to narrow loads that it can't pipeline."""
    return _tile_table.gpu_of(tensor.device).major >= 9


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
