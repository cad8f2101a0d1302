"""The forward GEMM on Hopper, warp-specialised so that the tensor cores rarely idle.

One warp claims tiles, issues their TMA loads into a ring of stages, and runs ahead across tiles.
Two warpgroups each multiply half of a tile's rows. The second finishes a tile LAG steps after the
first, so that most of one's epilogue overlaps the other's MMAs. Ping-pong over whole tiles would
overlap all of it, but those tiles would be half the size, and L2 can't feed them fast enough.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.constants import LOG2E
from megatron_xent.kernels.gpu.forward.hopper_epilogue import store_logits, summarize_tile
from megatron_xent.kernels.gpu.forward.tile_statistics import rows_to_compute
from megatron_xent.kernels.gpu.gemm import claim, claimed_tile, tile_position
from megatron_xent.kernels.gpu.gluon_features import Accumulator, tma_load
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.ring import (
    TEAM,
    Descriptor,
    advance,
    announce,
    announced,
    new_ring,
    release,
)
from megatron_xent.kernels.gpu.softcap import capped
from megatron_xent.kernels.gpu.tile_table import GemmTile
from megatron_xent.kernels.sizes import ceil_div


@gluon.jit
def _load(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    claims: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    xs, ws, _, filled, freed = ring
    N, V, H = sizes
    BM: gl.constexpr = xs.shape[1]
    BN: gl.constexpr = ws.shape[1]
    BK: gl.constexpr = ws.shape[2]
    tiles_m, tiles_n = gl.cdiv(N, TEAM * BM), gl.cdiv(V, BN)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier lets parity 1 pass
    tile, lanes = gl.program_id(0), gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    while tile < tiles_m * tiles_n:
        m, n = tile_position(tile, tiles_m, tiles_n, GROUP)
        announce(ring, stage, phase, tile)
        ticket = claim(claims, lanes)
        for depth in range(0, H, BK):
            mbarrier.wait(freed.index(stage), phase)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, 2 * BK * (TEAM * BM + BN))
            tma_load(w, [n * BN, depth], arrival, ws.index(stage))
            for member in gl.static_range(TEAM):
                row, slot = (m * TEAM + member) * BM, stage * TEAM + member
                tma_load(x, [row, depth], arrival, xs.index(slot))
            stage, phase = advance(stage, phase, ws.shape[0])
        tile = claimed_tile(ticket, lanes)
    # An empty stage, whose number is past the last tile, stops the warpgroups.
    announce(ring, stage, phase, tile)
    mbarrier.arrive(filled.index(stage))


@gluon.jit
def _multiply(
    ring: gl.tuple, stage: gl.tensor, z: gl.tensor, ME: gl.constexpr, ADD: gl.constexpr
) -> Accumulator:
    xs, ws, _, _, _ = ring
    left, right = xs.index(stage * TEAM + ME), ws.index(stage).permute((1, 0))
    return hopper.warpgroup_mma(left, right, z, use_acc=ADD, is_async=True)


@gluon.jit
def _compute(
    ring: gl.tuple,
    issued: gl.shared_memory_descriptor,
    sizes: gl.tuple,
    inputs: gl.tuple,
    exponentials: tma.tensor_descriptor,
    stagings: gl.shared_memory_descriptor,
    table: gl.tensor,
    values: gl.tuple,
    bias: gl.tensor,
    softcap: gl.tensor,
    QUICK_CAP: gl.constexpr,
    FIELDS: gl.constexpr,
    GROUP: gl.constexpr,
    LAG: gl.constexpr,
    ME: gl.constexpr,
) -> None:
    xs, ws, _, filled, freed = ring
    N, V, H = sizes
    scales, labels, first_id = inputs
    STAGES: gl.constexpr = ws.shape[0]
    BM: gl.constexpr = xs.shape[1]
    BN: gl.constexpr = ws.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    tiles_m, tiles_n, steps = gl.cdiv(N, TEAM * BM), gl.cdiv(V, BN), gl.cdiv(H, ws.shape[2])
    stage, phase, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    # With fewer steps than stages, the first warpgroup could get two tiles ahead.
    pause = gl.where(steps >= STAGES, steps - LAG, -1)

    tile = announced(ring, stage, phase)
    while tile < tiles_m * tiles_n:
        z = _multiply(ring, stage, gl.zeros((BM, BN), gl.float32, layout), ME, False)
        # These arrive during the GEMM, as long as nothing reads them before its end.
        m, n = tile_position(tile, tiles_m, tiles_n, GROUP)
        row = (m * TEAM + ME) * BM
        rows = row + gl.arange(0, BM, gl.SliceLayout(1, layout))
        scale = gl.load(scales + rows, rows < N, other=1.0)
        anchor = gl.load(table + rows, rows < N, other=0.0)
        label = gl.load(labels + rows, rows < N, other=-1)
        for step in range(1, steps):
            previous = stage
            stage, phase = advance(stage, phase, STAGES)
            if ME == 1:
                mbarrier.wait(issued, turn & 1, pred=step == pause)
            mbarrier.wait(filled.index(stage), phase)
            z = _multiply(ring, stage, z, ME, True)
            z = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [z]))
            release(freed.index(previous))
        if ME == 0:
            release(issued)

        label -= first_id
        label = gl.where((label >= 0) & (label < V), label, -1).to(gl.int32)
        has_label = (label >= n * BN) & (label < n * BN + BN)
        needs_masking = (gl.max(has_label.to(gl.int32), 0) > 0) | (n * BN + BN > V)
        if bias is not None:
            columns = n * BN + gl.arange(0, BN, gl.SliceLayout(0, layout))
            offsets = gl.load(bias + columns, columns < V, other=0.0)
        raw = hopper.warpgroup_mma_wait(0, [z])
        release(freed.index(stage))
        stage, phase = advance(stage, phase, STAGES)
        turn += 1
        if bias is not None:
            raw += offsets[None, :]
        if values is not None:
            store_logits(raw, values, rows, n * BN, N)
        summarize_tile(
            capped(raw, softcap, QUICK_CAP), row, n, scale * LOG2E, anchor, label, needs_masking,
            exponentials, stagings.index(ME), table, N, V, softcap, FIELDS,
        )  # fmt: skip
        tile = announced(ring, stage, phase)
    if exponentials is not None:
        tma.store_wait(0)


@kernel("x", "w", "exponentials", "values", jit=gluon.jit, num_warps=4, **SAME_BITS)
def _summarize_on_hopper(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    bias: gl.tensor,
    softcap: gl.tensor,
    scales: gl.tensor,
    labels: gl.tensor,
    first_id: gl.tensor,
    exponentials: tma.tensor_descriptor,
    values: gl.tuple,
    table: gl.tensor,
    claims: gl.tensor,
    census: gl.tensor,
    obeys: gl.tensor,
    N: gl.tensor,
    V: gl.tensor,
    H: gl.tensor,
    FIELDS: gl.constexpr,
    QUICK_CAP: gl.constexpr,
    STAGES: gl.constexpr,
    GROUP: gl.constexpr,
    LAG: gl.constexpr,
) -> None:
    BM: gl.constexpr = x.block_shape[0]
    BN: gl.constexpr = w.block_shape[0]
    BK: gl.constexpr = w.block_shape[1]
    gl.static_assert(LAG < STAGES)  # or the two would deadlock
    xs = gl.allocate_shared_memory(x.dtype, [STAGES * TEAM, BM, BK], x.layout)
    ws = gl.allocate_shared_memory(w.dtype, [STAGES, BN, BK], w.layout)
    STORED: gl.constexpr = x.dtype if exponentials is None else exponentials.dtype
    stagings = gl.allocate_shared_memory(STORED, [TEAM, BM, BN // 2], x.layout)
    ring = new_ring(xs, ws)
    # Signalled when the first warpgroup has issued the last MMA of a tile.
    issued = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(issued, 1)
    hopper.fence_async_shared()

    inputs, sizes = (scales, labels, first_id), (rows_to_compute(N, census, obeys), V, H)
    # Spelled out twice, because a variable can't hold a None or a constant.
    gl.warp_specialize(
        [
            (_compute, (
                ring, issued, sizes, inputs, exponentials, stagings, table, values, bias, softcap,
                QUICK_CAP, FIELDS, GROUP, LAG, gl.constexpr(0),
            )),
            (_compute, (
                ring, issued, sizes, inputs, exponentials, stagings, table, values, bias, softcap,
                QUICK_CAP, FIELDS, GROUP, LAG, gl.constexpr(1),
            )),
            (_load, (x, w, ring, sizes, claims, GROUP)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )  # fmt: skip


def summarize_on_hopper(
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
) -> None:
    """`summarize_product` for 16-bit operands that TMA can address, with no mask."""
    (rows, columns), weight, warpgroups = block.shape, block.weight, tile.warpgroups
    assert warpgroups is not None
    height = tile.rows // TEAM.value
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    _summarize_on_hopper(
        min(tiles, tile_table.gpu_of(weight.device).sms),
        Descriptor(block.hidden, height, tile.depth),
        Descriptor(weight, tile.columns, tile.depth),
        block.bias, block.softcap, block.scale, labels, block.first_id,
        None if exponentials is None else Descriptor(exponentials, height, tile.columns // 2),
        None if values is None else (values, values.stride(0)),
        table, claims, *gate, rows, columns, weight.shape[1], fields, quick_cap,
        warpgroups.stages, warpgroups.group, warpgroups.lag,
    )  # fmt: skip
