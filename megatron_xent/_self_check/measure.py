"""Time and peak memory of several steps. One that fails is reported, and the others go on."""

import gc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from megatron_xent._self_check.timing import Step, Timing, time_steps

OUT_OF_MEMORY = "out of memory"


class Measured(NamedTuple):
    peak_bytes: dict[str, int]
    timings: dict[str, Timing]  # empty if the baseline failed
    failures: dict[str, str]


class _StepFailed(Exception):
    """Its argument is the step's name."""


def measure_steps(
    builders: dict[str, Callable[[], Step]],
    rounds: int,
    block_milliseconds: float,
    as_timed: Callable[[str, Step], Step] = lambda name, step: step,
) -> Measured:
    """The first is the baseline. A step returns its gradients, which don't count as memory."""
    steps: dict[str, Step] = {}
    peaks, failures = {}, {}
    for name, build in builders.items():
        try:
            step = build()
            peak = _peak_bytes(step)
            steps[name], peaks[name] = partial(_run, name, as_timed(name, step)), peak
        except Exception as error:
            failures[name] = reason(error)

    while next(iter(builders)) in steps:
        try:
            return Measured(peaks, time_steps(steps, rounds, block_milliseconds), failures)
        except _StepFailed as failure:
            (name,) = failure.args
            failures[name] = reason(failure.__cause__)
            del steps[name]
    return Measured(peaks, {}, failures)


def reason(error: BaseException | None) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error.name})"
    if isinstance(error, torch.OutOfMemoryError):
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def _peak_bytes(step: Step) -> int:
    """Beyond the inputs, and the gradients that the step returns."""
    step()
    gc.collect()  # a first step compiles, which leaves its tensors in cycles
    torch.cuda.reset_peak_memory_stats()
    gradients = step()
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del gradients
    torch.cuda.synchronize()  # so that a fault is blamed on this step
    return peak


def _run(name: str, step: Step) -> None:
    try:
        step()
    except Exception as error:
        raise _StepFailed(name) from error
