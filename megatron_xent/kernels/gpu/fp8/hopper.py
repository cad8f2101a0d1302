"""The FP8 GEMM on Hopper: a split slab's tail, or its transpose, times an `Operand`.

FP8 tensor cores keep about 14 bits as they accumulate, and truncate. Over 16384 real tokens that
shrinks dW's rows by 6%. So they sum only one block, and the warpgroup adds that to a total in fp32.
Registers hold a block's totals, but partial sums for just half of it, so the halves take turns.
While one warpgroup adds, the other has the tensor cores.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from megatron_xent.kernels import fp8
from megatron_xent.kernels.fp8 import Operand
from megatron_xent.kernels.gpu.fp8.packing import BLOCK
from megatron_xent.kernels.gpu.gemm import claim, claimed_tile, tile_position
from megatron_xent.kernels.gpu.gluon_features import tma_load
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.ring import (
    TEAM,
    Descriptor,
    advance,
    announce,
    announced,
    new_ring,
    release,
)

_HALF = gl.constexpr(fp8.BLOCK // 2)
_PER_UNIT = gl.constexpr(1 / fp8.OPERAND_LIMIT)
_STAGES = gl.constexpr(4)
_GROUP = gl.constexpr(4)  # so many tiles of rows run side by side, and share the operand in L2


@gluon.jit
def _tile_count(sizes: gl.tuple) -> gl.tensor:
    M, H, _, pieces = sizes
    return gl.cdiv(M, TEAM * BLOCK) * gl.cdiv(H, BLOCK) * pieces


@gluon.jit
def _locate(tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """A tile's place in the result, its piece of the sum, and that piece's range of blocks."""
    M, H, blocks, pieces = sizes
    tiles_m, tiles_n = gl.cdiv(M, TEAM * BLOCK), gl.cdiv(H, BLOCK)
    m, n = tile_position(tile % (tiles_m * tiles_n), tiles_m, tiles_n, _GROUP)
    piece = tile // (tiles_m * tiles_n)
    return m, n, piece, piece * blocks // pieces, (piece + 1) * blocks // pieces


@gluon.jit
def _load(
    tail: tma.tensor_descriptor, operand: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple,
    claims: gl.tensor, TRANSPOSED: gl.constexpr,
) -> None:  # fmt: skip
    lefts, rights, _, filled, freed = ring
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier lets parity 1 pass
    tile, lanes = gl.program_id(0), gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    while tile < _tile_count(sizes):
        m, n, piece, first, stop = _locate(tile, sizes)
        announce(ring, stage, phase, tile)
        ticket = claim(claims, lanes)
        for block in range(first, stop):
            mbarrier.wait(freed.index(stage), phase)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, (TEAM + 1) * BLOCK * BLOCK)
            tma_load(operand, [n * BLOCK, block * BLOCK], arrival, rights.index(stage))
            for member in gl.static_range(TEAM):
                own, slot = m * TEAM + member, lefts.index(stage * TEAM + member)
                if TRANSPOSED:
                    tma_load(tail, [block * BLOCK, (2 * own + 1) * BLOCK], arrival, slot)
                else:
                    tma_load(tail, [own * BLOCK, 2 * block * BLOCK], arrival, slot)
            stage, phase = advance(stage, phase, _STAGES)
        tile = claimed_tile(ticket, lanes)
    # An empty stage, whose number is past the last tile, stops the warpgroups.
    announce(ring, stage, phase, tile)
    mbarrier.arrive(filled.index(stage))


@gluon.jit
def _multiply(ring: gl.tuple, stage: gl.tensor, ME: gl.constexpr, SIDE: gl.constexpr) -> gl.tensor:
    lefts, rights, _, _, _ = ring
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 32])
    left = lefts.index(stage * TEAM + ME).slice(SIDE * _HALF, _HALF)
    right, blank = rights.index(stage).permute((1, 0)), gl.zeros((_HALF, BLOCK), gl.float32, layout)
    pending = hopper.warpgroup_mma(left, right, blank, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, [pending])


@gluon.jit
def _store(
    total: gl.tensor, out: gl.tensor, strides: gl.tuple, units: gl.tensor, tops: gl.tensor,
    row: gl.tensor, column: gl.tensor, M: gl.tensor, H: gl.tensor, ADD: gl.constexpr,
) -> None:  # fmt: skip
    """Through shared memory, so that a warp writes whole cache lines. It has room for a square."""
    squares = total.reshape(_HALF, 2, _HALF).permute(0, 2, 1).split()
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    rows = row + gl.arange(0, _HALF, gl.SliceLayout(1, layout))
    for side in gl.static_range(2):
        square = gl.convert_layout(squares[side], layout)
        columns = column + side * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, layout))
        square *= (gl.load(tops + columns, columns < H) * _PER_UNIT)[None, :]
        if units is not None:
            square *= gl.load(units + rows, rows < M)[:, None]
        at = out + rows.to(gl.int64)[:, None] * strides[0]
        at += columns.to(gl.int64)[None, :] * strides[1]
        inside = (rows < M)[:, None] & (columns < H)[None, :]
        if ADD and out.dtype.element_ty == gl.float32:
            # Spares the wait for a load. Each element gets one addend, so the bits are fixed.
            gl.atomic_add(at, square, inside, sem="relaxed")
        else:
            if ADD:
                square += gl.load(at, inside)
            gl.store(at, square.to(out.dtype.element_ty), inside)


@gluon.jit
def _compute(
    ring: gl.tuple, sizes: gl.tuple, out: gl.tensor, strides: gl.tuple, units: gl.tensor,
    tops: gl.tensor, ADD: gl.constexpr, ME: gl.constexpr,
) -> None:  # fmt: skip
    _, _, _, filled, freed = ring
    M, H, _, _ = sizes
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 32])
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    tile = announced(ring, stage, phase)
    while tile < _tile_count(sizes):
        m, n, piece, first, stop = _locate(tile, sizes)
        upper = gl.zeros((_HALF, BLOCK), gl.float32, layout)
        lower = gl.zeros((_HALF, BLOCK), gl.float32, layout)
        for _block in range(first, stop):
            mbarrier.wait(filled.index(stage), phase)
            upper += _multiply(ring, stage, ME, 0)
            partial = _multiply(ring, stage, ME, 1)
            release(freed.index(stage))
            lower += partial
            stage, phase = advance(stage, phase, _STAGES)
        own, row = out + piece.to(gl.int64) * M * strides[0], (m * TEAM + ME) * BLOCK
        _store(upper, own, strides, units, tops, row, n * BLOCK, M, H, ADD)
        _store(lower, own, strides, units, tops, row + _HALF, n * BLOCK, M, H, ADD)
        tile = announced(ring, stage, phase)


@kernel("tail", "operand", "tops", "out", "strides", "H", jit=gluon.jit, num_warps=4)
def _tail_product(
    tail: tma.tensor_descriptor, operand: tma.tensor_descriptor, units: gl.tensor, tops: gl.tensor,
    out: gl.tensor, strides: gl.tuple, claims: gl.tensor, M: gl.tensor, H: gl.tensor,
    blocks: gl.tensor, pieces: gl.tensor, TRANSPOSED: gl.constexpr, ADD: gl.constexpr,
) -> None:  # fmt: skip
    lefts = gl.allocate_shared_memory(tail.dtype, [_STAGES * TEAM, BLOCK, BLOCK], tail.layout)
    rights = gl.allocate_shared_memory(operand.dtype, [_STAGES, BLOCK, BLOCK], operand.layout)
    ring, sizes = new_ring(lefts, rights), (M, H, blocks, pieces)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (ring, sizes, out, strides, units, tops, ADD, gl.constexpr(0))),
            (_compute, (ring, sizes, out, strides, units, tops, ADD, gl.constexpr(1))),
            (_load, (tail, operand, ring, sizes, claims, TRANSPOSED)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )  # fmt: skip


def multiply_on_hopper(
    out: Tensor, blocks: Tensor, transposed: bool, units: Tensor | None, operand: Operand,
    add: bool, pieces: int, programs: int, claims: Tensor,
) -> None:  # fmt: skip
    """`blocks` is the slab in bytes. Each of the sum's `pieces` goes to its own rows of `out`."""
    size, values = fp8.BLOCK, operand.values
    _tail_product(
        programs, Descriptor(blocks, size, size), Descriptor(values, size, size), units,
        operand.tops, out, out.stride(), claims, len(out) // pieces, len(values),
        values.shape[1] // size, pieces, transposed, add,
    )  # fmt: skip
