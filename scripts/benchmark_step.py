"""Time whole `pretrain()` steps at a known model's shape, with each output head in turn.

    torchrun --standalone --nproc-per-node 1 scripts/benchmark_step.py [Megatron's arguments]

One process trains one model and changes its head between steps, in an order that rotates, so that
all heads meet the same weights, clocks and temperature. Needs megatron-core 0.21, Transformer
Engine 2.19 or later and a GPU with 60 GiB. Further arguments override the model's.

So small a model can leave the GPU waiting for Python. A last step for each head therefore runs
under the profiler, and sums the time of its kernels, which does not depend on the host.
"""

import argparse
import importlib.metadata
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
from megatron.core import __version__ as megatron_version
from megatron.core.ops.loss.backends import select_cross_entropy
from megatron.core.utils import unwrap_model
from megatron.training import training
from megatron.training.arguments import parse_and_validate_args

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # since this file is run by its path

from megatron_xent._self_check.timing import rotation
from megatron_xent.mcore import patch_model, unpatch_model
from megatron_xent.mcore._head import HEAD
from scripts import pretrain_text
from scripts.examples.step_log import Step, record_steps

HEADS = {
    "stock": "Megatron",
    "native": "Megatron's fused loss",
    "te": "Transformer Engine's loss",
    "fused": "--fused-lm-head",
    "fp8": "with an FP8 backward",
    "sampled": "with a sampled backward",
}
PATCHED: dict[str, dict[str, Any]] = {
    "fused": {},
    "fp8": {"fp8_backward": True},
    "sampled": {"backward_samples": 128},
}

MODELS = {
    "qwen3-0.6b": """
        --num-layers 28 --hidden-size 1024 --ffn-hidden-size 3072 --vocab-size 151936
        --num-attention-heads 16 --qk-layernorm --norm-epsilon 1e-6 --rotary-base 1000000
        --micro-batch-size 4 --global-batch-size 16
    """,
    "llama3-8b-4-layers": """
        --num-layers 4 --hidden-size 4096 --ffn-hidden-size 14336 --vocab-size 128256
        --num-attention-heads 32 --untie-embeddings-and-output-weights --rotary-base 500000
        --micro-batch-size 2 --global-batch-size 16
    """,
}
SHARED = """
    --group-query-attention --num-query-groups 8 --kv-channels 128 --normalization RMSNorm --swiglu
    --disable-bias-linear --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --seq-length 4096 --max-position-embeddings 4096
    --bf16 --transformer-impl transformer_engine --no-gradient-accumulation-fusion
    --lr 1e-4 --lr-decay-style constant --log-interval 1 --eval-iters 0 --eval-interval 1000000
"""


def warm_up_order(heads: list[str]) -> list[str]:
    # Twice each: the first step compiles, and the second settles the allocator.
    return [head for head in heads for _ in range(2)]


class HeadSwitcher:
    """Gives the model the next head of `order` for each step, and profiles the last steps."""

    def __init__(self, order: list[str], profiled_from: int) -> None:
        self.order, self.profiled_from = order, profiled_from
        self.was_fused: list[bool] = []  # at each step, as evidence
        self.kernel_ms: dict[str, float] = {}

    @contextmanager
    def __call__(self, chunks: list[Any]) -> Iterator[None]:
        index = len(self.was_fused)
        head, model = self.order[index], unwrap_model(chunks[-1])
        unpatch_model(chunks)
        # What --cross-entropy-loss-fusion and --cross-entropy-fusion-impl do in the constructor.
        model.vocab_parallel_cross_entropy = (
            select_cross_entropy(True, head) if head in ("native", "te") else select_cross_entropy()
        )
        if head in PATCHED:
            # The first step prints the head's plan, which says whether its backward is in use.
            is_first = head not in self.order[:index]
            patch_model(chunks, strict=True, announce=is_first, **PATCHED[head])
        self.was_fused.append(HEAD in vars(model))
        if index < self.profiled_from or not next(model.parameters()).is_cuda:
            yield
            return
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
        kernels = (it for it in profile.events() if it.device_type.name == "CUDA")
        self.kernel_ms[head] = sum(it.device_time_total for it in kernels) / 1000


