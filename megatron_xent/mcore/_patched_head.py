"""One patched model: two of its methods are overridden, so that its layer and its loss meet."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel.layers import ColumnParallelLinear
from megatron.core.transformer import multi_token_prediction
from torch import Tensor

from megatron_xent._losses import MaskHint
from megatron_xent.mcore._deferred import DeferredLogits, Projection
from megatron_xent.mcore._layer import IGNORE_INDEX, FusedOutputLayer, LayerMode, megatron_losses
from megatron_xent.mcore._obstacles import (
    config_obstacle,
    interception_obstacle,
    projection_obstacle,
    warnings_of,
)
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._override import Arguments, Override, assigned
from megatron_xent.mcore._seam import LOSS_METHOD, head_method, positional_names
from megatron_xent.mcore._stock_path import cap_and_mask, dense_logits, sharding_group

# From 0.19 on, MTP logs how often each head's argmax is right.
_MTP_READS_ARGMAX = hasattr(multi_token_prediction, "_compute_mtp_acceptance_counts")
_HOW_TO_STOP_SKIPPING = "pass --fused-lm-head-no-skip, or skip_masked_tokens=False"


@dataclasses.dataclass
class _Call:
    """One pass through the head's method."""

    labels: Tensor | None  # the main head's; MTP's heads get rolled copies of these two
    loss_mask: Tensor | None
    applied_terms: bool = False
    gave_logits: bool = False


@dataclasses.dataclass
class Capture:
    """A request for the main head's logits in place of its loss."""

    obstacle: str | None = None
    projection: Projection | None = None
    output: Tensor | None = None  # what the model was given to return

    def take(self, logits: Tensor) -> Tensor:
        if not isinstance(logits, DeferredLogits):
            self.output = logits
        elif logits.dense is not None:
            self.output = logits.dense
        else:
            self.projection = logits.projection
            self.output = torch.empty(0, dtype=torch.float32, device=logits.device)
        return self.output


