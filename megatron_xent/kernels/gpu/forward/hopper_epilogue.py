"""What one warpgroup does with its tile of logits: `general`'s arithmetic, in the same order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from megatron_xent.kernels.gpu.constants import FLOOR
from megatron_xent.kernels.gpu.exponents import factor_near
from megatron_xent.kernels.gpu.forward.tile_statistics import (
    TILE,
    base_of,
    ceiling_of,
    plane,
    sum_below_top,
    without_label,
)
from megatron_xent.kernels.gpu.gluon_features import barrier, tma_store
from megatron_xent.kernels.gpu.instructions import round_to
from megatron_xent.kernels.gpu.kept_logits import packed_logits
from megatron_xent.kernels.gpu.softcap import times_slope


@gluon.jit
def _per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(values, layout, assert_trivial=True)[:, None]


@gluon.jit
def _row_sums(halves: gl.tuple, whole: gl.tensor) -> gl.tensor:
    """The layout fixes the order of the additions, so the halves go back into the whole's."""
    joined = gl.join(halves[0], halves[1]).permute(0, 2, 1).reshape(whole.shape)
    return gl.sum(gl.convert_layout(joined, whole.type.layout, assert_trivial=True), 1)


@gluon.jit
def _store(
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    values: gl.tensor,
) -> None:
    tma.store_wait(0)
    barrier()
    staging.store(values)
    hopper.fence_async_shared()
    barrier()
    tma_store(out, [row, column], staging)


@gluon.jit
def store_logits(
    raw: gl.tensor, values: gl.tuple, rows: gl.tensor, start: gl.tensor, N: gl.tensor
) -> None:
    """Straight from registers, since shared memory is full. Four threads fill a 32-byte sector."""
    matrix, row_stride = values
    places = gl.arange(0, raw.shape[1], gl.SliceLayout(0, raw.type.layout))
    firsts = matrix + rows.to(gl.int64) * row_stride + start
    gl.store(firsts[:, None] + places[None, :], raw, (rows < N)[:, None])


@gluon.jit
def summarize_tile(
    z: gl.tensor,
    row: gl.tensor,
    n: gl.tensor,
    to_log2: gl.tensor,
    anchor: gl.tensor,
    label: gl.tensor,
    needs_masking: gl.tensor,
    exponentials: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    table: gl.tensor,
    N: gl.tensor,
    V: gl.tensor,
    softcap: gl.tensor,
    FIELDS: gl.constexpr,
) -> None:
    BM: gl.constexpr = z.shape[0]
    BN: gl.constexpr = z.shape[1]
    rows = row + gl.arange(0, BM, gl.SliceLayout(1, z.type.layout))
    places = gl.arange(0, BN, gl.SliceLayout(0, z.type.layout))[None, :]
    start, at, inside, tiles = n * BN, n.to(gl.int64) * N + rows, rows < N, gl.cdiv(V, BN)
    if FIELDS & TILE.TOTAL:
        gl.store(plane(table, FIELDS, TILE.TOTAL, tiles, N) + at, gl.sum(z, 1), inside)
    if needs_masking:
        z = without_label(z, places, label - start, V - start, table + N + rows)

    top = gl.max(z, 1)
    if FIELDS & TILE.ARGMAX:
        first = gl.min(gl.where(z == top[:, None], places, BN), 1).to(gl.float32)
        gl.store(plane(table, FIELDS, TILE.ARGMAX, tiles, N) + at, first, inside)
    factor, base = factor_near(top * to_log2, to_log2), base_of(top, to_log2, anchor)
    if FIELDS & TILE.BELOW_TOP:
        under = sum_below_top(z, top, factor, base)

    # Shared memory has room for half a tile of E, so TMA stores one while the other is computed.
    halves = z.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
    powers: gl.tuple = ()
    weighted: gl.tuple = ()
    sloped: gl.tuple = ()
    kept: gl.tuple = ()
    for side in gl.static_range(2):
        half = halves[side]
        power = gl.exp2(gl.fma(half, _per_row(factor, half), _per_row(-base, half)))
        powers += (power,)
        ceiling = _per_row(ceiling_of(top), half)
        if FIELDS & TILE.GAP:
            weighted += (power * gl.minimum(ceiling - half, -FLOOR),)
        if FIELDS & TILE.LOGITS:
            rounded = packed_logits(half, ceiling, _per_row(to_log2, half), staging.dtype)
        elif FIELDS & TILE.RESIDUAL:
            sloped += (times_slope(power, half, softcap),)
            rounded, widened = round_to(sloped[side], gl.bfloat16)
            kept += (widened,)
        elif exponentials is not None:
            rounded = round_to(power, gl.bfloat16)[0]
        if side == 1:
            total = _row_sums(powers, z)
            if FIELDS & TILE.GAP:
                gap = _row_sums(weighted, z)
            if FIELDS & TILE.RESIDUAL:
                residual = _row_sums(kept, z) - (total if softcap is None else _row_sums(sloped, z))
        if exponentials is not None:
            _store(exponentials, staging, row, start + side * (BN // 2), rounded)

    # Last, because the fence in `_store` would wait for them.
    gl.store(plane(table, FIELDS, TILE.TOP, tiles, N) + at, top, inside)
    gl.store(plane(table, FIELDS, TILE.SUM, tiles, N) + at, total, inside)
    if FIELDS & TILE.GAP:
        gl.store(plane(table, FIELDS, TILE.GAP, tiles, N) + at, gap, inside)
    if FIELDS & TILE.BELOW_TOP:
        gl.store(plane(table, FIELDS, TILE.BELOW_TOP, tiles, N) + at, under, inside)
    if FIELDS & TILE.RESIDUAL:
        gl.store(plane(table, FIELDS, TILE.RESIDUAL, tiles, N) + at, residual, inside)
