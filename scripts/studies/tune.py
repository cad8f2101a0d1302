"""Times candidate tiles on this GPU, for `megatron_xent/kernels/gpu/tile_table.py`.

python -m scripts.tune
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
from triton import OutOfResources

import megatron_xent as mx
from megatron_xent._self_check.timing import Step, time_steps
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.tile_table import GemmTile, RowTile, Warpgroups
from scripts.benchmark.inputs import Inputs, Shape
from scripts.benchmark.timing import graphed

WIDE, NARROW = GemmTile(128, 256, 64, 8, 4), GemmTile(128, 128, 64, 4, 3, 2, group=16)
GEMM_TILES = [
    WIDE,
    WIDE._replace(group=16),
    NARROW,
    NARROW._replace(group=32),
    GemmTile(256, 128, 64, 8, 4),
    # Other GPUs than Hopper ignore `warpgroups`.
    *(WIDE._replace(warpgroups=Warpgroups(4, lag, 16)) for lag in (1, 2, 3)),
    *(WIDE._replace(warpgroups=Warpgroups(4, 3, group)) for group in (8, 32)),
]
ROW_TILES = [
    RowTile(*tile)
    for tile in ((2048, 1), (4096, 1), (2048, 2), (4096, 2), (2048, 4), (4096, 4), (8192, 4))
]
DIVERGENCE_TILES = [
    RowTile(*tile) for tile in ((1024, 1), (1024, 2), (2048, 2), (2048, 4), (4096, 4))
]


def forward_gemm(shape: Shape) -> tuple[Step, Step]:
    inputs = Inputs.random(shape)
    logits = mx.LinearLogits(inputs.hidden, inputs.weight, memory_budget=1 << 40)
    return inputs.floor(forward_only=True), partial(mx.token_stats, logits, inputs.labels)


def streaming(part: str, shape: Shape) -> tuple[Step, Step]:
    dtype = torch.float32 if part == "divergence" else torch.bfloat16
    values = 3 * torch.randn(shape.tokens, shape.vocab, device="cuda", dtype=dtype)
    logits, labels = mx.DenseLogits(values.requires_grad_()), values.argmax(1)
    teacher = mx.DenseLogits(values.detach().flip(0))

    def step() -> object:
        if part == "divergence":
            loss = mx.distillation_loss(logits, teacher, kind="jsd").loss
        else:
            loss = mx.token_stats(logits, labels, entropy=True).entropy.sum()
        return None if part == "summary" else torch.autograd.grad(loss, values)

    return values.detach().clone, step


@dataclass(frozen=True)
class Sweep:
    entry: str  # in the tile table
    tiles: list[GemmTile] | list[RowTile]
    build: Callable[[Shape], tuple[Step, Step]]  # a baseline, and the step to tune
    shape: Shape

    def with_tile(self, tile: GemmTile | RowTile, step: Step) -> None:
        with patch.object(
            tile_table, self.entry, (lambda _: tile) if self.entry == "gemm_tile" else tile
        ):
            step()


STREAMED = Shape(8192, 1, 76032)
SWEEPS = {
    **{
        f"gemm{size}": Sweep("gemm_tile", GEMM_TILES, forward_gemm, Shape(8192, size, 131072))
        for size in (1024, 2048, 4096)
    },
    "summary": Sweep("SUMMARY_TILE", ROW_TILES, partial(streaming, "summary"), STREAMED),
    "gradient": Sweep("GRADIENT_TILE", ROW_TILES, partial(streaming, "gradient"), STREAMED),
    "divergence": Sweep(
        "DIVERGENCE_TILE",
        DIVERGENCE_TILES,
        partial(streaming, "divergence"),
        Shape(4096, 1, 131072),
    ),
}


def compiles(name: str, tile: GemmTile | RowTile) -> bool:
    """Fills Triton's cache, in a process of its own."""
    sweep = SWEEPS[name]
    try:
        sweep.with_tile(tile, sweep.build(sweep.shape._replace(tokens=16, vocab=256))[1])
    except (OutOfResources, RuntimeError) as error:
        print(f"{name}: {tile} left out: {error}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"among {', '.join(SWEEPS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--block-ms", type=float, default=400)
    arguments = parser.parse_args()
    names = arguments.sweeps or list(SWEEPS)
    candidates = [(name, tile) for name in names for tile in SWEEPS[name].tiles]
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        usable = dict(
            zip(candidates, pool.map(compiles, *zip(*candidates, strict=True)), strict=True)
        )
    for name in names:
        sweep = SWEEPS[name]
        baseline, step = sweep.build(sweep.shape)
        steps = {"baseline": baseline}
        for tile in sweep.tiles:
            if usable[name, tile]:
                steps[str(tuple(tile))] = graphed(partial(sweep.with_tile, tile, step))
        print(f"\n{name}, {sweep.shape}")
        for tile, timing in time_steps(steps, arguments.rounds, arguments.block_ms).items():
            print(f"  {tile:56}{timing.milliseconds:8.3f} ms {timing.ratio:6.3f}x", flush=True)


if __name__ == "__main__":
    main()
