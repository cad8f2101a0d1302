"""Each head's losses less stock's on the same seed, as a table and a plot."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scripts.fp8_study.training import RARE

Run = dict[str, Any]
TOKENS = {"all": "All tokens", "rare": f"Tokens seen under {RARE} times"}
STYLES = {"bf16": ("Ours in bf16", "#7f7f7f"), "fp8": ("Ours with an FP8 backward", "#d62728")}


def gaps(runs: list[Run], tokens: str) -> dict[str, Tensor]:
    """For each head but stock, [seeds, evaluations]."""
    curves = {
        (run["head"], run["seed"]): torch.tensor([point[tokens] for point in run["curve"]])
        for run in runs
    }
    paired: dict[str, list[Tensor]] = {}
    for (head, seed), curve in sorted(curves.items()):
        if head != "stock" and ("stock", seed) in curves:
            paired.setdefault(head, []).append(curve - curves["stock", seed])
    return {head: torch.stack(rows) for head, rows in paired.items()}


def table(runs: list[Run]) -> str:
    lines = []
    for tokens, title in TOKENS.items():
        stock = torch.tensor([run["curve"][-1][tokens] for run in runs if run["head"] == "stock"])
        lines.append(f"{title}: stock ends at {stock.mean():.4f} nats")
        for head, gap in gaps(runs, tokens).items():
            each = " ".join(f"{it:+.4f}" for it in gap[:, -1])
            lines.append(f"  {head:5} {gap[:, -1].mean():+.4f} on average; by seed {each}")
    return "\n".join(lines)


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    steps = [point["step"] for point in runs[0]["curve"]]
    for axes, (tokens, title) in zip(figure.subplots(1, 2), TOKENS.items(), strict=True):
        for head, gap in gaps(runs, tokens).items():
            label, colour = STYLES[head]
            axes.plot(steps, gap.T, color=colour, alpha=0.3, linewidth=0.8)
            axes.plot(steps, gap.mean(0), color=colour, linewidth=2, label=label)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(title=title, xlabel="Step", ylabel="Validation loss less stock's, nats")
    figure.axes[0].legend(title="Mean, and each seed", frameon=False)
    figure.savefig(path, dpi=110)