def table(timed: dict[str, list[Step]], kernel_ms: dict[str, float], tokens_per_step: int) -> str:
    """Compares each head with the first. Its speed-up is the median of each round's."""
    times = {head: [1000 * step.seconds for step in steps] for head, steps in timed.items()}
    peaks = {head: max(step.peak_bytes for step in steps) / 2**20 for head, steps in timed.items()}
    first = next(iter(timed))
    lines = [
        f"{'':26}{'median ms':>10}{'range':>16}{'tokens/s':>10}{'peak MiB':>10}"
        f"{'speed-up':>10}{'range':>14}{'GiB saved':>11}{'kernels ms':>12}{'speed-up':>10}"
    ]
    for head, ms in times.items():
        gains = [theirs / own for theirs, own in zip(times[first], ms, strict=True)]
        saved, kernels = (peaks[first] - peaks[head]) / 1024, kernel_ms.get(head, math.nan)
        lines.append(
            f"{HEADS[head]:26}{median(ms):>10.1f}{f'{min(ms):.0f} to {max(ms):.0f}':>16}"
            f"{1000 * tokens_per_step / median(ms):>10,.0f}{peaks[head]:>10,.0f}"
            f"{median(gains):>10.3f}{f'{min(gains):.2f} to {max(gains):.2f}':>14}{saved:>11.2f}"
            f"{kernels:>12.1f}{kernel_ms.get(first, math.nan) / kernels:>10.3f}"
        )
    return "\n".join(lines)


def describe_machine() -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "megatron-core": megatron_version}
    for name in ("triton", "transformer_engine"):
        if name in sys.modules:
            versions[name] = importlib.metadata.version(name)
    return {"device": torch.cuda.get_device_properties(0).name, **versions}


def parse_own_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--heads",
        nargs="+",
        choices=HEADS,
        default=["stock", "te", "fused"],
        help="default: stock te fused",
    )
    parser.add_argument("--model", choices=MODELS, default="qwen3-0.6b", help="default: qwen3-0.6b")
    parser.add_argument("--rounds", type=int, default=8, help="timed steps a head (default: 8)")
    parser.add_argument("--no-profile", action="store_true", help="leave out the kernels' time")
    parser.add_argument("--output", type=Path, help="write every step here, as JSON")
    options, megatron_arguments = parser.parse_known_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    return options, megatron_arguments


def main() -> None:
    options, overrides = parse_own_arguments()
    warm_up = warm_up_order(options.heads)
    order = warm_up + rotation(options.heads, options.rounds)
    profiled = [] if options.no_profile else options.heads
    switcher = HeadSwitcher(order + profiled, profiled_from=len(order))
    arguments = [*MODELS[options.model].split(), *SHARED.split(), *overrides]
    arguments += ["--train-iters", str(len(switcher.order))]
    sys.argv[1:] = arguments
    args = parse_and_validate_args(extra_args_provider=pretrain_text.add_text_arguments)
    machine = describe_machine()
    if "te" in options.heads and "transformer_engine" not in machine:
        sys.exit("error: the head 'te' needs Transformer Engine, which did not import")
    # These compile variants that this model never runs. The warm-up steps compile the rest.
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *args, **kw: None

    with record_steps(switcher) as steps:
        pretrain_text.train(args)

    if args.rank != args.world_size - 1:
        return
    taken = list(zip(order, steps[: len(order)], strict=True))
    timed = {
        head: [step for used, step in taken[len(warm_up) :] if used == head]
        for head in options.heads
    }
    print("\n" + ", ".join(f"{name} {value}" for name, value in machine.items()))
    print(table(timed, switcher.kernel_ms, args.global_batch_size * args.seq_length))
    if options.output:
        rows = [
            {"head": head, "fused": switcher.was_fused[i], "warm_up": i < len(warm_up)}
            | asdict(step)
            for i, (head, step) in enumerate(taken)
        ]
        results: dict[str, Any] = {**machine, "arguments": " ".join(arguments)}
        results |= {"kernel_ms": switcher.kernel_ms, "steps": rows}
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
