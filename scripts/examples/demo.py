"""Train one Megatron GPT twice, with the stock head and with --fused-lm-head, and compare.

Both runs go through pretrain(), from the same weights and on the same batches. Neither needs
Transformer Engine or Apex. The output folder gets the plot loss.png, Megatron's logs stock.log and
fused.log, and each step's loss, time and peak memory in stock.json and fused.json. The top of a log
lists its arguments, from which scripts/pretrain_text.py can train a shape of your own.

A text needs about a thousand words on a GPU, and 130 on CPU. A short one is soon memorised, and a
relative gap between two losses near 0 says little, so bring a megabyte or more.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # since this file is run by its path

from scripts.examples.corpus import (
    BUILT_IN_CREDIT,
    UnusableText,
    load_text,
    require_length,
    tokenize,
)
from scripts.examples.demo_report import WINDOW, comparison, plot_losses
from scripts.examples.step_log import Step, read_steps

SCRIPTS = Path(__file__).resolve().parents[1]
_PROGRESS = re.compile(r"iteration +(\d+)/.*lm loss: (\S+)")


@dataclass(frozen=True)
class Model:
    layers: int
    hidden_size: int
    vocab_size: int
    sequence_length: int
    batch_size: int
    learning_rate: float

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length

    def __str__(self) -> str:
        return (
            f"{self.layers} layers, hidden size {self.hidden_size}, "
            f"vocabulary {self.vocab_size:,}, {self.tokens_per_step:,} tokens a step"
        )


GPU_MODEL = Model(6, 512, 128256, sequence_length=512, batch_size=16, learning_rate=3e-4)
CPU_MODEL = Model(2, 64, 8192, sequence_length=64, batch_size=4, learning_rate=1.5e-3)


def megatron_arguments(model: Model, steps: int, on_gpu: bool) -> list[str]:
    arguments = f"""
        --num-layers {model.layers} --hidden-size {model.hidden_size}
        --num-attention-heads {max(model.hidden_size // 64, 2)} --vocab-size {model.vocab_size}
        --seq-length {model.sequence_length} --max-position-embeddings {model.sequence_length}
        --micro-batch-size {model.batch_size} --hidden-dropout 0 --attention-dropout 0
        --train-iters {steps} --lr {model.learning_rate} --lr-warmup-iters {steps // 10}
        --lr-decay-style cosine --min-lr {model.learning_rate / 10:g}
        --log-interval {WINDOW} --eval-iters 0 --eval-interval {steps}
    """
    without_te_or_apex = """
        --transformer-impl local --no-gradient-accumulation-fusion --no-persist-layer-norm
        --no-masked-softmax-fusion --no-rope-fusion
    """
    device = "--bf16" if on_gpu else "--distributed-backend gloo"
    return f"{arguments} {without_te_or_apex} {device}".split()


def environment() -> dict[str, str]:
    """What torchrun would set for a single rank, without its seconds of start-up."""
    return {
        **os.environ,
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SCRIPTS.parent), os.getenv("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        # Compiling Megatron's activations would outlast the training. Neither head needs it.
        "TORCHDYNAMO_DISABLE": "1",
    }


def train(name: str, arguments: list[str], on_gpu: bool, output: Path) -> list[Step]:
    """Run `pretrain()` through the launcher, showing its progress and keeping its log."""
    log_path, steps_path = output / f"{name}.log", output / f"{name}.json"
    command = [
        sys.executable,
        *([] if on_gpu else [str(SCRIPTS / "shims" / "cpu_megatron.py")]),
        *("-m", "megatron_xent", str(SCRIPTS / "pretrain_text.py")),
        *(*arguments, "--step-log", str(steps_path)),
    ]
    env = environment() if on_gpu else {**environment(), "CUDA_VISIBLE_DEVICES": ""}
    with (
        log_path.open("w", encoding="utf-8") as log,
        subprocess.Popen(
            command,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        assert process.stdout is not None
        for line in process.stdout:
            log.write(line)
            if progress := _PROGRESS.search(line):
                print(f"  step {progress[1]:>4}   loss {float(progress[2]):.4f}", flush=True)
            elif "megatron_xent:" in line:
                print(f"  {line.strip()}", flush=True)
    logged = log_path.read_text(encoding="utf-8")
    if process.returncode != 0:
        ending = "\n".join(logged.splitlines()[-25:])
        sys.exit(f"{ending}\n\nerror: the {name} run failed. Its whole log is in {log_path}")
    if "--fused-lm-head" in arguments and "head is fused" not in logged:
        sys.exit(f"error: the head was not fused, so there is nothing to compare. See {log_path}")
    return read_steps(steps_path)


def gpu_name() -> str | None:
    import torch  # late, so that a bad file is reported at once

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/demo.sh",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        help="UTF-8 text to train on (default: Python's documentation)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("demo-output"),
        help="folder for the plot and the logs (default: %(default)s)",
    )
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    args = parser.parse_args()
    if args.steps < WINDOW:
        parser.error(f"--steps must be at least {WINDOW}, got {args.steps}")
    return args


def run_demo(args: argparse.Namespace) -> None:
    text = load_text(args.file)
    gpu = None if args.cpu else gpu_name()
    on_gpu = gpu is not None
    model = GPU_MODEL if on_gpu else CPU_MODEL
    tokens = tokenize(text, model.vocab_size)
    require_length(tokens, 2 * (model.sequence_length + 1), args.file)
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot make the folder {args.output}: {error.strerror}")

    if not on_gpu:
        print(
            f"{'--cpu given' if args.cpu else 'No GPU found'}: training a small model on the CPU, "
            "for about a minute.\nThe fused head runs in plain torch there, so this shows that the "
            "losses agree, not what a GPU gains."
        )
    print(f"Device: {gpu or 'CPU'}\nModel:  {model}\nText:   {args.file or BUILT_IN_CREDIT}")
    passes = args.steps * model.tokens_per_step / len(tokens)
    print(f"        {len(tokens):,} tokens; {args.steps} steps make {passes:.1f} passes over them")

    with tempfile.TemporaryDirectory() as folder:
        # A copy, because the built-in text takes seconds to gather and a pipe reads only once.
        text_file = Path(folder, "text.txt")
        text_file.write_text(text, encoding="utf-8")
        arguments = [*megatron_arguments(model, args.steps, on_gpu), "--text-file", str(text_file)]
        print("\nStock Megatron (it takes a while to start)", flush=True)
        stock = train("stock", arguments, on_gpu, args.output)
        print("\nThe same command with --fused-lm-head", flush=True)
        fused = train("fused", [*arguments, "--fused-lm-head"], on_gpu, args.output)

    print(f"\n{comparison(stock, fused, model.tokens_per_step, on_gpu)}")
    plot = args.output / "loss.png"
    plot_losses(stock, fused, f"Megatron GPT on {gpu or 'the CPU'}\n{model}", plot)
    print(f"Plot: {plot}")


if __name__ == "__main__":
    try:
        run_demo(parse_arguments())
    except UnusableText as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
