"""One patched model: a few of its methods are overridden, so that its layer and its loss meet."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.utils import get_pg_size
from torch import Tensor

from megatron_xent._losses.fp8_outlook import with_fp8_outlook
from megatron_xent.mcore._capture import Capture
from megatron_xent.mcore._culprit import method_name
from megatron_xent.mcore._deferred import DeferredLogits
from megatron_xent.mcore._flush import take_over_deferral
from megatron_xent.mcore._head_call import HeadCall, formed_only
from megatron_xent.mcore._head_loss import HeadLoss
from megatron_xent.mcore._labels import EarlyCount, drop_masked_outliers, loss_mask_of
from megatron_xent.mcore._layer import FusedOutputLayer
from megatron_xent.mcore._lazy import keep_lazy
from megatron_xent.mcore._obstacles import (
    Vouched,
    is_megatrons,
    layer_obstacle,
    loss_obstacle,
    name_of,
    runs_foreign_code,
)
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._override import Arguments, Override, assigned
from megatron_xent.mcore._reporter import reporter_of
from megatron_xent.mcore._seam import LOSS_METHOD, head_method, positional_names
from megatron_xent.mcore._second_cap import SecondCapGuard
from megatron_xent.mcore._stock_path import cap_and_mask


class PatchedHead:
    """The fused head of the last pipeline chunk. It holds no tensor between calls."""

    def __init__(self, model: Any, asked: dict[str, Any]) -> None:
        """`asked` holds the options that take the place of those a `FusedOutputLayer` has."""
        self.model, self._asked = model, asked
        self.loss = HeadLoss(model, HeadOptions(**asked))
        self.expects_labels = False
        self.returns_lazy_logits = False
        self.capture: Capture | None = None
        self._reporter = reporter_of(model)
        self._call: HeadCall | None = None
        self._early: EarlyCount | None = None  # of the call under way
        self._obstacle: str | None = None  # of the call under way
        # The last backward that came through a loss of ours on logits which the model had returned.
        self._backward_with_terms = -1
        self._layer: Any = None
        self._hook: Any = None
        self._adopted: list[tuple[Any, dict[str, Any]]] = []
        method = head_method(model)
        assert method is not None
        self._head_method = Override(model, method, self._run_head)
        self._loss_method = Override(model, LOSS_METHOD, self._run_loss)
        self._call_method = Override(model, "_call_impl", self._run_call)
        self._forward_method = self._head_method if method == "forward" else None
        self._follow_forward()
        self._follow_layer()

    @property
    def options(self) -> HeadOptions:
        return self.loss.options

    def remove(self) -> None:
        overrides = self._head_method, self._loss_method, self._call_method, self._forward_method
        for override in filter(None, overrides):
            override.remove()
        if self._hook is not None:
            self._hook.remove()
        for layer, state in self._adopted:
            vars(layer).update(state)

    def obstacle(self) -> str | None:
        """Why the head has to stay stock, as far as can be told before it runs."""
        if self._layer is None:
            return None
        if self.capture is not None:
            return self.capture.obstacle or layer_obstacle(self.model)
        if not isinstance(own := self._loss_method.rival(), Vouched | None):
            return f"the model has a {LOSS_METHOD} of its own, {name_of(own)}"
        return layer_obstacle(self.model) or loss_obstacle(self.model)

    def report(self, cause: str) -> None:
        self._reporter.stays_stock(cause, self.options.strict)

    def keep_for_later(self, logits: Tensor) -> Tensor | None:
        """From a `Vouched` hook: leave the layer's logits lazy, for a loss after the model's call.

        Returns the [s, b] tokens for which that loss can expect no gradient, or None.
        """
        if self._call is None:
            return None
        self._call.require_stand_in(logits, self._layer)
        keep_lazy(logits, self.loss, self._reporter)
        return self.loss.masked_tokens(self._call)

    def _follow_forward(self) -> None:
        """A subclass may ask for logits, and take them on to the loss itself."""
        model = self.model
        is_stock = "forward" not in vars(model) and is_megatrons(type(model).forward)
        if self._forward_method is None and not is_stock:
            self._forward_method = Override(model, "forward", self._run_forward)

    def _follow_layer(self) -> None:
        """Whatever stands in the layer's place by now is capped as a whole, adapter included."""
        layer = getattr(self.model, "output_layer", None)
        if layer is self._layer:
            return
        if self._hook is not None:
            self._hook.remove()
        self._layer, self._hook = layer, None
        if layer is not None and self.model.config.defer_embedding_wgrad_compute:
            self._adopted[:0] = take_over_deferral(layer)
        if isinstance(layer, FusedOutputLayer):
            self.loss.options = dataclasses.replace(layer._options, **self._asked)
            self._adopted.insert(0, (layer, layer._lend(self.options, self._reporter)))
        if layer is not None and self.options.changes_logits:
            hook = self._cap_and_mask
            self._hook = layer.register_forward_hook(hook, prepend=True, with_kwargs=True)

    def _cap_and_mask(self, layer: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        if kwargs.get("labels") is not None and isinstance(output, Tensor):
            if _makes_losses(layer):
                return output  # losses, which it has made with these options
            raise RuntimeError(
                f"softcap and vocab_size cannot be applied: {method_name(layer, 'forward')} "
                "returns losses"
            )
        logits = _first(output)
        if isinstance(logits, DeferredLogits) and logits.is_pending:
            return _with_first(output, logits.capped_and_masked(self.options))
        if isinstance(logits, DeferredLogits):
            logits = logits.materialize("softcap or vocab_size")
        guard = SecondCapGuard(()) if self._call is None else self._call.guard
        guard.stop()
        logits = cap_and_mask(logits, self.options, self.loss.group_of(logits))
        guard.start()
        return _with_first(output, logits)

    def _run_call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_method.original(*args, **kwargs)
        self._follow_forward()  # the flag patches a model as it is built; a mixin may come later
        with assigned(self, "_early", self._count_early(args, kwargs)):
            return self._call_method.original(*args, **kwargs)

    def _count_early(self, args: tuple, kwargs: dict[str, Any]) -> EarlyCount | None:
        if self._layer is None or self.capture is not None:
            return None
        model, names = self.model, []
        if args and "labels" not in kwargs:
            names = positional_names(model.forward, type(model), "forward")
        arguments = Arguments(names, args, kwargs)
        labels = arguments.get("labels")
        return self.loss.count_early(labels, loss_mask_of(labels, arguments.get("loss_mask")))

    def _run_forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self._forward_method is not None
        if torch.compiler.is_compiling():  # serving all of forward would keep the decoder eager
            return self._forward_method.original(*args, **kwargs)
        return self._serve(self._forward_method, args, kwargs)

    def _run_head(self, *args: Any, **kwargs: Any) -> Any:
        return self._serve(self._head_method, args, kwargs)

    @torch.compiler.disable(reason="the stand-in for the logits, and main_grad, can't be traced")
    def _serve(self, method: Override, args: tuple, kwargs: dict[str, Any]) -> Any:
        names = positional_names(method, type(self.model), method.name) if args else []
        arguments = Arguments(names, args, kwargs)
        if self._call is not None:
            return self._run(self._call, method, arguments)
        self._follow_layer()
        if self._layer is None:
            return method.original(*args, **kwargs)
        with self._new_call() as call:
            output = self._run(call, method, arguments)
            call.guard.stop()
            if self.capture is not None:
                output = self._hand_over(call, self.capture, output)
            elif self.returns_lazy_logits and self._is_logits(_first(output)):
                call.require_stand_in(_first(output), self._layer)
                keep_lazy(_first(output), self.loss, self._reporter)
            is_stock_layer = is_megatrons(type(self._layer).forward)
            keeper = (self.model, method.name) if is_stock_layer else (self._layer, "forward")
            output = call.finish(output, method_name(*keeper))
        if self.capture is None and call.labels is not None:
            self._require_terms(call)
        elif self.capture is None and self._is_logits(_first(output)):
            output = _with_first(output, self.loss.mask_again(_first(output)))
        if self.capture is not None or call.labels is None:
            self._refuse_training_without_terms(_first(output))
        if self.loss.announces_now and (call.schedule or call.cause):
            self.loss.mark_announced()
            if call.schedule and not call.cause:
                self._reporter.is_fused(call.schedule)
        return output

    @contextlib.contextmanager
    def _new_call(self) -> Iterator[HeadCall]:
        model, layer, verdicts = self.model, self._layer, self._reporter.verdicts
        ranks, vocabulary = get_pg_size(model.pg_collection.tp), self.loss.vocabulary
        widths = () if self.options.softcap is None else (vocabulary, vocabulary // ranks)
        call = HeadCall(self.report, SecondCapGuard(widths), vocabulary, model.pg_collection.tp)
        call.early, self._early = self._early, None
        kind = type(model), type(layer), model.training, self.capture is None
        # Under strict, a rank that needs logits ends the run, so there is nothing to agree on.
        call.is_trial = (
            kind not in verdicts and not self.options.strict and runs_foreign_code(model)
        )
        obstacle = self.obstacle() or verdicts.get(kind)
        with (
            contextlib.closing(call),
            assigned(self, "_call", call),
            assigned(self, "_obstacle", obstacle),
            assigned(layer, "forward", functools.partial(self._run_layer, call, layer.forward)),
        ):
            yield call
            if call.has_verdict:
                verdicts[kind] = call.cause

    def _run(self, call: HeadCall, method: Override, arguments: Arguments) -> Any:
        """Run one of the model's methods, as part of the call."""
        if (labels := arguments.get("labels")) is not None:
            call.labels, call.loss_mask = labels, loss_mask_of(labels, arguments.get("loss_mask"))
        if self._wants_no_logits(call):
            call.defers = not (self._obstacle or call.cause)
        if method is not self._head_method:
            return method.original(*arguments.args, **arguments.kwargs)

        self._report_obstacle(call)
        if (processor := arguments.get("output_processor")) is not None:
            arguments["output_processor"] = self._with_real_logits(processor, call)
        elif labels is not None and (call.defers or self.loss.terms):
            call.labels = arguments["labels"] = self._drop_masked_outliers(call, labels)
            call.has_clean_labels = True
        with self._without_linear_fusion(call):
            return method.original(*arguments.args, **arguments.kwargs)

    def _run_layer(self, call: HeadCall, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is not None and _makes_losses(self._layer):
            call.applied_terms = True
            return forward(*args, **kwargs)
        if self.model.config.mtp_num_layers:
            call.applied_terms = False  # MTP's heads come first, and the main one needs them too
        self._report_obstacle(call)  # a subclass's forward may never reach Megatron's head
        return call.run_layer(self._layer, functools.partial(forward, *args, **kwargs))

    def _wants_no_logits(self, call: HeadCall) -> bool:
        return self.capture is not None or call.labels is not None or self.returns_lazy_logits

    def _report_obstacle(self, call: HeadCall) -> None:
        expects_labels = self.expects_labels or self.options.strict
        if self._wants_no_logits(call):
            if self._obstacle:
                call.fall_back(self._obstacle)
        elif expects_labels and self.model.training and torch.is_grad_enabled():
            call.fall_back("the model is trained without `labels` (see model_logits)")

    @contextlib.contextmanager
    def _without_linear_fusion(self, call: HeadCall) -> Iterator[None]:
        """On Megatron's dev branch, that option sends the labels to the layer, past the loss."""
        model, options = self.model, self.options
        is_needed = call.defers or self.capture or options.changes_logits or self.loss.terms
        with contextlib.ExitStack() as stack:
            if is_needed and getattr(model, "fuse_linear_cross_entropy", False):
                call.replaces_linear_fusion = True
                stack.enter_context(assigned(model, "fuse_linear_cross_entropy", False))
                stack.enter_context(assigned(model.config, "cross_entropy_fusion_impl", "native"))
            yield

    def _with_real_logits(self, processor: Callable, call: HeadCall) -> Callable:
        """An output_processor gets the stock layer. The MTP heads before it are still fused."""
        cause = "the model is given an output_processor"
        if call.defers:
            self.report(cause)  # now, since MTP may run its backward before the processor

        def process(*args: Any, **kwargs: Any) -> Any:
            call.applied_terms = False
            if call.defers:
                call.is_trial = (
                    False  # all ranks come here, and the next call may have no processor
                )
                call.fall_back(cause)
            return processor(*args, **kwargs)

        return process

    def _drop_masked_outliers(self, call: HeadCall, labels: Tensor) -> Tensor:
        if call.early is not None and call.early.is_of(labels, call.loss_mask):
            return call.early.labels
        return drop_masked_outliers(labels, call.loss_mask, self.loss.vocab_size)

    def _run_loss(self, labels: Tensor, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        call, original = self._call, self._loss_method.original
        if getattr(self.model, "output_layer", None) is None:
            return original(labels, logits, *args, **kwargs)
        if call is None:
            # A checkpoint that repeats a call which stayed stock needs no second warning.
            if self.options.strict or not self._reporter.has_warned:
                self.report("the model computes its loss outside Megatron's own head")
            call = HeadCall(self.report, SecondCapGuard(()), labels=labels)
            call.loss_mask = loss_mask_of(labels, None)
        elif self.capture is not None and labels is call.labels:
            return self._take(call, self.capture, logits.transpose(0, 1))
        stock = getattr(LanguageModule, LOSS_METHOD)
        if self._loss_method.wraps(stock):
            loss = self.loss(call, original, False, labels, logits, *args, **kwargs)
        else:
            with self._fusing_inherited_loss(call, stock):
                loss = call.retrying(
                    lambda: original(labels, formed_only(logits), *args, **kwargs),
                    self.model,
                    LOSS_METHOD,
                )
        if self._call is None:
            self._require_terms(call)
            if _first(loss).requires_grad:
                _first(loss).register_hook(self._note_backward_with_terms)
        return loss

    def _fusing_inherited_loss(self, call: HeadCall, stock: Callable) -> Any:
        """A subclass's method reaches Megatron's through `super()`, which skips the instance."""
        is_inherited = getattr(type(self.model), LOSS_METHOD) is stock
        is_wrapped = not (is_inherited and isinstance(self._loss_method.rival(), Vouched))

        @functools.wraps(stock)
        def loss(model: Any, *args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(LanguageModule, LOSS_METHOD, stock):
                if model is not self.model:
                    return stock(model, *args, **kwargs)
                return self.loss(call, stock.__get__(model), is_wrapped, *args, **kwargs)

        return mock.patch.object(LanguageModule, LOSS_METHOD, loss)

    def _require_terms(self, call: HeadCall) -> None:
        if (terms := self.loss.terms) and not call.applied_terms:
            cause = loss_obstacle(self.model) or (
                f"the loss is computed by an output_processor, or by the model's own {LOSS_METHOD} "
                "or forward"
            )
            raise RuntimeError(f"{' and '.join(terms)} cannot be applied: {cause}")

    def _note_backward_with_terms(self, gradient: Tensor) -> None:
        self._backward_with_terms = torch._C._current_graph_task_id()

    def _refuse_training_without_terms(self, output: Any) -> None:
        """For a call that gives logits. Real ones may only be looked at, so backward decides."""
        if not ((terms := self.loss.terms) and torch.is_grad_enabled()):
            return
        message = (
            f"{' and '.join(terms)} cannot be applied: the model is trained through its logits. "
            "Add that to your own loss, and leave the option out"
        )

        def refuse(gradient: Tensor) -> None:
            if self._backward_with_terms != torch._C._current_graph_task_id():
                raise RuntimeError(message)

        if self.capture is not None or self.returns_lazy_logits:
            raise RuntimeError(f"{message}; or if this call doesn't train, use torch.no_grad()")
        if self._is_logits(output) and output.requires_grad:
            output.register_hook(refuse)

    def _hand_over(self, call: HeadCall, capture: Capture, output: Any) -> Any:
        if capture.output is not None:  # the loss method has given the logits
            if _first(output) is not capture.output:
                raise RuntimeError("the model's forward changes its loss, so do not pass `labels`")
            return output
        if self._is_logits(_first(output)):
            return _with_first(output, self._take(call, capture, _first(output)))
        if call.labels is not None:
            raise RuntimeError("the model's forward replaces `labels`, so do not pass any")
        raise RuntimeError("the model's forward returns something other than its logits")

    def _take(self, call: HeadCall, capture: Capture, logits: Tensor) -> Tensor:
        call.require_stand_in(logits, self._layer)
        output = capture.take(logits, self.loss.describe)
        if self.loss.announces_now:
            line, linear = "model_logits describes its logits", capture.logits
            call.schedule = line if linear is None else with_fp8_outlook(line, linear)
        return output

    def _is_logits(self, output: Any) -> bool:
        if not isinstance(output, Tensor) or output.dim() != 3:
            return False
        ranks = get_pg_size(self.model.pg_collection.tp)
        return self.loss.vocabulary in (output.shape[-1], output.shape[-1] * ranks)


def _makes_losses(layer: Any) -> bool:
    return any(isinstance(part, FusedOutputLayer) for part in layer.modules())


def _first(output: Any) -> Any:
    """Layers return (logits, bias), and some models (logits, loss mask)."""
    return output[0] if isinstance(output, tuple) else output


def _with_first(output: Any, first: Tensor) -> Any:
    if first is _first(output):
        return output
    return (first, *output[1:]) if isinstance(output, tuple) else first
