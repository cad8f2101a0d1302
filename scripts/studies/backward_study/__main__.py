"""Train a small GPT with the exact head and with the faster backwards, on the same seeds.

    python -m scripts.backward_study pretrain tied --text a.txt --results runs.jsonl
    python -m scripts.backward_study long distil top-k grpo --text b.txt --checkpoint base.pt ...
    python -m scripts.backward_study finetune --text c.txt --checkpoint base.pt ...
    python -m scripts.backward_study --results runs.jsonl --plot curves.png

Runs that the results file already has are not repeated. Tokenizing needs `tokenizers<1`, and
downloads SmolLM2's tokenizer. The plot needs matplotlib.

The GPT has four layers, a hidden size of 512 and SmolLM2's 49152 ids. A seed fixes the weights and
the batches for every head, one sequence in 20 is held out, and FP8 is forced. The runs in
docs/results/backward-study.jsonl have these steps x tokens, and these texts or tasks:

    pretrain, tied  1000 x 16384  The Linux 6.12 kernel's documentation (by its authors; GPL-2.0)
    long            6104 x 16384  That, GCIDE (GPL), WordNet (Princeton's licence), FOLDOC (GFDL)
                                  and Python packages' sources: 330 MB without repeated long lines
    finetune        250 x 8192    long's exact model, on Perl's documentation (Artistic or GPL)
    distil, top-k   250 x 8192    That model teaches its own first two layers, by forward KL alone
    grpo            100 x 2048    That model reverses four ids out of 1024, after supervision up to
                                  a reward of 0.1

The texts are Debian's linux-doc-6.12, dict-gcide, dict-wn, dict-foldoc and perl-doc. The first is:

    find /usr/share/doc/linux-doc-6.12/Documentation -name '*.rst.gz' \\
        -not -path '*/translations/*' | LC_ALL=C sort | xargs zcat > a.txt
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from scripts.backward_study import checkpoint
from scripts.backward_study.heads import HEADS, Head
from scripts.backward_study.regimes import REGIMES, Recipe
from scripts.backward_study.report import plot, table
from scripts.backward_study.study import read_runs, run_regime
from scripts.backward_study.text import load_tokens
from scripts.examples.corpus import UnusableText


class UsageError(Exception):
    pass


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("regimes", nargs="*", help=f"any of {', '.join(REGIMES)}; with none, only report")
    add("--results", type=Path, required=True, help="a line of JSON for each run")
    add("--plot", type=Path)
    add("--text", type=Path, help="default: Python's own documentation")
    add("--tokens", type=Path, help="read the text's tokens from here, or save them here")
    add("--tokenizer", type=Path, help="a tokenizer.json; default: SmolLM2's")
    add(
        "--checkpoint",
        type=Path,
        help="if it is missing, pretraining saves the exact head's first model here;\n"
        "the other regimes start from it, and take its sizes",
    )
    add("--samples", type=int, default=128, help="the sampled head's K; default: 128")
    group = parser.add_argument_group("in place of each regime's own, which regimes.py lists")
    group.add_argument("--heads", nargs="+", choices=HEADS)
    group.add_argument("--seeds", type=int)
    for name, default in Recipe._field_defaults.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=type(default))
    return parser


def run(name: str, args: argparse.Namespace, tokens: Tensor | None, device: torch.device) -> None:
    regime, start = REGIMES[name], None
    given = {it: getattr(args, it) for it in Recipe._fields if getattr(args, it) is not None}
    recipe = regime.recipe._replace(**given)
    if regime.task != "pretrain":
        if not (args.checkpoint and args.checkpoint.exists()):
            raise UsageError(f"{name} needs a --checkpoint, which a pretraining regime saves")
        start, sizes = checkpoint.load(args.checkpoint, device)
        recipe = recipe._replace(**sizes)
    if regime.task == "grpo":
        tokens = None
    elif len(tokens) <= 2 * recipe.length:
        raise UsageError(f"the text has {len(tokens)} tokens, too few for two sequences")
    elif tokens.max() >= recipe.vocab_size:
        raise UsageError(f"the text has ids beyond the model's {recipe.vocab_size}")
    names = args.heads or regime.heads
    run_regime(
        name,
        recipe,
        heads=[Head(it, args.samples if it == "sampled" else None) for it in names],
        seeds=args.seeds or regime.seeds,
        tokens=tokens,
        start=start,
        results=args.results,
        save_to=args.checkpoint,
    )


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if unknown := [it for it in args.regimes if it not in REGIMES]:
        parser.error(f"there is no regime {unknown[0]}; choose from {', '.join(REGIMES)}")
    tasks = {REGIMES[it].task for it in args.regimes}
    if "distil" in tasks and "fp8" in (args.heads or ()):
        parser.error("the FP8 backward does not serve distillation")
    device, tokens = torch.device("cuda" if torch.cuda.is_available() else "cpu"), None
    try:
        if tasks - {"grpo"}:
            tokens = load_tokens(args.text, args.tokens, args.tokenizer).to(device)
        for name in args.regimes:
            run(name, args, tokens, device)
    except (UnusableText, UsageError) as error:
        parser.error(str(error))
    runs = read_runs(args.results)
    if not any(it["head"] == "exact" for it in runs):
        print(f"{args.results} has no run of the exact head to compare with")
        return
    print(table(runs))
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
