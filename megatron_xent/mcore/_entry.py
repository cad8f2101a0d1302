"""The lasting wrappers through which a patched model's calls come in. Other models pass through."""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_xent._engine.saved import private_graph
from megatron_xent.mcore import _mtp, _product, _schedule
from megatron_xent.mcore._call import Arguments, Call
from megatron_xent.mcore._head import CURRENT, HEAD
from megatron_xent.mcore._loss import compute_loss, finish
from megatron_xent.mcore._obstacles import LOSS, is_ours
from megatron_xent.mcore._options import first_of
from megatron_xent.mcore._rerun import Recording
from megatron_xent.mcore._route import NeedsLogits
from megatron_xent.mcore._training import offline_distillation, rl
from megatron_xent.patching import assigned, wrap_once


def install(model: Any) -> None:
    """Wrap what isn't wrapped yet, such as a mixin's methods, or a function that was replaced."""
    if "__call__" not in vars(LanguageModule):
        LanguageModule.__call__ = _call
    wrap_once(LanguageModule, LOSS, _loss)
    _product.install()
    _schedule.install()
    _mtp.install(model.config)
    rl.install()
    offline_distillation.install(model)
    # This method runs from the layer to the loss. The fine-grained 1F1B plan calls GPT's directly.
    head_method = "_postprocess" if isinstance(model, GPTModel) else "forward"
    for kind in type(model).__mro__:
        if head_method in vars(kind):
            wrap_once(kind, head_method, _head_method)
        if head_method != "forward" and not is_ours(vars(kind).get("forward", _forward)):
            wrap_once(kind, "forward", _forward)
        if kind.__module__.startswith("megatron.core.models.") and head_method in vars(kind):
            break


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = super(LanguageModule, model).__call__
    # Running all of the model eagerly would keep its decoder from being compiled.
    if HEAD not in model.__dict__ or torch.compiler.is_compiling():
        return call(*args, **kwargs)
    return _enter(model, call, Arguments(model.forward, args, kwargs))


def _forward(stock: Callable, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if HEAD not in model.__dict__ or torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    method = MethodType(stock, model)
    return _enter(model, method, Arguments(method, args, kwargs))


def _head_method(stock: Callable, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if HEAD not in model.__dict__:
        return stock(model, *args, **kwargs)
    return _enter_head(stock, model, args, kwargs)


def _loss(stock: Callable, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if HEAD not in model.__dict__ or getattr(model, "output_layer", None) is None:
        return stock(model, *args, **kwargs)
    return compute_loss(stock, model, *args, **kwargs)


@torch.compiler.disable(reason="lazy logits, and a write to main_grad, can't be traced")
def _enter_head(stock: Callable, model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    method = MethodType(stock, model)
    return _enter(model, method, Arguments(method, args, kwargs), is_head=True)


def _enter(model: Any, method: Callable, arguments: Arguments, is_head: bool = False) -> Any:
    """Run one of the model's methods, as a new `Call` or as part of the one under way."""
    call = CURRENT.get()
    if call is not None and call.model is model:
        named = arguments.named
        if named.get("labels") is not call.labels or named.get("loss_mask") is not call.given_mask:
            call.take_labels(named)
        if not is_head:
            return method(*arguments.args, **arguments.kwargs)
        if not (call.route.is_first and call.wants_lazy):
            return call.run_head(method, arguments)
        # Running only this again leaves the model's own forward undisturbed.
        return _run_or_rerun(call, method, arguments, is_head=True, is_outermost=False)

    head, layer = vars(model)[HEAD], getattr(model, "output_layer", None)
    if layer is not head.layer:
        head.follow(model, layer)
    if layer is None or not model.post_process:
        return method(*arguments.args, **arguments.kwargs)
    call = Call(model, head, arguments.named)
    token = CURRENT.set(call)
    try:
        if call.is_described and call.labels is not None:
            return finish(call, _run_for_logits(call, method, arguments, is_head))
        return finish(call, _run_or_rerun(call, method, arguments, is_head))
    finally:
        CURRENT.reset(token)
        call.route.is_lazy = call.route.is_watched = False
        call.is_over, call.early, call.regularised = True, None, None


def _run_or_rerun(
    call: Call, method: Callable, arguments: Arguments, is_head: bool, is_outermost: bool = True
) -> Any:
    route, recording, rehearses = call.route, None, False
    if route.is_first and call.wants_lazy and not call.options.strict:
        if is_outermost and call.checkpoint is not None:
            # A checkpoint must see what its own second forward will save, and nothing more.
            route.decide()
            rehearses = route.is_first and route.is_custom
        recording = Recording(call.model, arguments.args, arguments.kwargs, not rehearses)
    labels = call.labels, call.loss_mask, call.has_clean_labels
    try:
        with private_graph() if rehearses else contextlib.nullcontext():
            output = call.run(method, arguments, is_head, is_outermost)
        if not rehearses:
            return output
        del output
    except NeedsLogits as signal:
        route.stay_stock_for_good(str(signal), can_rerun=route.is_first and recording is not None)
    finally:
        if recording is not None:
            recording.stop()

    assert recording is not None
    route.is_first = False
    call.labels, call.loss_mask, call.has_clean_labels = labels
    again = Arguments(method if is_head else call.model.forward, recording.args, recording.kwargs)
    with recording.replaying(is_outermost):
        return call.run(method, again, is_head, is_outermost)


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
        output = _run_or_rerun(call, method, arguments, is_head)
    if not handed:
        raise RuntimeError("the model's forward replaces `labels`, so do not pass any")
    if first_of(output) is not handed[-1]:
        raise RuntimeError("the model's forward changes its loss, so do not pass `labels`")
    return output
