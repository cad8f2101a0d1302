"""The head's dW products that wait during one run of a pipeline schedule."""

import inspect
from collections import deque
from typing import Any

from megatron.core.pipeline_parallel import schedules
from torch import Tensor

from megatron_xent._backward.queue import QueuedProduct, drain
from megatron_xent._call.main_grad import QUEUE
from megatron_xent._call.read_back import is_capturing
from megatron_xent.kernels.sizes import MIB, ceil_div
from megatron_xent.mcore._override import Override
from megatron_xent.mcore._seam import PIPELINE_SCHEDULES


class StepQueue:
    """To DDP, what waits here is part of `main_grad`: it is added before the weight's bucket is
    reduced, whoever starts that, and dropped when the bucket is zeroed. Either closes the queue."""

    def __init__(self, weight: Tensor, bucket_group: Any, limit: int) -> None:
        """A `limit` of 0 means none."""
        self._weight, self._limit = weight, limit
        self._products: deque[QueuedProduct] = deque()
        self._is_open, self._is_captured = True, is_capturing(weight)
        self.calls = self.nbytes = 0
        self._reduction = Override(bucket_group, "start_grad_sync", self._drain_and_reduce)
        self._reset = Override(bucket_group, "reset", self._drop_and_reset)
        vars(weight)[QUEUE] = self

    def is_sure_to_drain(self) -> bool:
        """Not in a loop of the user's own, which finds the queue open if a step has raised."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_globals is vars(schedules) and frame.f_code.co_name in PIPELINE_SCHEDULES:
                return True
            frame = frame.f_back
        return False

    def has_room(self) -> bool:
        # A CUDA graph must hold both backward and the drain, or neither.
        if not self._is_open or is_capturing(self._weight) != self._is_captured:
            return False
        return self._limit == 0 or self.calls < self._limit

    def append(self, product: QueuedProduct) -> None:
        self._products.append(product)
        self.calls += 1
        self.nbytes += product.nbytes

    def drain(self) -> None:
        try:
            drain(self._products)
        finally:
            self.drop()

    def drop(self) -> None:
        self._products.clear()
        if self._is_open:
            self._is_open = False
            self._reduction.remove()
            self._reset.remove()
            del vars(self._weight)[QUEUE]

    def __str__(self) -> str:
        held = ceil_div(self.nbytes, MIB)
        return f"{self.calls} of the head's calls, which held {held} MiB outside the budget"

    def _drain_and_reduce(self, *args: Any, **kwargs: Any) -> Any:
        self.drain()
        return self._reduction.original(*args, **kwargs)

    def _drop_and_reset(self, *args: Any, **kwargs: Any) -> Any:
        self.drop()
        return self._reset.original(*args, **kwargs)
