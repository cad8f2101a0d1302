"""Rewrites the tables of the README and the docs from docs/results.

python -m scripts.benchmark.pages

A table stands between `<!-- results: NAME -->` and `<!-- end -->`, where NAME is a function here.
A figure that has no result is left empty.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmark.inputs import SHAPES
from scripts.benchmark.records import OURS, Record, markdown, read_records

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "docs/benchmarks.md", "docs/faster-backward.md")
LETTERS = "ABCDE"

PEERS = {
    "Megatron": "Megatron",
    "TE": "Megatron with TE's loss",
    "quack": "quack",
    "Liger": "Liger",
    "CCE": "CCE",
    "verl": "verl",
    "PyTorch": "PyTorch, unfused",
}
LOSSES = {
    "mean": "Cross-entropy, mean",
    "per-token": "Per token",
    "smoothing": "With label smoothing",
    "compiled": "Under `torch.compile`",
    "fp16": "In fp16",
    "DenseLogits": "`DenseLogits`, with PyTorch's GEMMs",
    "evaluation": "Forward only",
    "entropy": "Log-probs and entropy",
    "entropy + softcap": "The same with a softcap",
    "top 8": "The top 8, forward only",
    "top-32 teacher": "A top-32 teacher",
    "linear teacher": "A linear teacher",
}
MODELS = {"step.json": "Qwen3-0.6B", "step-llama.json": "Four layers of Llama 3 8B"}
HEADS = {
    "stock": "Megatron",
    "te": "TE's loss",
    "fused": "`--fused-lm-head`",
    "fp8": "With an FP8 backward",
    "sampled": "With 128 samples",
}


class Results:
    """The files of a results folder. Of two records of one contender, the later counts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.records = [it for it in read_records([folder / "results.jsonl"]) if "ratio" in it]
        self._by_key = {(it["case"], tuple(it["shape"]), it["name"]): it for it in self.records}

    def find(self, run: str, name: str) -> Record | None:
        case, _, shape = run.rpartition(":")
        return self._by_key.get((case or "cross_entropy", SHAPES[shape], name))

    def cell(self, form: str, run: str, name: str) -> str:
        record = self.find(run, name)
        return form.format(**record, gib=record["peak_mib"] / 1024) if record else ""

    def time(self, run: str, name: str) -> str:
        return self.cell("{ratio:.2f}", run, name)

    def time_and_mib(self, run: str, name: str) -> str:
        return self.cell("{ratio:.2f} / {peak_mib}", run, name)

    def steps(self, file: str) -> dict[str, dict[str, Any]]:
        """For each head, the times of its timed steps in ms, their median, and its peak in GiB."""
        steps = json.loads((self._folder / file).read_text())["steps"]
        heads = {}
        for head in HEADS:
            if own := [it for it in steps if it["head"] == head and not it["warm_up"]]:
                times = [1000 * it["seconds"] for it in own]
                peak = max(it["peak_bytes"] for it in own) / 2**30
                heads[head] = {"times": times, "ms": median(times), "gib": peak}
        return heads


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> str:
    """Only the rows that have a figure, or nothing. The first `words` columns hold none."""
    measured = [row for row in rows if any(row[words:])]
    return markdown(titles, measured, words) if measured else ""


def _by_shape(cell: Callable[[str, str], str], title: str, names: dict[str, str]) -> str:
    rows = ([label, *(cell(it, name) for it in LETTERS)] for name, label in names.items())
    return _table([title, *LETTERS], rows)


def _sizes(shape: str) -> str:
    return "×".join(map(str, SHAPES[shape]))


def _in_pytorch(results: Results, loss: str) -> str:
    """The contender that a loss is compared with. Other ways to the mean have no twin."""
    twin = f"PyTorch {loss}"
    has_twin = any(it["name"] == twin for it in results.records)
    return twin if has_twin else "PyTorch mean"


def machine(results: Results) -> str:
    line = "One {gpu}, with torch {torch} and Triton {triton}."
    return " ".join(dict.fromkeys(line.format(**it) for it in results.records))


def shapes(results: Results) -> str:
    runs = {**{it: it for it in LETTERS}, "F": "mtp_kl:F", "large": "losses:large"}
    floor = partial(results.cell, "{milliseconds:.3g} ms", name="floor")
    rows = ([it, _sizes(it), floor(run)] for it, run in runs.items())
    return markdown(["Shape", "Tokens × hidden × vocabulary", "Floor"], rows, words=2)


def cross_entropy(results: Results) -> str:
    return _by_shape(results.time_and_mib, "Time / MiB", {OURS: "**Ours**", **PEERS})


def variants(results: Results) -> str:
    rows = {
        "B with a softcap of 30": ("options:B", "softcap"),
        "D per token, in a budget of 256 MiB": ("D", "256 MiB budget"),
        "A with half of the labels ignored": ("masked:A", "50% masked"),
        "A in a patched Megatron model, into `main_grad`": ("masked:A", "unmasked in Megatron"),
        "The same, half masked by `loss_mask`": ("masked:A", "50% loss_mask in Megatron"),
    }
    cells = ([label, results.time_and_mib(*key)] for label, key in rows.items())
    return _table(["Ours", "Time / MiB"], cells)


def losses(results: Results) -> str:
    def row(loss: str) -> list[str]:
        pair = loss, _in_pytorch(results, loss)
        return [LOSSES[loss], *(results.time_and_mib("losses:large", it) for it in pair)]

    return _table(["Time / MiB", "Ours", "PyTorch"], map(row, LOSSES))


