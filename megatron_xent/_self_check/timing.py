"""Times steps against each other on a GPU that throttles on power.

A short burst flatters whatever runs after a pause. So each step runs in long blocks, in an order
that rotates over several rounds, and is compared with the baseline of its own round.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

Step = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # the median over rounds
    ratio: float  # to the first step
    least_ratio: float
    most_ratio: float
    rounds: int
    calls: int  # in a block


def rotation(names: list[str], rounds: int) -> list[str]:
    """Each name once a round, in orders whose starts are spread over the whole list."""
    turns: list[str] = []
    orders = math.ceil(rounds / 2)
    for turn in range(rounds):
        first = turn // 2 * len(names) // orders
        order = names[first:] + names[:first]
        # A step inherits the clock that the one before it left, so run each order both ways.
        turns += reversed(order) if turn % 2 else order
    return turns


def time_steps(steps: dict[str, Step], rounds: int, block_milliseconds: float) -> dict[str, Timing]:
    """The steps must be warm."""
    repeats = {name: _calls_to_fill(step, block_milliseconds) for name, step in steps.items()}
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for name in rotation(names, rounds):
        times[name].append(_time(steps[name], repeats[name]))

    def summary(own: list[float], calls: int) -> Timing:
        ratios = [time / baseline for time, baseline in zip(own, times[names[0]], strict=True)]
        medians = statistics.median(own), statistics.median(ratios)
        return Timing(*medians, min(ratios), max(ratios), rounds, calls)

    return {name: summary(own, repeats[name]) for name, own in times.items()}


def _calls_to_fill(step: Step, block_milliseconds: float) -> int:
    estimate = _time(step, 1)
    if estimate < block_milliseconds / 20:  # one short call is mostly the wait for its launch
        estimate = _time(step, 4)
    return max(math.ceil(block_milliseconds / estimate), 1)


def _time(step: Step, repeats: int) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if repeats > 1:  # a call that fills a block alone is long enough to do without
        step()  # so that the clock starts on a busy GPU, as in training
    start.record()
    for _ in range(repeats):
        step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / repeats
