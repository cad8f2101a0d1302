"""The demo's table and plot."""

from pathlib import Path
from statistics import fmean, median

from scripts.examples.step_log import Step

WINDOW = 20  # steps that a mean loss is taken over


def losses(steps: list[Step]) -> list[float]:
    return [step.loss for step in steps if step.loss is not None]


def window_gaps(stock: list[Step], fused: list[Step]) -> list[float]:
    """For each whole window, how far the fused mean loss lies above stock's, as a fraction."""
    ours, theirs = losses(fused), losses(stock)
    windows = [slice(end - WINDOW, end) for end in range(WINDOW, len(theirs) + 1, WINDOW)]
    return [fmean(ours[window]) / fmean(theirs[window]) - 1 for window in windows]


def comparison(stock: list[Step], fused: list[Step], tokens_per_step: int, on_gpu: bool) -> str:
    runs = (stock, fused)
    final = [fmean(losses(run)[-WINDOW:]) for run in runs]
    speed = [tokens_per_step / median(step.seconds for step in run) for run in runs]
    peak = [max(step.peak_bytes for step in run) / 2**20 for run in runs]
    rows = [
        (f"Final loss (last {WINDOW} steps)", final, ".4f"),
        ("Tokens/s (median step)", speed, ",.0f"),
        (f"Peak {'GPU' if on_gpu else 'process'} memory (MiB)", peak, ",.0f"),
    ]
    lines = [f"{'':28}{'stock':>11}{'fused':>11}{'fused/stock':>14}"]
    lines += [
        f"{name:28}{theirs:>11{style}}{ours:>11{style}}{ours / theirs:>14.3f}"
        for name, (theirs, ours), style in rows
    ]
    gap = max(map(abs, window_gaps(stock, fused)))
    return "\n".join([*lines, "", f"Largest gap between {WINDOW}-step mean losses: {gap:.4%}"])


def plot_losses(stock: list[Step], fused: list[Step], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # late: it takes a second

    figure = Figure(figsize=(8, 5.5), dpi=130, layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    numbers = range(1, len(stock) + 1)
    # Stock is the wider line, so that it still shows where the two coincide.
    curves.plot(numbers, losses(stock), color="#b8b8b8", linewidth=3.5, label="stock")
    curves.plot(numbers, losses(fused), color="#0b62a4", linewidth=1, label="--fused-lm-head")
    curves.set_title(title, fontsize=11)
    curves.set_ylabel("training loss")
    curves.legend(frameon=False)

    percentages = [100 * gap for gap in window_gaps(stock, fused)]
    edges = range(0, len(stock) + 1, WINDOW)
    gaps.axhline(0, color="#b8b8b8", linewidth=3.5, zorder=0)
    gaps.stairs(percentages, edges, baseline=None, color="#0b62a4", linewidth=1.2)
    limit = max(1, 1.2 * max(map(abs, percentages)))
    gaps.set(xlabel="step", ylabel=f"fused − stock, %\n({WINDOW}-step means)", ylim=(-limit, limit))
    for axes in (curves, gaps):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