def small_calls(results: Results) -> str:
    def row(label: str, run: str, *names: str) -> list[str]:
        return [label, *(results.cell("{milliseconds:.2f}", run, it) for it in names)]

    small, tiny = "losses:small", "host:tiny"
    rows = [
        row(f"Cross-entropy, {_sizes('tiny')}", tiny, OURS, "PyTorch unfused", "TE"),
        row(f"Cross-entropy, {_sizes('small')}", small, "mean", "PyTorch mean", ""),
        row("The same in a patched Megatron model", small, "mean in Megatron", "", ""),
    ]
    return _table(["ms", "Ours", "PyTorch", "TE's loss"], rows)


def _beside(results: Results, peer: str, rows: dict[str, tuple[str, str, str]]) -> str:
    """Each row has a run, our contender and the peer's."""
    cells = (
        [label, *(results.time_and_mib(run, it) for it in names)]
        for label, (run, *names) in rows.items()
    )
    return _table(["Time / MiB, at A", "Ours", peer], cells)


def rl(results: Results) -> str:
    rows = {
        "Log-probs and entropy, both with gradients": ("rl:A", "log-probs + entropy", "verl"),
        "Forward only, against one GEMM": ("rl_forward:A", "log-probs + entropy", "verl"),
    }
    return _beside(results, "verl", rows)


def distillation(results: Results) -> str:
    rows = {
        "A linear teacher, forward KL": ("distillation:A", "forward_kl", "Liger forward KL"),
        "Reverse KL": ("distillation:A", "reverse_kl", ""),
        "JSD": ("distillation:A", "jsd", "Liger JSD"),
        "Total variation": ("distillation:A", "total_variation", ""),
        "A top-64 teacher": ("distillation:A", "top 64", ""),
    }
    return _beside(results, "Liger", rows)


def trainers(results: Results) -> str:
    def row(label: str, run: str, name: str) -> list[str]:
        names = f"stock {name}", f"TE {name}", f"{name} in Megatron", f"sampled {name} in Megatron"
        return [label, *(results.cell("{milliseconds:.0f} / {peak_mib}", run, it) for it in names)]

    rows = [
        row("`get_logprobs` with backward, at F", "train_rl:F", "training"),
        row("Without backward", "train_rl:F", "old policy"),
        row("The main head and one MTP head with its KL, at F", "mtp_kl:F", "step"),
        row("An offline teacher's top 64, at A", "offline:A", "teacher"),
        row("Its student", "offline:A", "student"),
        row("Its student with an alpha of 0.9", "offline:A", "student with labels"),
    ]
    return _table(["ms / MiB", "Stock", "TE's loss", "Ours", "128 samples"], rows)


def steps(results: Results) -> str:
    rows = []
    for file, model in MODELS.items():
        heads = results.steps(file)
        for head, it in heads.items():
            spread = f"{min(it['times']):.0f} to {max(it['times']):.0f}"
            figures = f"{it['ms']:.0f}", spread, f"{it['gib']:.1f}"
            rows.append([model if head == "stock" else "", HEADS[head], *figures])
    return _table(["Model", "Head", "Median ms", "Range", "Peak GiB"], rows, words=2)


def backwards(results: Results) -> str:
    names = {"sampled": "128 samples", "FP8": "FP8 permitted"}
    return _by_shape(results.time, "Cross-entropy", names)


def sampled(results: Results) -> str:
    rows = {
        "Into an fp32 `main_grad`": ("sampled:A", "K=128 into main_grad"),
        "256 samples": ("sampled:A", "K=256"),
        "Zipf-distributed labels and logits, as in text": ("sampled:A", "K=128 Zipf"),
        "Cut Cross-Entropy on those, which drops small gradients": ("sampled:A", "CCE Zipf"),
        "Log-probs and entropy": ("sampled_losses:A", "log-probs + entropy"),
        "A top-64 teacher": ("sampled_losses:A", "top-64 teacher"),
        "A linear teacher": ("sampled_losses:A", "linear teacher"),
    }
    return _table(["Sampled, at A", "Time"], ([it, results.time(*key)] for it, key in rows.items()))


def headline(results: Results) -> str:
    form, qwen = "{milliseconds:.0f} ms, {gib:.1f} GiB", results.steps("step.json")

    def head(shape: str) -> list[str]:
        return [results.cell(form, shape, name) for name in ("Megatron", "TE", OURS)]

    step = ["{ms:.0f} ms, {gib:.1f} GiB".format(**qwen[it]) for it in ("stock", "te", "fused")]
    rows = [
        ["Llama 3's head, 32768 tokens", *head("D")],
        ["Qwen3-0.6B's head, 16384 tokens", *head("B")],
        ["A whole Qwen3-0.6B training step", *step],
    ]
    return _table(["Time, memory", "Stock Megatron", "With TE's loss", "megatron_xent"], rows)


_OF_THE_HEAD = machine, shapes, cross_entropy, variants, losses, small_calls, rl, distillation
_OTHERS = trainers, steps, backwards, sampled, headline
TABLES = {table.__name__: table for table in (*_OF_THE_HEAD, *_OTHERS)}
_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.S)


def with_tables(page: str, results: Results) -> str:
    return _MARKED.sub(lambda it: f"{it[1]}\n{TABLES[it[2]](results)}\n\n{it[3]}", page)


def main() -> None:
    results = Results(ROOT / "docs" / "results")
    for page in PAGES:
        path = ROOT / page
        path.write_text(with_tables(path.read_text("utf-8"), results), "utf-8")


if __name__ == "__main__":
    main()
