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

    team: int  # warpgroups that share a tile: 2, or 1 if they take turns
    stages: int
    group: int = 16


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

# Measured with scripts/tune.py. Short rows spend long in the epilogue, where two small programs
# on a multiprocessor, or two warpgroups that take turns, hide each other's.
HOPPER_SHORT_ROWS = GemmTile(
    128, 128, 64, 4, 3, programs_per_multiprocessor=2, group=16, warpgroups=Warpgroups(1, 6)
)
HOPPER_LONG_ROWS = GemmTile(128, 256, 64, 8, 4, warpgroups=Warpgroups(2, 4))
LONGEST_SHORT_ROW = 1024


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
        return HOPPER_SHORT_ROWS if weight.shape[1] <= LONGEST_SHORT_ROW else HOPPER_LONG_ROWS
    return GemmTile(128, 128, 64 if gpu.shared_bytes >= 160 << 10 else 32, 8, 3)


def programs(tile: GemmTile, device: torch.device, tiles: int) -> int:
    return min(tiles, tile.programs_per_multiprocessor * gpu_of(device).multiprocessors)
