"""Time and peak memory of the head on one GPU, beside the floor and the installed peers.

python -m scripts.benchmark                        # everything in docs/benchmarks.md
python -m scripts.benchmark cross_entropy:A rl:4096x2048x50257
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch
import triton

from scripts.bench.cases import CASES, MIB
from scripts.bench.inputs import SHAPES, Shape
from scripts.bench.timing import Step, time_steps

DOCUMENTED = [
    *(f"cross_entropy:{name}" for name in SHAPES),
    *("rl:A", "rl:B", "rl_forward:A", "dense:8192x1x76032", "distillation:A"),
]


def parse_run(text: str) -> tuple[str, Shape]:
    case, _, shape = text.partition(":")
    sizes = shape.split("x")
    if case in CASES and shape in SHAPES:
        return case, SHAPES[shape]
    if case in CASES and len(sizes) == 3 and all(size.isdigit() and int(size) for size in sizes):
        return case, Shape(*map(int, sizes))
    raise argparse.ArgumentTypeError(
        f"{text!r} is not CASE:SHAPE, with a case among {', '.join(CASES)} "
        f"and a shape among {', '.join(SHAPES)} or written NxHxV"
    )


def peak_bytes(step: Step) -> int:
    """Beyond the inputs, and the gradients that the step returns."""
    step()
    torch.cuda.reset_peak_memory_stats()
    gradients = step()
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del gradients
    return peak


def measure(case: str, shape: Shape, rounds: int, block: float) -> list[dict[str, object]]:
    print(f"\n{case}, {shape}", flush=True)
    steps, peaks = {}, {}
    for contender in CASES[case](shape):
        try:
            step = contender.build()
            peaks[contender.name] = peak_bytes(step) / MIB
            steps[contender.name] = step
        except (ImportError, torch.OutOfMemoryError) as error:
            print(f"  {contender.name:24} left out: {str(error).splitlines()[0][:100]}")
    records = []
    for name, timing in time_steps(steps, rounds, block).items():
        spread = f"({timing.least_ratio:.3f} to {timing.most_ratio:.3f})"
        print(
            f"  {name:24}{timing.milliseconds:9.2f} ms {timing.ratio:6.3f}x {spread} "
            f"{peaks[name]:8.0f} MiB",
            flush=True,
        )
        records.append(
            {"case": case, "shape": shape, "name": name, "peak_mib": peaks[name], **asdict(timing)}
        )
    return records


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="*", type=parse_run, metavar="CASE:SHAPE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--block-ms", type=float, default=400)
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    print(*(f"{key}: {value}" for key, value in machine.items()), sep=", ")
    records = []
    for case, shape in arguments.runs or map(parse_run, DOCUMENTED):
        records += measure(case, shape, arguments.rounds, arguments.block_ms)
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps({**machine, "results": records}, indent=1) + "\n")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
