"""Time, peak memory and error of the head on one GPU, beside the floor and the installed peers.

python -m scripts.benchmark llama3-8b --tokens 4096,16384
python -m scripts.benchmark 4096x2048x50304 rl:A --only ours,verl
python -m scripts.benchmark losses:small losses:large --against ../another-checkout
python -m scripts.benchmark --json results.jsonl    # the runs that the docs publish

Forward and backward, in bf16. The floor is the head's three GEMMs in bare cuBLAS. Memory is the
peak beyond inputs and gradients. Errors are against fp64, on the batch's first 1024 tokens with the
whole weight: absolute for the worst token's loss, and relative to the norm for dX and dW.
"""

import argparse
import gc
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import triton

from megatron_xent._self_check.measure import reason
from scripts.benchmark import published
from scripts.benchmark.cases import CASES
from scripts.benchmark.contender import Contender
from scripts.benchmark.inputs import MODELS, SHAPES, Shape
from scripts.benchmark.measure import Result, measure
from scripts.benchmark.other_checkout import cases_of
from scripts.benchmark.records import json_line

DEFAULT_TOKENS = 8192
OTHER = " (other)"  # ends the name of a contender from another checkout


def parse_run(text: str, tokens: int = DEFAULT_TOKENS) -> tuple[str, Shape]:
    case, _, shape = text.rpartition(":")
    case, sizes = case or "cross_entropy", shape.split("x")
    if case not in CASES:
        raise ValueError(f"the case {case!r} is not among {', '.join(CASES)}")
    if shape in SHAPES:
        return case, SHAPES[shape]
    if shape.lower() in MODELS:
        return case, Shape(tokens, *MODELS[shape.lower()])
    if len(sizes) == 3 and all(size.isdecimal() and int(size) for size in sizes):
        return case, Shape(*map(int, sizes))
    raise ValueError(
        f"the shape {shape!r} is neither NxHxV nor among {', '.join([*SHAPES, *MODELS])}"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    sections = {
        "cases": {name: case.__doc__ for name, case in CASES.items()},
        "shapes (N x H x V)": SHAPES,
        "models (H x V)": {name: f"{size} x {vocab}" for name, (size, vocab) in MODELS.items()},
    }
    parser = argparse.ArgumentParser(
        prog="python -m scripts.benchmark",
        description=__doc__,
        epilog="\n\n".join(
            "\n".join([f"{title}:", *(f"  {name:16}{text}" for name, text in entries.items())])
            for title, entries in sections.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("runs", nargs="*", metavar="[CASE:]SHAPE", help="NxHxV, a letter or a model; see below")
    add(
        "--tokens",
        type=lambda text: [positive(part) for part in text.split(",")],
        metavar="N,...",
        help=f"for models; {DEFAULT_TOKENS} by default",
    )
    names = {"type": lambda text: text.split(","), "default": [], "metavar": "NAME,..."}
    add("--only", **names, help="contenders as printed, with * as a wildcard; or ours, or peers")
    add("--skip", **names, help="likewise; the baseline always runs")
    add(
        "--against",
        type=Path,
        metavar="DIR",
        help=f"time ours from this checkout too, in the same rounds, as NAME{OTHER}",
    )
    add("--rounds", type=positive, default=4, help="an even number runs each order both ways")
    add("--block-ms", type=positive, default=400, help="each contender's time in a round, at least")
    add("--no-errors", action="store_true", help="leave out the comparison with fp64")
    add("--json", type=Path, help="append the results to this file, one a line")
    return parser


def matches(contender: Contender, pattern: str) -> bool:
    names = contender.name.lower(), "peers" if contender.is_peer else "ours"
    return any(fnmatchcase(name, pattern.strip().lower()) for name in names)


def run(
    case: str, shape: Shape, only: list[str], arguments: argparse.Namespace, matched: set[str]
) -> list[Result]:
    """Adds to `matched` the patterns of --only and --skip that name one of the contenders."""
    try:
        baseline, *others = CASES[case](shape)
        twins = cases_of(arguments.against)[case](shape) if arguments.against else []
    except torch.OutOfMemoryError as error:
        return [{"name": "inputs", "peer": False, "left_out": reason(error)}]
    twin_of = {it.name: replace(it, name=it.name + OTHER) for it in twins if not it.is_peer}

    def is_among(contender: Contender, patterns: list[str]) -> bool:
        hits = {pattern for pattern in patterns if matches(contender, pattern)}
        matched.update(hits)
        return bool(hits)

    chosen = [baseline]
    for contender in others:
        skipped = is_among(contender, arguments.skip)
        if (not only or is_among(contender, only)) and not skipped:
            chosen.append(contender)
            twin = twin_of.get(contender.name)
            if twin and not is_among(twin, arguments.skip):
                chosen.append(twin)
    return measure(chosen, arguments.rounds, arguments.block_ms, not arguments.no_errors)


def describe(result: Result) -> str:
    if "left_out" in result:
        return "  {name:29}left out: {left_out}".format(**result)
    line = (
        "  {name:29}{milliseconds:8.2f} ms {ratio:6.3f}x ({least_ratio:.3f} to {most_ratio:.3f})"
        "{peak_mib:7} MiB"
    ).format(**result)
    for title, key in (("loss", "loss_error"), ("dX", "dx_error"), ("dW", "dw_error")):
        line += f"  {title} {result[key]:.1e}" if key in result else ""
    if "launches" in result:
        line += f"  {result['launches']} launches"
    if "working_mib" in result:
        line += f"  {result['working_mib']} MiB beyond inputs, gradients and N·H tensors"
    if "errors_left_out" in result:
        line += f"  errors left out: {result['errors_left_out']}"
    return line


def main(argv: list[str] | None = None) -> int:
    """The exit status: 1 if a contender other than a peer was left out."""
    parser = make_parser()
    arguments = parser.parse_intermixed_args(argv)
    texts, lengths = arguments.runs or list(published.RUNS), arguments.tokens or [DEFAULT_TOKENS]
    try:
        runs = {parse_run(text, tokens): text for text in texts for tokens in lengths}
        if arguments.against:
            cases_of(arguments.against)
    except ValueError as error:
        parser.error(str(error))
    if arguments.tokens and not any(text.split(":")[-1].lower() in MODELS for text in texts):
        parser.error("--tokens applies to a named model, and none is given")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    gpu = torch.cuda.get_device_name()
    machine = {"gpu": gpu, "torch": torch.__version__, "triton": triton.__version__}
    print(*(f"{key}: {value}" for key, value in machine.items()), sep=", ")
    matched: set[str] = set()
    failed = False
    for (case, shape), text in runs.items():
        only = arguments.only or ([] if arguments.runs else published.RUNS[text].split(","))
        print(f"\n{case}, {shape}", flush=True)
        results = run(case, shape, only, arguments, matched)
        print(*map(describe, results), sep="\n", flush=True)
        if arguments.json:
            with arguments.json.open("a") as file:
                records = ({"case": case, "shape": shape, **it, **machine} for it in results)
                file.writelines(map(json_line, records))
        failed |= any("left_out" in result and not result["peer"] for result in results)
        gc.collect()  # a model freed in the middle of a later step would distort its peak
        torch.cuda.empty_cache()
    for pattern in sorted({*arguments.only, *arguments.skip} - matched):
        print(f"No contender is named {pattern!r}.", file=sys.stderr)
    return int(failed)
