"""Whether one of Megatron's schedules is running the model, and will give its output to a loss."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from megatron.core.pipeline_parallel import schedules

from megatron_xent.patching import wrap_once

IN_SCHEDULE = ContextVar("megatron_xent_in_schedule", default=False)
_FORWARD_STEPS = ("forward_step", "combined_1f1b_schedule_for_interleaved_pipelining")


def install() -> None:
    for name in _FORWARD_STEPS:
        if hasattr(schedules, name):
            wrap_once(schedules, name, _forward_step)


def _forward_step(stock: Callable, *args: Any, **kwargs: Any) -> Any:
    token = IN_SCHEDULE.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        IN_SCHEDULE.reset(token)
