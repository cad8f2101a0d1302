"""What the warp-specialised Hopper GEMMs share: a ring of stages in shared memory, which one warp
fills by TMA and two warpgroups multiply from. A tile's number travels with its first stage.

A ring is (left operands, right operands, tile numbers, `filled` barriers, `freed` barriers).
A barrier is waited on by the parity of its phase, so no waiter may fall two phases behind.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from megatron_xent.kernels.gpu.gluon_features import barrier

TEAM = gl.constexpr(2)  # warpgroups
_SWIZZLED = {size: gl.NVMMASharedLayout(128, element_bitwidth=8 * size) for size in (1, 2)}


@gluon.jit
def new_ring(lefts: gl.shared_memory_descriptor, rights: gl.shared_memory_descriptor) -> gl.tuple:
    """The caller fences before the first TMA load."""
    STAGES: gl.constexpr = rights.shape[0]
    numbers = gl.allocate_shared_memory(
        gl.int32, [STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(freed.index(stage), TEAM)
    return lefts, rights, numbers, filled, freed


@gluon.jit
def advance(
    stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def announce(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, tile: gl.tensor) -> None:
    _, _, numbers, _, freed = ring
    mbarrier.wait(freed.index(stage), phase)
    numbers.index(stage).store(gl.full([1], tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    barrier()


@gluon.jit
def announced(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor) -> gl.tensor:
    _, _, numbers, filled, _ = ring
    mbarrier.wait(filled.index(stage), phase)
    return gl.max(numbers.index(stage).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def release(signal: gl.shared_memory_descriptor) -> None:
    barrier()  # one thread arrives for all of the partition's
    mbarrier.arrive(signal)


class Descriptor(TensorDescriptor):
    """Leaves out Triton's checks, which cost as much as a launch. The caller has made them."""

    def __init__(self, matrix: Tensor, rows: int, columns: int) -> None:
        self.base, self.shape, self.strides = matrix, matrix.shape, matrix.stride()
        self.block_shape, self.layout = [rows, columns], _SWIZZLED[matrix.itemsize]
