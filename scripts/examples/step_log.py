"""Loss, time and peak memory of each of Megatron's training steps."""

import json
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Step:
    loss: float | None  # None on all pipeline stages but the last
    seconds: float
    peak_bytes: int  # the step's peak in tensors on a GPU; on CPU, the process's peak so far


@contextmanager
def record_steps(
    around_step: Callable[[list[Any]], AbstractContextManager[object]] = nullcontext,
) -> Iterator[list[Step]]:
    """Yield a list that grows as `pretrain()` steps.

    Each step runs inside `around_step(model chunks)`, whose own work is not timed.
    """
    # Imported late, so that reading a log needs neither.
    import torch
    from megatron.training import training

    steps: list[Step] = []
    train_step = training.train_step

    def recorded_step(forward_step: Any, data: Any, model: list[Any], *rest: Any, **kw: Any) -> Any:
        on_gpu = next(model[0].parameters()).is_cuda
        with around_step(model):
            if on_gpu:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            result = train_step(forward_step, data, model, *rest, **kw)
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        peak = torch.cuda.max_memory_allocated() if on_gpu else _peak_resident_bytes()
        loss = result[0].get("lm loss")
        steps.append(Step(None if loss is None else float(loss), seconds, peak))
        return result

    training.train_step = recorded_step
    try:
        yield steps
    finally:
        training.train_step = train_step


def write_steps(steps: list[Step], path: Path) -> None:
    path.write_text(json.dumps([asdict(step) for step in steps], indent=1) + "\n")


def read_steps(path: Path) -> list[Step]:
    return [Step(**fields) for fields in json.loads(path.read_text())]


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
