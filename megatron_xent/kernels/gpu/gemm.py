"""The GEMM that the forward and recompute kernels share, up to their epilogues."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.jit import Kernel
from megatron_xent.kernels.gpu.tile_table import GemmTile
from megatron_xent.kernels.sizes import ceil_div, round_up

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
NO_TILE = tl.constexpr(2**31 - 1)
_STORE_BYTES = 256  # a row, in each TMA store: the shared memory that the pipeline leaves free


class Linear(NamedTuple):
    """What a GEMM kernel knows of its operands. Strides are None for a TMA descriptor."""

    x_row_stride: Any
    w_row_stride: Any
    w_column_stride: Any
    bias: Any
    softcap: Any
    H: Any


@triton.jit
def claim(claims: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Ask the counter for a tile. `claimed_tile` gives the answer.

    With fixed shares of tiles, a program whose SM is held by another stream would start when
    the others end. `lanes` numbers the threads: a scalar atomic would stall until it returns.
    """
    # With one address for all lanes, ptxas would merge their atomics and wait for the result.
    return tl.atomic_add(claims + lanes, lanes + 1, lanes == 0, sem="relaxed")


@triton.jit
def claimed_tile(ticket: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Each program's first tile is its own id, so the counter deals out those after them."""
    return tl.max(tl.where(lanes == 0, ticket, 0), 0) + tl.num_programs(0)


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
    matrix: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, row: tl.tensor,
    rows: tl.tensor, depth: tl.tensor, H: tl.tensor, HEIGHT: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From a descriptor if `row_stride` is None, else from a pointer. 0 out of bounds."""
    if row_stride is None:
        piece = matrix.load([row, depth])
    else:
        across, along = row + tl.arange(0, HEIGHT)[:, None], depth + tl.arange(0, BK)[None, :]
        at = matrix + across.to(tl.int64) * row_stride + along.to(tl.int64) * column_stride
        piece = tl.load(at, (across < rows) & (along < H), other=0.0)
    return piece


@triton.jit
def product_tile(
    x: tl.tensor, w: tl.tensor, linear: Linear, row: tl.tensor, column: tl.tensor, N: tl.tensor,
    V: tl.tensor, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BM, BN] raw logits in fp32, 0 past the last column."""
    columns = column + tl.arange(0, BN)
    raw = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(linear.H, BK)):
        right = _load_operand(
            w, linear.w_row_stride, linear.w_column_stride, column, V, step * BK, linear.H, BN, BK
        )
        left = _load_operand(x, linear.x_row_stride, 1, row, N, step * BK, linear.H, BM, BK)
        raw = tl.dot(left, right.T, raw, input_precision=PRECISION)  # [BM, BK] x [BK, BN]
    if linear.bias is not None:
        raw += tl.load(linear.bias + columns, columns < V, other=0.0)[None, :]
    return raw


@triton.jit
def _columns_of(tile: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """tile[:, START : START + WIDTH], by halving. Triton 3.4 can't compile a recursion."""
    for _ in tl.static_range(tile.shape[1] // WIDTH):  # at least as many turns as halvings
        if tile.shape[1] > WIDTH:
            halves = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2)
            left, right = halves.permute(0, 2, 1).split()
            tile = right if left.shape[1] & START else left
    return tile


@triton.jit
def store_tile(
    out: tl.tensor, bounds: tl.tuple, row: tl.tensor, column: tl.tensor, N: tl.tensor,
    tile: tl.tensor,
) -> None:  # fmt: skip
    """Drops what is out of bounds. `out` and `bounds` are as `destination` gives them."""
    # A plain store copies registers into another layout, and a whole fp32 tile would spill.
    PLAIN: tl.constexpr = 256 if tile.dtype.primitive_bitwidth == 16 else 64
    WIDTH: tl.constexpr = out.block_shape[1] if bounds is None else PLAIN
    for start in tl.static_range(0, tile.shape[1], WIDTH):
        piece = _columns_of(tile, start, WIDTH)
        if bounds is None:
            out.store([row, column + start], piece)
        else:
            rows = row + tl.arange(0, piece.shape[0])[:, None]
            columns = column + start + tl.arange(0, piece.shape[1])[None, :]
            at = out + rows.to(tl.int64) * bounds[0] + columns
            tl.store(at, piece, (rows < N) & (columns < bounds[1]))


def launch_gemm(
    function: Kernel, block: Product, tile: GemmTile, slab: Tensor | None, claims: Tensor, *own: Any
) -> None:
    """Launch a kernel that takes the GEMM's arguments first, and then its `own`.

    It rounds to the dtype of `slab`, if it writes one. `claims` is 0.
    """
    (rows, columns), hidden, weight = block.shape, aligned_rows(block.hidden), block.weight
    gpu, x, w = tile_table.gpu_of(weight.device), hidden, weight
    if gpu.has_tma:
        x = _descriptor(hidden, tile.rows, tile.depth)
    # Copying a weight that TMA can't address would cost memory that grows with V.
    if gpu.has_tma and is_addressable(weight, 16 // weight.itemsize):
        w = _descriptor(weight, tile.columns, tile.depth)
    w_rows, w_columns = weight.stride() if w is weight else (None, None)
    strides = hidden.stride(0) if x is hidden else None, w_rows, w_columns
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    function(
        min(tiles, tile.programs_per_sm * gpu.sms) if tile.programs_per_sm else tiles,
        x, w, Linear(*strides, block.bias, block.softcap, weight.shape[1]), block.scale,
        block.first_id, rows, columns, tile.rows, tile.columns, tile.depth, tile.group,
        32 * tile.warps, _DTYPES[(weight if slab is None else slab).dtype], input_precision(weight),
        claims if tile.programs_per_sm else None, *own,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def input_precision(weight: Tensor) -> str:
    tf32 = weight.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 else "ieee"


def destination(
    out: Tensor | None, tile: GemmTile, sharers: int = 1
) -> tuple[Any, tuple[int, int] | None]:
    """A descriptor; or the tensor, with its row stride and the column that stores stop at.

    So many destinations share the free shared memory: Triton 3.9 gives each a buffer of its own.
    """
    if out is None:
        return None, None
    if not tile_table.gpu_of(out.device).has_tma:
        return out, (out.stride(0), round_up(out.shape[1], 16))  # a slab's rows have room for that
    columns = min(tile.columns // 2, _STORE_BYTES * tile.columns // 256 // out.itemsize) // sharers
    return _descriptor(out, tile.rows, columns), None


def aligned_rows(hidden: Tensor) -> Tensor:
    """`hidden` with aligned, contiguous rows. Other layouts would compile to other sum orders."""
    if is_addressable(hidden, 16):
        return hidden
    rows, columns = hidden.shape
    return hidden.new_empty(rows, round_up(columns, 16))[:, :columns].copy_(hidden)


def is_addressable(matrix: Tensor, row_multiple: int) -> bool:
    row_stride, column_stride = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and row_stride % row_multiple == 0
    return aligned and column_stride == 1 and row_stride >= matrix.shape[1]


def _descriptor(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, columns])
