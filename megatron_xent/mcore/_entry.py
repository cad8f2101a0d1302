"""The lasting wrappers through which a patched model's calls come in. Other models pass through."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_xent.mcore import _product
from megatron_xent.mcore._call import Arguments, Call
from megatron_xent.mcore._head import CURRENT, HEAD
from megatron_xent.mcore._loss import compute_loss, finish
from megatron_xent.mcore._obstacles import LOSS, is_ours
from megatron_xent.mcore._options import first_of
from megatron_xent.mcore._rerun import Recording
from megatron_xent.mcore._route import NeedsLogits
from megatron_xent.patching import assigned, wrap_once


def install(model: Any) -> None:
    """Wrap what isn't wrapped yet, such as a mixin's methods, or a function that was replaced."""
    if "__call__" not in vars(LanguageModule):
        LanguageModule.__call__ = _call
    wrap_once(LanguageModule, LOSS, _loss)
    _product.install()
    # This method runs from the layer to the loss. The fine-grained 1F1B plan calls GPT's directly.
    head_method = "_postprocess" if isinstance(model, GPTModel) else "forward"
    for kind in type(model).__mro__:
        if head_method in vars(kind):
            wrap_once(kind, head_method, _head_method)
        if head_method != "forward" and not is_ours(vars(kind).get("forward", _forward)):
            wrap_once(kind, "forward", _forward)
        if kind.__module__.startswith("megatron.core.models.") and head_method in vars(kind):
            break


def _call(model: Any, *args: Any, **kwargs: Any) -> Any:
    call = super(LanguageModule, model).__call__
    # Running all of the model eagerly would keep its decoder from being compiled.
    if HEAD not in model.__dict__ or torch.compiler.is_compiling():
        return call(*args, **kwargs)
    return _enter(model, call, Arguments(model.forward, args, kwargs))


def _forward(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    if HEAD not in model.__dict__ or torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    method = MethodType(stock, model)
    return _enter(model, method, Arguments(method, args, kwargs))


def _head_method(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    if HEAD not in model.__dict__:
        return stock(model, *args, **kwargs)
    return _enter_head(stock, model, args, kwargs)


def _loss(stock: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    if HEAD not in model.__dict__ or getattr(model, "output_layer", None) is None:
        return stock(model, *args, **kwargs)
    return compute_loss(stock, model, *args, **kwargs)


@torch.compiler.disable(reason="lazy logits, and a write to main_grad, can't be traced")
def _enter_head(stock: Callable, model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    method = MethodType(stock, model)
    return _enter(model, method, Arguments(method, args, kwargs), is_head=True)


def _enter(
    model: Any,
    method: Callable,
    arguments: Arguments,
    is_head: bool = False,
    obstacle: str | None = None,
) -> Any:
    """Run one of the model's methods, as a new `Call` or as part of the one under way."""
    call, has_labels = CURRENT.get(), arguments.named.get("labels") is not None
    is_inside = call is not None and call.model is model
    if is_inside and (call.labels is not None or call.returns_lazy or not has_labels):
        named = arguments.named
        is_same = named.get("labels") is call.labels and named.get("loss_mask") is call.given_mask
        if has_labels and not is_same:
            call.take_labels(named)
        if is_head:
            return call.run_head(method, arguments)
        return method(*arguments.args, **arguments.kwargs)

    head, layer = vars(model)[HEAD], getattr(model, "output_layer", None)
    if layer is not head.layer:
        head.follow(model, layer)
    if layer is None:
        return method(*arguments.args, **arguments.kwargs)
    call = Call(model, head, arguments.named, obstacle)
    route, is_strict = call.route, call.options.strict
    recording = Recording(model, arguments) if route.is_first and not is_strict else None
    run = _run_for_logits if has_labels and call.is_described else Call.run
    try:
        return finish(call, run(call, method, arguments, is_head))
    except NeedsLogits as signal:
        cause = str(signal)
    finally:
        if recording is not None:
            recording.stop()

    if not (route.is_first or is_strict):
        raise RuntimeError(
            f"megatron_xent: {cause}, unlike in its first call. Code that reads the logits in its "
            "first call keeps the head stock. Or call .materialize() on them, on every rank"
        )
    route.stay_stock(cause)
    assert recording is not None
    call.survey.obstacle = cause
    with recording.replaying():
        again = Arguments(method if is_head else model.forward, *recording.arguments)
        return _enter(model, method, again, is_head, cause)


def _run_for_logits(call: Call, method: Callable, arguments: Arguments, is_head: bool) -> Any:
    own_loss, handed = getattr(call.model, LOSS), []

    @functools.wraps(own_loss)
    def hand_over(labels: Tensor, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """For model_logits, the labels feed only MTP's heads."""
        if labels is not call.labels:
            return own_loss(labels, logits, *args, **kwargs)
        handed.append(logits.transpose(0, 1))
        return handed[-1]

    with assigned(call.model, LOSS, hand_over):
        output = call.run(method, arguments, is_head)
    if not handed:
        raise RuntimeError("the model's forward replaces `labels`, so do not pass any")
    if first_of(output) is not handed[-1]:
        raise RuntimeError("the model's forward changes its loss, so do not pass `labels`")
    return output