class PatchedHead:
    """The fused head of one model chunk. It holds no tensor between calls."""

    def __init__(self, model: Any, options: HeadOptions) -> None:
        self.model, self.options = model, options
        self.warn = warnings_of(model)
        # Told of the first fused loss, or on other pipeline stages of the first output.
        self.on_first_call: Callable[[PatchedHead, Any], None] | None = None
        self.expects_labels = False
        self.capture: Capture | None = None
        self._call: _Call | None = None
        self._has_missed = False  # a gradient has arrived that is not proportional to the mask
        self._adopted: list[tuple[Any, dict[str, Any]]] = []
        method = head_method(model)
        assert method is not None
        self._positional_names = positional_names(model, method)
        self._run_method = Override(model, method, self._run)
        self._loss_method = Override(model, LOSS_METHOD, self._loss, keep_signature=False)
        self._adopt_layer()

    def remove(self) -> None:
        self._run_method.remove()
        self._loss_method.remove()
        for layer, state in self._adopted:
            if state:
                vars(layer).update(state)
            elif type(layer) is FusedOutputLayer:
                layer.__class__ = ColumnParallelLinear
                del layer._options, layer._warn
            else:  # FSDP2 has derived a class from ours, which without options acts as stock
                layer._options = HeadOptions()

    def obstacle(self) -> str | None:
        """Why the head has to stay stock, as far as this pipeline stage can tell."""
        model = self.model
        if (obstacle := config_obstacle(model.config)) or not model.post_process:
            return obstacle
        layer = model.output_layer
        if obstacle := interception_obstacle(model, layer, FusedOutputLayer.forward):
            return obstacle
        stock_loss = getattr(LanguageModule, LOSS_METHOD)
        if not self._loss_method.replaces_only(stock_loss):
            return f"the model has a {LOSS_METHOD} of its own"
        return projection_obstacle(layer)

    def group_of(self, logits: Tensor) -> Any:
        return sharding_group(logits, self.model.vocab_size, self.model.pg_collection.tp)

    def _adopt_layer(self) -> None:
        """Make the layer fusable in place, which keeps its parameters, hooks and wrappers."""
        layer = self.model.output_layer if self.model.post_process else None
        if any(layer is adopted for adopted, _ in self._adopted):
            return
        if isinstance(layer, FusedOutputLayer):
            self._adopted.append((layer, {"_options": layer._options, "_warn": layer._warn}))
        elif layer is not None and type(layer) is ColumnParallelLinear:
            self._adopted.append((layer, {}))
            layer.__class__ = FusedOutputLayer
        else:
            return
        layer._options, layer._warn = self.options, self.warn

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.model.post_process:
            return self._run_last_stage(args, kwargs)
        output = self._run_method.original(*args, **kwargs)
        self._report_first_call(output)
        return output

    @torch.compiler.disable(reason="the stand-in for the logits, and main_grad, can't be traced")
    def _run_last_stage(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._adopt_layer()  # a subclass may have put in another since
        arguments = Arguments(self._positional_names, args, kwargs)
        call = _Call(arguments.get("labels"), arguments.get("loss_mask"))
        fuses = self._fuses(call)
        if (processor := arguments.get("output_processor")) is not None:
            arguments["output_processor"] = self._with_real_logits(processor, call, fuses)
        elif call.labels is not None and (fuses or self._loss_terms()):
            call.labels = arguments["labels"] = self._drop_masked_outliers(call)

        with self._serving(call, defers=fuses):
            output = self._run_method.original(*arguments.args, **arguments.kwargs)
        if self.capture is not None:
            if call.labels is not None and not call.gave_logits:
                raise RuntimeError("the model's forward replaces `labels`, so do not pass any")
            return self.capture.take(output)
        if call.labels is not None and not call.applied_terms and (terms := self._loss_terms()):
            raise RuntimeError(
                f"{' and '.join(terms)} cannot be applied: the loss is computed by an "
                f"output_processor or by the model's own {LOSS_METHOD}"
            )
        return output

    def _fuses(self, call: _Call) -> bool:
        if self.capture is None and call.labels is None:
            if self.expects_labels and self.model.training and torch.is_grad_enabled():
                self.warn("the model is trained without `labels` (see model_logits)")
            return False
        if obstacle := (self.capture and self.capture.obstacle) or self.obstacle():
            self.warn(obstacle)
        return not obstacle

    @contextlib.contextmanager
    def _serving(self, call: _Call, defers: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(assigned(self, "_call", call))
            # Whatever now stands in the layer's place is capped as a whole, adapter included.
            raw = self.options.changes_logits and not defers
            if raw:
                layer = self.model.output_layer
                stack.enter_context(layer.register_forward_hook(self._cap_and_mask, prepend=True))
            for layer, _ in self._adopted:
                mode = LayerMode(defers, raw, self._is_untied(layer))
                stack.enter_context(assigned(layer, "_mode", mode))
            yield

    def _is_untied(self, layer: Any) -> bool:
        embedding = getattr(self.model, "embedding", None)
        return embedding is None or all(it is not layer.weight for it in embedding.parameters())

    def _cap_and_mask(self, layer: Any, inputs: Any, output: tuple | Tensor) -> tuple | None:
        if isinstance(output, Tensor):  # losses, which the layer has made with its own options
            return None
        logits, *rest = output
        return cap_and_mask(logits, self.options, self.group_of(logits)), *rest

    def _with_real_logits(self, processor: Callable, call: _Call, fuses: bool) -> Callable:
        """An output_processor gets the stock layer. The MTP heads before it are still fused."""

        def process(*args: Any, **kwargs: Any) -> Any:
            call.applied_terms = False
            if not fuses:
                return processor(*args, **kwargs)
            self.warn("the model is given an output_processor")
            with self._serving(call, defers=False):
                return processor(*args, **kwargs)

        return process

    def _drop_masked_outliers(self, call: _Call) -> Tensor | None:
        """Stock takes any label where the mask is 0, so these must not count as errors."""
        labels, loss_mask = call.labels, call.loss_mask
        if labels is None or loss_mask is None or loss_mask.shape != labels.shape:
            return labels
        size = self.options.vocab_size or self.model.vocab_size
        return labels.masked_fill((labels >= size) & (loss_mask == 0), IGNORE_INDEX)

    def _loss_terms(self) -> dict[str, Any]:
        return self.options.loss_terms(self.model.training)

    def _loss(self, labels: Tensor, logits: Tensor, return_argmax: bool = False) -> Any:
        if self._call is None:
            self.warn("the model computes its loss outside Megatron's own head")
        call = self._call or _Call(labels, None)
        is_main = labels is call.labels
        if is_main and self.capture is not None:
            call.gave_logits = True
            return logits.transpose(0, 1)
        terms = self._loss_terms()
        deferred = logits if isinstance(logits, DeferredLogits) else None
        if deferred is not None and deferred.dense is None and not deferred.projection.batch_first:
            fused = deferred.projection.logits()
            self._report_first_call(fused)
            hint = self._mask_hint(labels) if is_main else None  # MTP's masks never reach here
            argmax = return_argmax or (_MTP_READS_ARGMAX and self.model.training and not is_main)
            losses = megatron_losses(fused, labels, argmax=argmax, hint=hint, **terms)
            deferred.projection.signal_backward_of(losses.loss)
            deferred.shard_max = losses.shard_max
        else:
            logits = logits if deferred is None else deferred.materialize(LOSS_METHOD)
            if not terms or not self._loss_method.wraps(getattr(LanguageModule, LOSS_METHOD)):
                return self._stock_loss(labels, logits, return_argmax)
            dense = dense_logits(logits, self.options, self.group_of(logits))
            losses = megatron_losses(dense, labels, argmax=return_argmax, **terms)
        call.applied_terms = True
        # A copy even at batch size 1, or an in-place operation would bypass the hooks on it.
        loss = losses.loss.t().clone(memory_format=torch.contiguous_format)
        return (loss, losses.argmax) if return_argmax else loss

    def _mask_hint(self, labels: Tensor) -> MaskHint | None:
        mask = None if self._call is None else self._call.loss_mask
        if mask is None or mask.shape != labels.shape or mask.device != labels.device:
            return None
        advice = _HOW_TO_STOP_SKIPPING if self.options.skip_masked_tokens else None
        return MaskHint(mask.detach().t(), self._stop_streaming if self._guesses else None, advice)

    @property
    def _guesses(self) -> bool:
        """A miss changes the last bits of later gradients, and no checkpoint remembers it."""
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return not (self._has_missed or is_deterministic or self.model.config.deterministic_mode)

    def _stop_streaming(self) -> None:
        self._has_missed = True

    @property
    def expects_mask(self) -> bool:
        """Whether the call under way can stream. Earlier pipeline stages have to assume so."""
        return self._guesses and (self._call is None or self._call.loss_mask is not None)

    def _stock_loss(self, labels: Tensor, logits: Tensor, return_argmax: bool) -> Any:
        stock = self._loss_method.original
        if not return_argmax:
            return stock(labels, logits)
        if "return_argmax" in inspect.signature(stock).parameters:
            return stock(labels, logits, return_argmax=True)
        return stock(labels, logits), None

    def _report_first_call(self, subject: Any) -> None:
        if self.on_first_call is not None:
            report, self.on_first_call = self.on_first_call, None
            report(self, subject)
