"""Chooses tiles. None depends on the number of tokens or the budget, so neither does a result."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Gpu(NamedTuple):
    major: int
    sms: int
    shared_bytes: int

    @property
    def has_tma(self) -> bool:
        """Without TMA, Triton lowers descriptors to narrow loads that it can't pipeline."""
        return self.major >= 9


class Warpgroups(NamedTuple):
    """How the warp-specialised kernel in `forward/hopper.py` runs a tile."""

    stages: int
    lag: int
    group: int


class GemmTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs_per_sm: int = 1
    group: int = 8  # so many tiles of rows run side by side, and share W's tiles in L2
    flatten: bool = False  # start the next tile's loads before this tile's epilogue
    warpgroups: Warpgroups | None = None


class RowTile(NamedTuple):
    """A piece of one row, for kernels that are bound by memory."""

    columns: int
    warps: int


SUMMARY_TILE = RowTile(4096, 1)
GRADIENT_TILE = RowTile(2048, 4)
DIVERGENCE_TILE = RowTile(2048, 4)

# The fastest on an H100 for H from 512 to 4096. scripts/tune.py times the candidates.
HOPPER_TILE = GemmTile(128, 256, 64, 8, 4, warpgroups=Warpgroups(stages=4, lag=3, group=16))


@cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    return Gpu(properties.major, properties.multi_processor_count, shared_bytes)


def gemm_tile(weight: Tensor) -> GemmTile:
    gpu = gpu_of(weight.device)
    if weight.dtype == torch.float32:
        return GemmTile(64, 64, 32, 4, 3, programs_per_sm=2)
    if gpu.major == 9:
        return HOPPER_TILE
    return GemmTile(128, 128, 64 if gpu.shared_bytes >= 160 << 10 else 32, 8, 3)


@cache
def has_gluon() -> bool:
    """Gluon has no interpreter, and its interface changes with each release of Triton."""
    if not triton.__version__.startswith("3.6.") or triton.knobs.runtime.interpret:
        return False
    from triton.experimental.gluon import language as gl

    # Some containers hold a later snapshot that is still called 3.6. Those renamed this function.
    return hasattr(gl, "thread_barrier")
