"""What one warpgroup does with its tile of logits: `_summary`'s arithmetic, in the same order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from megatron_xent.kernels.gpu.constants import FLOOR, INF
from megatron_xent.kernels.gpu.forward.anchors import base_of
from megatron_xent.kernels.gpu.instructions import round_to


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
    gl.thread_barrier()
    staging.store(values)
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(out, [row, column], staging)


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
    table: gl.tuple,
    N: gl.tensor,
    V: gl.tensor,
) -> None:
    label_logits, tops, sums, residuals, gaps, argmaxes, totals = table
    BM: gl.constexpr = z.shape[0]
    BN: gl.constexpr = z.shape[1]
    rows = row + gl.arange(0, BM, gl.SliceLayout(1, z.type.layout))
    places = gl.arange(0, BN, gl.SliceLayout(0, z.type.layout))[None, :]
    start, at, inside = n * BN, n.to(gl.int64) * N + rows, rows < N
    if totals is not None:
        gl.store(totals + at, gl.sum(z, 1), inside)
    if needs_masking:
        at_label = places == (label - start)[:, None]
        has_label = (label >= start) & (label < start + BN)
        gl.store(label_logits + rows, gl.sum(gl.where(at_label, z, 0.0), 1), has_label)
        z = gl.where(at_label | (places >= V - start), -INF, z)

    top = gl.max(z, 1)
    if argmaxes is not None:
        first = gl.min(gl.where(z == top[:, None], places, BN), 1)
        gl.store(argmaxes + at, first.to(gl.float32), inside)
    base = base_of(top * to_log2, anchor)

    # Shared memory has room for half a tile of E, which leaves while the other half is computed.
    halves = z.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
    powers: gl.tuple = ()
    weighted: gl.tuple = ()
    kept: gl.tuple = ()
    for side in gl.static_range(2):
        half = halves[side]
        power = gl.exp2(gl.fma(half, _per_row(to_log2, half), _per_row(-base, half)))
        powers += (power,)
        if gaps is not None:
            below = gl.minimum(_per_row(gl.maximum(top, FLOOR), half) - half, -FLOOR)
            weighted += (power * below,)
        if exponentials is not None:
            rounded, widened = round_to(power, gl.bfloat16)
            kept += (widened,)
        if side == 1:
            total = _row_sums(powers, z)
            if gaps is not None:
                gap = _row_sums(weighted, z)
            if exponentials is not None:
                residual = _row_sums(kept, z) - total
        if exponentials is not None:
            _store(exponentials, staging, row, start + side * (BN // 2), rounded)

    # Last, because the fence in `_store` would wait for them.
    gl.store(tops + at, top, inside)
    gl.store(sums + at, total, inside)
    if gaps is not None:
        gl.store(gaps + at, gap, inside)
    if exponentials is not None:
        gl.store(residuals + at, residual, inside)
