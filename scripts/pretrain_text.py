"""Pretrain a GPT on a text file with Megatron's `pretrain()`, from the megatron-core wheel alone.

    torchrun ... scripts/pretrain_text.py <Megatron's arguments> --vocab-size V \\
        [--text-file FILE] [--step-log FILE.json]

Needs megatron-core 0.19.2 or later, and no tokenizer or preprocessed data. Like any Megatron entry
script it knows nothing of megatron_xent: run it through `-m megatron_xent` to fuse its head.
"""

import argparse
import functools
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import megatron.core.datasets.utils as dataset_utils
import torch
from megatron.core import __version__ as megatron_version
from megatron.core.enums import ModelType
from megatron.training import argument_utils, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # since this file is run by its path

from scripts.examples.corpus import UnusableText, load_text, require_length, tokenize
from scripts.examples.step_log import record_steps, write_steps

HELD_OUT_SHARE = 0.05


class Passages(torch.utils.data.Dataset):
    """Runs of tokens from random places. A sample depends on its index alone, so runs resume."""

    def __init__(self, tokens: Tensor, length: int, count: int) -> None:
        self.tokens, self.length, self.count = tokens, length, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        start = random.Random(index).randint(0, len(self.tokens) - self.length)
        return self.tokens[start : start + self.length]


class TextDatasets:
    """Megatron's dataset provider. Evaluation reads the end of the text, which training skips."""

    is_distributed = True  # every rank reads its own copy, so batches need no broadcast

    def __init__(self, args: argparse.Namespace) -> None:
        self.length = args.seq_length + 1
        tokens = tokenize(load_text(args.text_file), args.vocab_size)
        require_length(tokens, 2 * self.length, args.text_file)
        held_out = max(int(len(tokens) * HELD_OUT_SHARE), self.length)
        self.training, self.held_out = torch.tensor(tokens).split(
            [len(tokens) - held_out, held_out]
        )

    def __call__(self, counts: list[int], vp_stage: int | None = None) -> list[Passages | None]:
        parts = (self.training, self.held_out, self.held_out)
        return [
            Passages(part, self.length, count) if count else None
            for part, count in zip(parts, counts, strict=True)
        ]


def forward_step(batches: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Callable]:
    batch = next(batches).cuda()
    tokens, labels = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    loss_mask = torch.ones_like(labels, dtype=torch.float32)
    losses = model(tokens, positions, attention_mask=None, labels=labels, loss_mask=loss_mask)
    return losses, functools.partial(sum_losses, loss_mask)


def sum_losses(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, count = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}


def add_text_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("pretrain_text")
    group.add_argument(
        "--text-file", type=Path, help="UTF-8 text to train on (default: Python's documentation)"
    )
    group.add_argument(
        "--step-log", type=Path, help="write each step's loss, time and peak memory here, as JSON"
    )
    # Megatron's own tokenizer and data pipeline go unused, but it insists on having them.
    parser.set_defaults(tokenizer_type="NullTokenizer", mock_data=True, num_workers=0)
    return parser


def train(args: argparse.Namespace) -> None:
    """Run `pretrain()` on arguments that were parsed with `add_text_arguments`."""
    if args.vocab_size is None:
        sys.exit("error: --vocab-size is required")
    if args.context_parallel_size > 1:
        sys.exit("error: pretrain_text.py does not split batches for --context-parallel-size")
    try:
        datasets = TextDatasets(args)
    except UnusableText as error:
        sys.exit(f"error: {error}")
    # The wheel ships its dataset helper already built, and no Makefile to build it again.
    dataset_utils.compile_helpers = lambda: None
    pretrain(_run_config(args), datasets, ModelType.encoder_or_decoder, forward_step)


def _run_config(args: argparse.Namespace) -> Any:
    model_config = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    if not megatron_version.startswith("0.19."):
        global_vars.set_run_config(config)
    if megatron_version.startswith("0.20."):  # 0.19 does this in parsing, 0.21 in pretrain()
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return config


def main() -> None:
    args = parse_and_validate_args(extra_args_provider=add_text_arguments)
    if args.step_log is None:
        train(args)
        return
    args.step_log.parent.mkdir(parents=True, exist_ok=True)
    with record_steps() as steps:
        try:
            train(args)
        finally:  # --exit-interval leaves pretrain() by SystemExit
            if steps and args.rank == args.world_size - 1:
                write_steps(steps, args.step_log)


if __name__ == "__main__":
    main()
