"""Runs a regime's heads and seeds, but for those that the results file already has."""

import copy
import json
import time
import zlib
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scripts.backward_study import checkpoint
from scripts.backward_study.grpo import Grpo
from scripts.backward_study.heads import EXACT, Head
from scripts.backward_study.language import Distillation, NextToken
from scripts.backward_study.model import Gpt
from scripts.backward_study.regimes import REGIMES, Recipe, Regime
from scripts.backward_study.text import split
from scripts.backward_study.training import Task, train

Run = dict[str, Any]


def read_runs(results: Path) -> list[Run]:
    return [json.loads(it) for it in results.read_text().splitlines()] if results.exists() else []


def run_regime(
    name: str,
    recipe: Recipe,
    heads: Iterable[Head],
    seeds: int,
    tokens: Tensor | None,
    start: Gpt | None,
    results: Path,
    save_to: Path | None,
) -> None:
    """If `save_to` is missing, it gets the exact head's first model, even by repeating that run."""
    # Runs are comparable only on the same tokens, and from the very same weights.
    inputs = checksum(it for it in (tokens, start and start.head) if it is not None)
    for seed, head in product(range(seeds), heads):
        run = {"regime": name, "head": head.name, "samples": head.samples, "seed": seed}
        run |= {"recipe": recipe._asdict(), "inputs": inputs}
        is_done = any(run.items() <= it.items() for it in read_runs(results))
        saves = save_to is not None and (head, seed) == (EXACT, 0) and not save_to.exists()
        if is_done and not saves:
            continue
        began = time.monotonic()
        task = make_task(REGIMES[name], recipe, seed, tokens, start)
        curve = train(task, head, recipe)
        if saves:
            checkpoint.save(task.model, recipe, save_to)
        if not is_done:
            with results.open("a") as file:  # one write, so that processes can share the file
                file.write(json.dumps(run | task.facts | {"curve": curve}) + "\n")
        seconds = time.monotonic() - began
        print(f"{name}, seed {seed}, {head.name}, {seconds:.0f} s: {curve[-1]}", flush=True)


def make_task(
    regime: Regime,
    recipe: Recipe,
    seed: int,
    tokens: Tensor | None,
    start: Gpt | None,
) -> Task:
    if regime.task == "grpo":
        return Grpo(start, recipe, seed)
    torch.manual_seed(seed)
    data = split(tokens, recipe)
    if regime.task == "distil":
        return Distillation(start, data, regime.top_k)
    if regime.task == "finetune":
        return NextToken(copy.deepcopy(start), data)
    with tokens.device:
        model = Gpt(recipe, regime.is_tied)
    return NextToken(model, data)


def checksum(tensors: Iterable[Tensor]) -> str:
    return "-".join(f"{zlib.crc32(it.detach().cpu().numpy()):08x}" for it in tensors)
