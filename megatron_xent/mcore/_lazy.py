"""Lazy logits: the stand-in that a model returns to a framework which computes the loss itself.

They pass through the model's wrappers and the pipeline's schedule as a tensor. An adapter turns
them into `LinearLogits`. Any other code that reads them gets stock's values, with one warning.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

from megatron_xent import LinearLogits, TokenStats, TopK, token_stats
from megatron_xent._call.stamp import check_now, new_stamp, stamped
from megatron_xent._losses.fp8_outlook import with_fp8_outlook
from megatron_xent.mcore._deferred import DeferredLogits
from megatron_xent.mcore._head_loss import HeadLoss
from megatron_xent.mcore._obstacles import fsdp_obstacle
from megatron_xent.mcore._reporter import Reporter


def keep_lazy(logits: Tensor, loss: HeadLoss, reporter: Reporter) -> None:
    """Let a stand-in outlive the model's call."""
    if not (isinstance(logits, DeferredLogits) and logits.is_pending):
        return
    projection, options = logits.shared.projection, loss.options
    product, report = projection.product, projection.on_read
    if obstacle := fsdp_obstacle(loss.model, product.weight):
        return report(obstacle)

    stamp = new_stamp(product.hidden, product.weight, product.bias)

    def on_read(cause: str) -> None:
        check_now(stamp)
        report(cause)

    def describe(lazy: DeferredLogits, temperature: float | Tensor) -> LinearLogits:
        linear = stamped(loss.describe(lazy, temperature), stamp)
        if loss.announces_now:
            loss.mark_announced()
            budget = options.memory_budget / 2**20
            line = f"the framework's loss forms no logits, in a {budget:g} MiB budget"
            reporter.is_fused(with_fp8_outlook(line, linear))
        return linear

    projection.on_read, projection.describe = on_read, describe


def is_lazy(logits: object) -> TypeGuard[DeferredLogits]:
    """False for real logits, which an adapter leaves to the framework's own code."""
    return (
        isinstance(logits, DeferredLogits)
        and logits.shared.projection.describe is not None
        and logits.is_untouched
    )


def formed(logits: Tensor, cause: str) -> Tensor:
    """Stock's logits, for an option that needs them. Warns once, or under strict mode raises."""
    if not isinstance(logits, DeferredLogits):
        return logits
    if not (projection := logits.shared.projection).is_formed:
        projection.on_read(cause)
        projection.form()
    return logits.materialize(cause)


@contextlib.contextmanager
def described(logits: Tensor, temperature: float | Tensor = 1.0) -> Iterator[LinearLogits]:
    """Sequence first, as is a per-token `temperature`. Compute the loss inside the block, which
    restores the autocast that the model ran under."""
    assert is_lazy(logits)
    projection = logits.shared.projection
    assert projection.describe is not None
    has_gradient = torch.is_grad_enabled() and projection.product.grad_enabled
    with projection.product.as_when_called(), torch.set_grad_enabled(has_gradient):
        yield projection.describe(logits, temperature)


def lazy_stats(
    logits: Tensor, labels: Tensor | None, *, temperature: float | Tensor = 1.0, **options: Any
) -> TokenStats:
    """`token_stats` of [b, s, V] lazy logits. Every tensor in and out is batch first, but the lists
    of a `Support` are in the order of `labels.T.flatten()`."""
    assert is_lazy(logits) and logits.batch_first
    with described(logits, _swapped(temperature)) as linear:
        options = {name: _swapped(value) for name, value in options.items()}
        stats = token_stats(linear, _swapped(labels), **options)
    return TokenStats(**{name: _swapped(value) for name, value in vars(stats).items()})


def _swapped(value: Any) -> Any:
    if isinstance(value, TopK):
        return TopK(_swapped(value.ids), _swapped(value.log_probs))
    is_per_token = isinstance(value, Tensor) and value.dim() >= 2
    return value.transpose(0, 1).contiguous() if is_per_token else value
