"""Prints the results of `scripts.benchmark --json` as Markdown, and plots them against N.

python -m scripts.plot_benchmarks docs/results/results.jsonl    # writes the two plots there
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from scripts.benchmark.inputs import SHAPES
from scripts.benchmark.records import OURS, Record, markdown, read_records

LINES = {  # contender: legend, colour, marker
    OURS: ("megatron_xent, default budget", "#D55E00", "o"),
    "Megatron": ("Megatron", "#555555", "s"),
    "TE": ("Megatron with Transformer Engine's loss", "#009E73", "^"),
    "quack": ("quack", "#CC79A7", "v"),
    "Liger": ("Liger", "#0072B2", "D"),
}
EXTRAS = {  # what only some records have: title, format
    "loss_error": ("Worst loss error", ".1e"),
    "dx_error": ("dX error", ".1e"),
    "dw_error": ("dW error", ".1e"),
    "launches": ("Launches", "d"),
    "working_mib": ("MiB without N·H tensors", "d"),
}


def tables(records: list[Record]) -> str:
    """A table for each case and shape."""
    groups = defaultdict(list)
    for record in records:
        groups[record["case"], tuple(record["shape"])].append(record)
    letters = {shape: f"{letter}, " for letter, shape in SHAPES.items()}
    machines = dict.fromkeys(
        "{gpu}, torch {torch}, Triton {triton}.".format(**it) for it in records
    )
    parts = [*machines, "A ratio is to the nearest baseline above it, timed in the same rounds."]
    if samples := {record["error_tokens"] for record in records if "error_tokens" in record}:
        parts.append(
            f"Errors are against fp64, on a batch of at most {max(samples)} tokens at the shape's "
            "H and V."
        )
    for (case, shape), group in groups.items():
        parts.append(f"### {case}: {letters.get(shape, '')}{' × '.join(map(str, shape))}")
        if timed := [record for record in group if "left_out" not in record]:
            parts.append(table(timed))
        if absent := [f"{it['name']}, {it['left_out']}" for it in group if "left_out" in it]:
            parts.append(f"Left out: {'; '.join(absent)}.")
    return "\n\n".join(parts)


def table(records: list[Record]) -> str:
    extras = [key for key in EXTRAS if any(key in record for record in records)]
    titles = ["ms", "× baseline", "Range", "MiB", *(EXTRAS[it][0] for it in extras), "Rounds × ms"]
    rows = [
        [
            record["name"],
            f"{record['milliseconds']:.2f}",
            f"{record['ratio']:.3f}",
            f"{record['least_ratio']:.2f} to {record['most_ratio']:.2f}",
            str(record["peak_mib"]),
            *(format(record[key], EXTRAS[key][1]) if key in record else "" for key in extras),
            f"{record['rounds']} × {record['block_ms']}",
        ]
        for record in records
    ]
    return markdown(["Contender", *titles], rows)


def sweep(records: list[Record]) -> dict[str, list[Record]]:
    """Each line's records by rising N, at the H and V where ours has most. A later record wins."""
    found: dict[tuple, dict[str, dict[int, Record]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        if record["case"] == "cross_entropy" and "left_out" not in record:
            tokens, size, vocab = record["shape"]
            found[record["gpu"], size, vocab][record["name"]][tokens] = record
    best = max(found.values(), key=lambda lines: len(lines[OURS]), default=None)
    if best is None or len(best[OURS]) < 2:
        return {}
    return {name: [it for _, it in sorted(best[name].items())] for name in LINES if best[name]}


def plot(lines: dict[str, list[Record]], key: str) -> Figure:
    figure = Figure(figsize=(7, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, records in lines.items():
        label, color, marker = LINES[name]
        tokens = [record["shape"][0] for record in records]
        values = [record[key] / (1024 if key == "peak_mib" else 1) for record in records]
        emphasis = {"linewidth": 2.5, "zorder": 3} if name == OURS else {}
        axes.plot(tokens, values, label=label, color=color, marker=marker, **emphasis)
        if key == "ratio":
            spread = ([record[end] for record in records] for end in ("least_ratio", "most_ratio"))
            axes.fill_between(tokens, *spread, color=color, alpha=0.15, linewidth=0)
    if key == "ratio":
        axes.axhline(1, color="black", linestyle=":", label="The floor: three bare GEMMs")
        # A peer's small batches can be so slow that they would flatten everything else.
        least, most = axes.dataLim.intervaly
        limits = least - 0.05, min(most, max(2.5, 2 * least)) + 0.05
        axes.set(ylabel="Time, as a multiple of the floor", ylim=limits)
    else:
        axes.set(ylabel="Peak GiB beyond inputs and gradients")
    ticks = sorted({record["shape"][0] for records in lines.values() for record in records})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlabel("Tokens in a call")
    first = lines[OURS][0]
    _, size, vocab = first["shape"]
    axes.set_title(f"Forward and backward, H = {size}, V = {vocab}, {first['gpu']}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--plots", type=Path, help="their folder; the first file's by default")
    arguments = parser.parse_args(argv)
    try:
        records = read_records(arguments.results)
    except (OSError, ValueError) as error:
        parser.error(f"can't read the results: {error}")
    print(tables(records))
    if not (lines := sweep(records)):
        print(f"No plots: they need '{OURS}' at two or more values of N.", file=sys.stderr)
        return
    folder = arguments.plots or arguments.results[0].parent
    folder.mkdir(parents=True, exist_ok=True)
    plot(lines, "ratio").savefig(folder / "time.png")
    plot(lines, "peak_mib").savefig(folder / "memory.png")


if __name__ == "__main__":
    main()
