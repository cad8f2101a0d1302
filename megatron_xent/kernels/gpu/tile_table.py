"""Chooses tiles. None depends on the number of tokens or the budget, so neither does a result."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent.kernels.gpu.jit import IS_TRITON_3_4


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
    # Persistent programs, which claim their tiles. With None the hardware deals out one a tile.
    programs_per_sm: int | None = 1
    group: int = 8  # so many tiles of rows run side by side, and share W's tiles in L2
    warpgroups: Warpgroups | None = None


class RowTile(NamedTuple):
    """A piece of one row, for kernels that are bound by memory."""

    columns: int
    warps: int


SUMMARY_TILE = RowTile(4096, 1)
GRADIENT_TILE = RowTile(2048, 4)
KEPT_TILE = RowTile(2048, 4)
DIVERGENCE_TILE = RowTile(2048, 4)

# The fastest on an H100 for H from 512 to 4096. scripts/studies/tune.py times the candidates.
HOPPER_TILE = GemmTile(128, 256, 64, 8, 4, warpgroups=Warpgroups(stages=4, lag=3, group=16))
# The tiles of Triton's own matmuls. They have not been timed. A loop over them would spill.
# With 256 columns on Blackwell, Triton 3.4 spills, and some variants outgrow shared memory.
BLACKWELL_TILE = GemmTile(128, 128 if IS_TRITON_3_4 else 256, 64, 8, 4, programs_per_sm=None)
AMPERE_TILE = GemmTile(128, 256, 64, 8, 3, programs_per_sm=None)
# For consumer Blackwell and whatever else has little shared memory.
SMALL_TILE = GemmTile(128, 128, 32, 8, 3, programs_per_sm=None)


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
    if gpu.major == 8:
        return AMPERE_TILE
    return BLACKWELL_TILE if gpu.shared_bytes >= 227 << 10 else SMALL_TILE
