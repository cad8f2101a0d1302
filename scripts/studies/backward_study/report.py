"""Each head's results less the exact head's on the same seed, as a table and a plot."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from scripts.backward_study.heads import HEADS
from scripts.backward_study.regimes import REGIMES
from scripts.backward_study.study import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

METRICS = {
    "all": "loss",
    "rare": "loss on rare ids",
    "kl": "KL",
    "reward": "reward",
    "entropy": "entropy",
}
LIMITS = {"all": 0.002, "rare": 0.02, "kl": 0.002}  # nats that a head may lose
COLOURS = {"exact": "black", "sampled": "#0072b2", "fp8": "#d55e00", "stock": "#999999"}


class Comparison(NamedTuple):
    """Runs that differ only in their head and seed."""

    title: str
    exact: dict[int, Run]  # by seed
    others: dict[str, list[Run]]  # by the head's label, on seeds that the exact head has

    @property
    def metrics(self) -> list[str]:
        return [it for it in METRICS if it in next(iter(self.exact.values()))["curve"][0]]

    def gaps(self, runs: list[Run], metric: str) -> Tensor:
        return curves(runs, metric) - curves([self.exact[it["seed"]] for it in runs], metric)


def curves(runs: list[Run], metric: str) -> Tensor:
    """[runs, evaluations]"""
    rows = [[point[metric] for point in run["curve"]] for run in runs]
    return torch.tensor(rows, dtype=torch.float64)


def comparisons(runs: list[Run]) -> list[Comparison]:
    groups: dict[tuple, list[Run]] = {}
    for run in sorted(runs, key=lambda it: list(REGIMES).index(it["regime"])):
        groups.setdefault((run["regime"], run["inputs"], *run["recipe"].values()), []).append(run)
    found = []
    for (name, inputs, *_), group in groups.items():
        regime = REGIMES[name]
        changed = [
            f"{field} {value:g}"
            for field, value in group[0]["recipe"].items()
            if value != getattr(regime.recipe, field)
        ]
        if len({it for other, it, *_ in groups if other == name}) > 1:
            changed.append(f"inputs {inputs}")
        exact = {run["seed"]: run for run in group if run["head"] == "exact"}
        others: dict[str, list[Run]] = {}
        for run in sorted(group, key=lambda it: (HEADS.index(it["head"]), it["seed"])):
            if run["head"] != "exact" and run["seed"] in exact:
                label = f"sampled, K = {run['samples']}" if run["samples"] else run["head"]
                others.setdefault(label, []).append(run)
        if exact:
            found.append(Comparison(", ".join([regime.title, *changed]), exact, others))
    return found


def table(runs: list[Run]) -> str:
    """Final values, in Markdown: the mean over seeds, and their range."""
    lines = [
        "| Regime | Metric | Exact head | Other head | Seeds | Less exact's | Within the limit |",
        "|---|---|---:|---|---:|---:|---|",
    ]
    for comparison in comparisons(runs):
        for metric in comparison.metrics:
            exact = curves(list(comparison.exact.values()), metric)[:, -1]
            start = f"| {comparison.title} | {METRICS[metric]} | {_summary(exact, '.4f')} |"
            for label, paired in comparison.others.items():
                gaps = comparison.gaps(paired, metric)[:, -1]
                verdict = _verdict(metric, gaps, exact)
                lines.append(
                    f"{start} {label} | {len(gaps)} | {_summary(gaps, '+.4f')} | {verdict} |"
                )
    return "\n".join(lines)


def _summary(values: Tensor, form: str) -> str:
    spread = f" ({values.min():{form}} to {values.max():{form}})" if len(values) > 1 else ""
    return f"{values.mean():{form}}{spread}"


def _verdict(metric: str, gaps: Tensor, exact: Tensor) -> str:
    """A loss has a fixed limit. The mean reward must reach the exact head's worst seed."""
    if metric in LIMITS:
        return "yes" if gaps.mean() <= LIMITS[metric] else "NO"
    if metric == "reward":
        return "yes" if exact.mean() + gaps.mean() >= exact.min() else "NO"
    return ""


def plot(runs: list[Run], path: Path) -> None:
    """A row for each regime: every head's curve, then its gaps to the exact head."""
    from matplotlib.figure import Figure

    rows = comparisons(runs)
    figure = Figure(figsize=(11, 0.6 + 1.8 * len(rows)), layout="constrained")
    for row, comparison in zip(figure.subplots(len(rows), 3, squeeze=False), rows, strict=True):
        first, exact = comparison.metrics[0], list(comparison.exact.values())
        title = textwrap.fill(f"{comparison.title}: {METRICS[first]}", 38)
        row[0].set_title(title, loc="left", weight="bold", size=10)
        for label, paired in (comparison.others | {"exact": exact}).items():
            _draw(row[0], curves(paired, first), paired[0], label)
        for axes, metric in zip(row[1:], comparison.metrics[:2], strict=True):
            axes.set_title(f"{METRICS[metric].capitalize()}, less exact's", loc="left", size=10)
            axes.axhline(0, color="black", linewidth=0.6)
            if metric in LIMITS:
                axes.axhline(LIMITS[metric], color="black", linewidth=0.8, ls=":", label="limit")
            for label, paired in comparison.others.items():
                _draw(axes, comparison.gaps(paired, metric), paired[0], label)
    named = {it.get_label(): it for axes in figure.axes for it in axes.lines}
    handles = [line for label, line in sorted(named.items()) if not label.startswith("_")]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel("Step. Validation losses are in nats. Thin lines are seeds.", size=10)
    figure.savefig(path, dpi=100)


def _draw(axes: "Axes", values: Tensor, run: Run, label: str) -> None:
    steps, colour = [point["step"] for point in run["curve"]], COLOURS[run["head"]]
    axes.plot(steps, values.T, color=colour, alpha=0.3, linewidth=0.7)
    style = "--" if run["head"] == "exact" else "-"
    axes.plot(steps, values.mean(0), style, color=colour, linewidth=1.6, label=label)
