"""`defer_embedding_wgrad_compute`: the head's dW waits for the pipeline's flush.

Megatron's pipeline schedules clear the layer's buffers as a training step begins, and drain them
as it ends. A queue of ours opens and drains at those two points. Stock's buffers stay empty, since
its drain needs Apex and comes after an overlapped reduction has begun.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor
from torch.nn import Module

from megatron_xent._backward.queue import QueuedProduct, drain
from megatron_xent._inputs.main_grad import QUEUE
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent.kernels.sizes import MIB, ceil_div
from megatron_xent.mcore import _schedule
from megatron_xent.mcore._main_grad import hook_takes_gradient
from megatron_xent.mcore._obstacles import MEGATRON
from megatron_xent.mcore._reporter import announce_flush
from megatron_xent.patching import wrap_once

_BEGIN, _END = "clear_embedding_activation_buffer", "finish_embedding_wgrad_compute"


class StepQueue:
    """The dW products that wait during one run of a pipeline schedule.

    To DDP they are part of `main_grad`: they are added before the weight's bucket is reduced,
    whoever starts that, and dropped when the bucket is zeroed. Either closes the queue.
    """

    def __init__(self, weight: Tensor, bucket_group: Any, limit: int) -> None:
        """A `limit` of 0 means none."""
        self._holders, self._weight, self._limit = [weight, bucket_group], weight, limit
        self._products: deque[QueuedProduct] = deque()
        self._is_captured = is_capturing(weight)
        self.calls = self.nbytes = 0
        wrap_once(type(bucket_group), "start_grad_sync", _drain_and_reduce)
        wrap_once(type(bucket_group), "reset", _drop_and_reset)
        vars(weight)[QUEUE] = vars(bucket_group)[QUEUE] = self

    def is_sure_to_drain(self) -> bool:
        """Not in a loop of the user's own, which finds the queue open if a step has raised."""
        return _schedule.IN_SCHEDULE.get()

    def has_room(self) -> bool:
        # A CUDA graph must hold both backward and the drain, or neither.
        if not self._holders or is_capturing(self._weight) != self._is_captured:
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
        while self._holders:
            del vars(self._holders.pop())[QUEUE]

    def __str__(self) -> str:
        held = ceil_div(self.nbytes, MIB)
        return f"{self.calls} of the head's calls, which held {held} MiB outside the budget"


# For each model in a step: its queue, or why it has none.
_steps: weakref.WeakKeyDictionary[Module, StepQueue | str] = weakref.WeakKeyDictionary()


class _KeepsNothing(list):
    def append(self, activation: Tensor) -> None:
        pass


def take_over_deferral(layer: Module) -> list[tuple[Module, dict[str, Any]]]:
    """Keep the layer out of stock's buffers, so that on the stock path it adds dW at once.

    Returns each changed module with the attributes that it had.
    """
    _follow_schedules()
    unbuffered = {"embedding_activation_buffer": _KeepsNothing(), "grad_output_buffer": None}
    previous: list[tuple[Module, dict[str, Any]]] = []
    for part in layer.modules():
        if isinstance(part, ColumnParallelLinear):
            previous.append((part, {name: vars(part)[name] for name in unbuffered}))
            vars(part).update(unbuffered)
    return previous


def provide_missing_buffers(chunk: Any) -> None:
    """Under the option, stock fails without these. The schedules expect the model's, which only a
    `GPTModel` has, and every `ColumnParallelLinear` appends to its own, a local decoder's too."""
    if not chunk.config.defer_embedding_wgrad_compute:
        return
    for name in ("embedding_activation_buffer", "grad_output_buffer"):
        if getattr(chunk, name, None) is None:
            vars(chunk)[name] = []
    for part in chunk.modules():
        if isinstance(part, ColumnParallelLinear) and part.embedding_activation_buffer is None:
            part.embedding_activation_buffer = _KeepsNothing()


def check_schedules() -> None:
    module = schedules.__name__
    for name in ("with_interleaving", "without_interleaving"):
        path = f"{module}:forward_backward_pipelining_{name}"
        MEGATRON.require(path, uses=[_BEGIN, _END, "forward_step"])
    MEGATRON.require(f"{module}:{_BEGIN}", takes=["config", "model"])
    MEGATRON.require(f"{module}:{_END}", takes=["config", "embedding_module"])
    MEGATRON.require(f"{module}:drain_embedding_wgrad_compute", takes=["grad_output_buffer"])


def _follow_schedules() -> None:
    check_schedules()
    wrap_once(schedules, _BEGIN, _begin_step)
    wrap_once(schedules, _END, _end_step)
    wrap_once(schedules, "drain_embedding_wgrad_compute", _drain_stock_buffers)
    _schedule.install()


def _drain_and_reduce(stock: Callable, bucket_group: Any, *args: Any, **kwargs: Any) -> Any:
    if queue := vars(bucket_group).get(QUEUE):
        queue.drain()
    return stock(bucket_group, *args, **kwargs)


def _drop_and_reset(stock: Callable, bucket_group: Any, *args: Any, **kwargs: Any) -> Any:
    if queue := vars(bucket_group).get(QUEUE):
        queue.drop()
    return stock(bucket_group, *args, **kwargs)


def _begin_step(stock: Callable, config: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    last_stage = stock(config, model, *args, **kwargs)
    if last_stage is not None:
        if isinstance(failed := _steps.get(last_stage), StepQueue):
            failed.drop()
        chunks = model if isinstance(model, list) else [model]
        _steps[last_stage] = _open_queue(config, chunks, _head_weight(last_stage))
    return last_stage


def _open_queue(config: Any, chunks: list[Module], weight: Tensor | None) -> StepQueue | str:
    ddp: Any = chunks[-1]
    if not isinstance(ddp, DistributedDataParallel):
        return "the model is not in Megatron's DistributedDataParallel"
    if weight is None or weight not in ddp.param_to_bucket_group:
        return "the head's weight has no gradient to reduce"
    # Only the plain schedule, with a grad_sync_func, sends its last gradient before it reduces.
    if ddp.ddp_config.overlap_grad_reduce and (len(chunks) > 1 or config.grad_sync_func is None):
        return "overlap_grad_reduce reduces it before the flush"
    if hook_takes_gradient(weight, config, ddp.tp_group):
        return "a hook on the head's weight gets its gradient"
    return StepQueue(weight, ddp.param_to_bucket_group[weight], config.wgrad_deferral_limit)


def _head_weight(model: Any) -> Tensor | None:
    if model.share_embeddings_and_output_weights:
        return model.shared_embedding_or_output_weight()
    return getattr(model.output_layer, "weight", None)


def _end_step(
    stock: Callable, config: Any, embedding_module: Any, *args: Any, **kwargs: Any
) -> Any:
    step = None if embedding_module is None else _steps.pop(embedding_module, None)
    if isinstance(step, StepQueue):
        step.drain()
    if isinstance(step, StepQueue) and step.calls:
        announce_flush(embedding_module, f"dW waits for the pipeline's flush in {step}")
    elif step is not None:
        cause = "only a fused head's keep schedule or sampled backward can defer it"
        cause = step if isinstance(step, str) else cause
        announce_flush(embedding_module, f"dW is added at once: {cause}")
    return stock(config, embedding_module, *args, **kwargs)


def _drain_stock_buffers(
    stock: Callable,
    config: Any,
    embedding_activation_buffer: list[Tensor],
    grad_output_buffer: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stock fails on empty ones."""
    if embedding_activation_buffer or grad_output_buffer:
        stock(config, embedding_activation_buffer, grad_output_buffer, *args, **kwargs)
