"""`defer_embedding_wgrad_compute`: the head's dW waits for the pipeline's flush.

Megatron's pipeline schedules clear the layer's buffers as a training step begins, and drain them
as it ends. A queue of ours opens and drains at those two points. Stock's buffers stay empty, since
its drain needs Apex and comes after an overlapped reduction has begun.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor
from torch.nn import Module

from megatron_xent.mcore._reporter import announce_flush
from megatron_xent.mcore._seam import check_pipeline_seam
from megatron_xent.mcore._step_queue import StepQueue
from megatron_xent.mcore._weight_gradient import hook_takes_gradient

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


@functools.cache
def _follow_schedules() -> None:
    check_pipeline_seam()
    for name, wrapper in (
        ("clear_embedding_activation_buffer", _begin_step),
        ("finish_embedding_wgrad_compute", _end_step),
        ("drain_embedding_wgrad_compute", _drain_stock_buffers),
    ):
        stock = getattr(schedules, name)
        setattr(schedules, name, functools.wraps(stock)(functools.partial(wrapper, stock)))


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
        cause = step if isinstance(step, str) else "only a fused head's keep schedule can defer it"
        announce_flush(embedding_module, f"dW is added at once: {cause}")
    return stock(config, embedding_module, *args, **kwargs)


def _drain_stock_buffers(
    stock: Callable, config: Any, embedding_activation_buffer: list[Tensor],
    grad_output_buffer: list[Tensor], *args: Any, **kwargs: Any,
) -> None:  # fmt: skip
    """Stock fails on empty ones."""
    if embedding_activation_buffer or grad_output_buffer:
        stock(config, embedding_activation_buffer, grad_output_buffer, *args, **kwargs)
