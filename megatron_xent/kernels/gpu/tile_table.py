"""Tile shapes. None depends on the number of tokens or the budget, so neither does a result."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gpu:
    major: int
    multiprocessors: int
    shared_bytes: int


@dataclass(frozen=True)
class Warpgroups:
    """How Hopper's own forward kernel runs a tile."""

    stages: int
    lag: int
    group: int


@dataclass(frozen=True)
class GemmTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs_per_multiprocessor: int = 1
    group: int = 8  # tiles of rows that walk the vocabulary together, to share it in L2
    flatten: bool = False  # start the next tile's loads before this tile's epilogue
    warpgroups: Warpgroups | None = None


@dataclass(frozen=True)
class RowTile:
    """A piece of one row, for kernels that only stream through memory."""

    columns: int
    warps: int


SUMMARY_TILE = RowTile(4096, 1)
GRADIENT_TILE = RowTile(2048, 4)
DIVERGENCE_TILE = RowTile(2048, 4)

# The fastest on an H100 for H from 512 to 4096, in short bursts. scripts/tune.py times long blocks,
# whose spread hides the effect of the lag. Square tiles of 128 read a third more from L2.
HOPPER_TILE = GemmTile(128, 256, 64, 8, 4, warpgroups=Warpgroups(stages=4, lag=3, group=16))


@cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    return Gpu(properties.major, properties.multi_processor_count, shared_bytes)


def gemm_tile(weight: Tensor) -> GemmTile:
    gpu = gpu_of(weight.device)
    if weight.dtype == torch.float32:
        return GemmTile(64, 64, 32, 4, 3, programs_per_multiprocessor=2)
    if gpu.major == 9:
        return HOPPER_TILE
    return GemmTile(128, 128, 64 if gpu.shared_bytes >= 160 << 10 else 32, 8, 3)


def programs(tile: GemmTile, device: torch.device, tiles: int) -> int:
    return min(tiles, tile.programs_per_multiprocessor * gpu_of(device).multiprocessors)
