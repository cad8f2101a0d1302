"""Train a small GPT on real text with the stock head, and with ours in bf16 and with FP8.

    python -m scripts.fp8_study --text corpus.txt --results runs.jsonl --plot gaps.png

Runs that the results file already has are not repeated. Tokenizing needs transformers, and
downloads SmolLM2's tokenizer. The plot needs matplotlib.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from scripts.accuracy.states import MODELS
from scripts.corpus import UnusableText, load_text
from scripts.fp8_study.report import plot, table
from scripts.fp8_study.training import HEADS, Recipe, train


def load_tokens(text: Path | None, cache: Path | None) -> Tensor:
    if cache and cache.exists():
        return torch.load(cache).long()
    lines = [" ".join(line.split()) + "\n" for line in load_text(text).splitlines() if line.strip()]
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(MODELS["smollm2"])(lines).input_ids
    tokens = torch.tensor([token for line in encoded for token in line])
    if cache:
        torch.save(tokens.int(), cache)
    return tokens


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="default: Python's own documentation")
    parser.add_argument("--tokens", type=Path, help="read the tokens from here, or save them here")
    parser.add_argument("--results", type=Path, required=True, help="a line of JSON for each run")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--seeds", type=int, default=4, help="default: 4")
    for name, default in Recipe()._asdict().items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)
    recipe = Recipe(*(getattr(args, name) for name in Recipe._fields))

    lines = args.results.read_text().splitlines() if args.results.exists() else []
    runs = [run for run in map(json.loads, lines) if run["recipe"] == recipe._asdict()]
    done = {(run["seed"], run["head"]) for run in runs}
    if missing := [it for it in product(range(args.seeds), args.heads) if it not in done]:
        try:
            tokens = load_tokens(args.text, args.tokens)
        except UnusableText as error:
            parser.error(str(error))
        if len(tokens) <= 2 * recipe.length:
            parser.error(f"the text has {len(tokens)} tokens, too few for two sequences")
        tokens = tokens.to("cuda" if torch.cuda.is_available() else "cpu")
    for seed, head in missing:
        runs.append(train(head, seed, tokens, recipe) | {"recipe": recipe._asdict()})
        with args.results.open("a") as file:
            print(json.dumps(runs[-1]), file=file)
        print(f"seed {seed}, {head}: {runs[-1]['curve'][-1]}", flush=True)
    print(table(runs))
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
