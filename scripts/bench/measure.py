"""Turns contenders into results. One that fails is reported, and the others go on."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from megatron_xent._self_check.timing import Step, Timing, time_steps
from scripts.bench.cases import MIB, Contender
from scripts.bench.timing import graphed

Result = dict[str, Any]


class _StepFailed(Exception):
    """Its argument is the contender's name."""


def measure(
    contenders: list[Contender], rounds: int, block_milliseconds: float, with_errors: bool
) -> list[Result]:
    """One result for each contender: its figures, or why it was `left_out`."""
    results = {it.name: {"name": it.name, "peer": it.is_peer} for it in contenders}
    steps = {}
    for contender in contenders:
        try:
            step = contender.build()
            peak = peak_bytes(step)
            steps[contender.name] = graphed(step) if contender.graphed else step
            results[contender.name]["peak_mib"] = round(peak / MIB)
        except Exception as error:
            results[contender.name]["left_out"] = reason(error)

    timings: dict[str, Timing] = {}
    baseline = contenders[0].name
    while baseline in steps and not timings:
        try:
            named = {name: partial(_run, name, step) for name, step in steps.items()}
            timings = time_steps(named, rounds, block_milliseconds)
        except _StepFailed as failure:
            (name,) = failure.args
            results[name]["left_out"] = reason(failure.__cause__)
            del steps[name]

    for contender in contenders:
        result = results[contender.name]
        if contender.name not in timings:
            result.setdefault("left_out", "its baseline failed")
            continue
        timing = timings[contender.name]
        result.update(asdict(timing), block_ms=round(timing.calls * timing.milliseconds))
        if contender.counts_launches:
            result["launches"] = launches(steps[contender.name])
        if with_errors and contender.errors:
            try:
                result.update(contender.errors())
            except Exception as error:
                result["errors_left_out"] = reason(error)
    return list(results.values())


def peak_bytes(step: Step) -> int:
    """Beyond the inputs, and the gradients that the step returns."""
    step()
    torch.cuda.reset_peak_memory_stats()
    gradients = step()
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del gradients
    torch.cuda.synchronize()  # so that a fault is blamed on this step
    return peak


def launches(step: Step) -> int:
    """The kernels that a step runs. Copies to the host are not counted."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = (it.name for it in profile.events() if it.device_type.name == "CUDA")
    return sum(not name.startswith("Memcpy DtoH") for name in on_gpu)


def reason(error: BaseException | None) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not installed ({error.name})"
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def _run(name: str, step: Step) -> None:
    try:
        step()
    except Exception as error:
        raise _StepFailed(name) from error
