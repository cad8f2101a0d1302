"""Turns contenders into results. One that fails is reported, and the others go on."""

from dataclasses import asdict
from typing import Any

import torch

from megatron_xent._self_check.measure import measure_steps, reason
from megatron_xent._self_check.timing import Step
from scripts.benchmark.contender import MIB, Contender
from scripts.benchmark.timing import graphed

Result = dict[str, Any]


def measure(
    contenders: list[Contender], rounds: int, block_milliseconds: float, with_errors: bool
) -> list[Result]:
    """One result for each contender: its figures, or why it was `left_out`."""
    graphs = {it.name for it in contenders if it.graphed}
    measured = measure_steps(
        {it.name: it.build for it in contenders},
        rounds,
        block_milliseconds,
        as_timed=lambda name, step: graphed(step) if name in graphs else step,
    )

    def figures(contender: Contender) -> Result:
        if (timing := measured.timings.get(contender.name)) is None:
            return {"left_out": measured.failures.get(contender.name, "its baseline failed")}
        result = {"peak_mib": round(measured.peak_bytes[contender.name] / MIB), **asdict(timing)}
        result["block_ms"] = round(timing.calls * timing.milliseconds)
        if contender.counts_launches:
            result["launches"] = launches(contender.build())
        if contender.working_bytes:
            result["working_mib"] = round(contender.working_bytes(contender.build()) / MIB)
        if with_errors and contender.errors:
            try:
                result.update(contender.errors())
            except Exception as error:
                result["errors_left_out"] = reason(error)
        return result

    return [{"name": it.name, "peer": it.is_peer, **figures(it)} for it in contenders]


def launches(step: Step) -> int:
    """The kernels that a step runs. Copies to the host are not counted."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = (it.name for it in profile.events() if it.device_type.name == "CUDA")
    return sum(not name.startswith("Memcpy DtoH") for name in on_gpu)
