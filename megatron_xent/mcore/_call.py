"""One call of a patched model, from top to bottom.

1. Before the decoder, the ranks count the labels, and send each other a note on their models.
2. At the output layer they read the notes, and all take the fused path or all the stock one.
3. The layer's product is `LazyLogits`, which the model may scale, cast and cap.
4. Megatron's loss hands them to the kernels (`_loss.py`), or the model returns them.
5. If code reads them instead, all ranks run a first call again as stock, and fail a later one.

`_route.py` has the ranks' agreement in steps 2 and 5, and `_entry.py` the second run.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_xent import LazyLogits
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._inputs.stamp import check_now, stamped
from megatron_xent._lazy.source import Source
from megatron_xent._lazy.tensor import NO_VALUES, lazy_logits
from megatron_xent._torch_private import TorchDynamoException, checkpoint_hook
from megatron_xent.mcore import _obstacles, _product
from megatron_xent.mcore._head import DESCRIBED, SCORED, Head
from megatron_xent.mcore._labels import (
    EarlyCount,
    can_count_early,
    count_early,
    drop_masked_outliers,
    loss_mask_of,
    masked_tokens,
    send_note,
)
from megatron_xent.mcore._options import SecondCapGuard, first_of
from megatron_xent.mcore._route import COUNTS_LATE, Route
from megatron_xent.mcore._schedule import IN_SCHEDULE
from megatron_xent.patching import assigned


class Arguments:
    """A method's arguments, with those that it names in `named`, however they were passed."""

    def __init__(self, method: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.named = args, kwargs, kwargs
        if args and "labels" not in kwargs:
            with contextlib.suppress(TypeError):  # which the method itself will raise
                self.named = inspect.signature(method).bind_partial(*args).arguments | kwargs

    def replace(self, name: str, value: Any) -> None:
        if name in self.kwargs:
            self.kwargs = {**self.kwargs, name: value}
        else:
            place = [*self.named].index(name)
            self.args = (*self.args[:place], value, *self.args[place + 1 :])


class Call:
    """Lives while the model's outermost method runs. Lazy logits know it as their `Owner`."""

    labels: Tensor | None = None  # the main head's; MTP's heads get rolled copies of these two
    loss_mask: Tensor | None = None
    has_clean_labels = False  # the model got them without masked ids beyond the vocabulary
    early: EarlyCount | None = None
    checkpoint: Callable | None = None  # the non-reentrant one around the whole call
    guard: SecondCapGuard | None = None
    skips_linear_fusion = has_run_the_layer = is_over = False
    regularised: Tensor | None = None  # the last head's loss, if z-loss or smoothing are in it
    maxima: tuple[Tensor, tuple[Tensor, Tensor]] | None = None  # the last loss's logits, and theirs
    mtp_teacher: LazyLogits | None = None  # of the MTP head that is next, and then its KL
    mtp_kl: Tensor | None = None
    plan: str | None = None  # of the first fused loss, if that is to be announced

    def __init__(
        self, model: Any, head: Head, named: dict[str, Any], reaches_the_layer: bool = True
    ) -> None:
        """Step 1, for a method with the `named` arguments. Nothing here waits for the GPU."""
        self.model, self.head, self.options = model, head, head.options
        self.given_mask, labels = named.get("loss_mask"), named.get("labels")
        if labels is not None:
            self.labels, self.loss_mask = labels, loss_mask_of(labels, named)
        self.is_described, self._is_scored = DESCRIBED.get() is model, SCORED.get() is head
        generates = self._generates = _is_inference(named)
        asks = self.is_described or self._is_scored
        self.returns_lazy = asks or (head.lazy_logits and not generates)
        self.wants_lazy = self._always_wants_lazy = labels is not None or self.returns_lazy
        self.backward_signals: list[Callable] = []
        self.checkpoint, self._had_grad = checkpoint_hook(), torch.is_grad_enabled()
        survey = self.survey = head.survey(model, self.returns_lazy)
        needs_loss = labels is not None and not self.is_described
        may_fuse = reaches_the_layer and (self.wants_lazy or not generates)
        route = self.route = Route(model, head, survey, needs_loss, may_fuse)
        if not may_fuse:
            return

        # Other code could change the labels by a collective or through `.data`, and leave no trace.
        hooks, like = model._forward_pre_hooks.values(), next(model.parameters())
        is_safe = needs_loss and not survey.after_layer and all(map(_obstacles.is_ours, hooks))
        if is_safe and can_count_early(labels, self.loss_mask, like):
            assert labels is not None
            self.early = count_early(like, head, labels, self.loss_mask, model.config, route.note)
            route.census = self.early.tokens.read_back
        elif head.ranks > 1:  # also without labels, which that code may yet get from another rank
            route.census = send_note(like, head, route.note | COUNTS_LATE)

    def take_labels(self, named: dict[str, Any]) -> None:
        """Those that an inner method is given. A subclass may have replaced them, or kept them."""
        if (labels := named.get("labels")) is not None:
            self.labels, self.loss_mask = labels, loss_mask_of(labels, named)
            self.given_mask, self.has_clean_labels = named.get("loss_mask"), False
        self.wants_lazy = labels is not None or self._always_wants_lazy

    def run(self, method: Callable, arguments: Arguments, is_head: bool, is_outermost: bool) -> Any:
        """Steps 2 to 4 happen inside `method`. Step 5 starts here, with `NeedsLogits`."""
        route = self.route
        try:
            if is_head:
                output = self.run_head(method, arguments)
            else:
                output = method(*arguments.args, **arguments.kwargs)
            if is_outermost and self.returns_lazy and self.head.is_logits(first_of(output)):
                route.meet(first_of(output))
            elif route.is_watched and (is_outermost or route.is_first):
                route.meet(None)
        except Exception as error:
            if NO_VALUES in str(error) or isinstance(error, TorchDynamoException):
                route.note_read("hands the logits to compiled code")
            if route.read and route.is_watched and self.has_run_the_layer:
                route.meet(None)
            raise
        finally:
            _product.MAKE_LAZY.set(None)
            self.maxima = self.mtp_teacher = self.mtp_kl = None
            route.is_in_layer = False
            if self.guard is not None and is_outermost:
                self.guard.stop()
        if is_outermost and route.is_first and route.is_watched:
            route.end_first_call(may_keep=self.returns_lazy)
        return output

    def run_head(self, method: Callable, arguments: Arguments) -> Any:
        """Run the method that goes from the hidden states to the loss."""
        model, route, labels = self.model, self.route, arguments.named.get("labels")
        has_terms = self.options.has_terms and model.training
        if (processor := arguments.named.get("output_processor")) is not None:
            arguments.replace("output_processor", self._with_real_logits(processor))
        elif labels is not None and (route.may_fuse or has_terms):
            if self.early is not None and self.early.is_of(labels, self.loss_mask):
                self.labels = self.early.labels
            else:
                self.labels = drop_masked_outliers(labels, self.loss_mask, self.head.real_size)
            arguments.replace("labels", self.labels)
            self.has_clean_labels = True

        changes: dict[str, Any] = {}
        # On Megatron's dev branch, this option sends the labels to the layer, past the loss.
        if vars(model).get("fuse_linear_cross_entropy") and self.wants_lazy:
            route.decide()
            if route.is_lazy or self.is_described or self.options.changes_logits or has_terms:
                self.skips_linear_fusion, changes["cross_entropy_fusion_impl"] = True, "native"
        if getattr(model.config, "mtp_loss_early_backward", False) and self.wants_lazy:
            route.decide()
            if route.is_first and route.is_custom:  # a second run couldn't take a gradient back
                changes["mtp_loss_early_backward"] = False
        if not changes:
            return method(*arguments.args, **arguments.kwargs)
        config = copy.copy(model.config)
        vars(config).update(changes)
        with contextlib.ExitStack() as stack:
            stack.enter_context(assigned(model, "config", config))
            if self.skips_linear_fusion:
                stack.enter_context(assigned(model, "fuse_linear_cross_entropy", False))
            return method(*arguments.args, **arguments.kwargs)

    def before_layer(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Step 2."""
        route = self.route
        if self.wants_lazy:
            route.decide()
        if self.labels is not None:  # then it is an LM head, even if narrower than the vocabulary
            self.head.lm_widths.add(self.head.width)
        self.has_run_the_layer = route.is_in_layer = True
        self.regularised = self.maxima = None
        if kwargs.get("labels") is not None:  # a layer that makes its own losses
            return None
        if self.options.softcap is not None:
            self.guard = self.guard or SecondCapGuard(self.head.is_lm_head, route.suspects)
            self.guard.start()
        if not (route.is_lazy and self.wants_lazy):
            return None
        if route.is_watched and checkpoint_hook() not in (None, self.checkpoint):
            # Backward would run the layer again outside this call, and must save the same tensors.
            suspects = " or ".join(self.survey.after_layer) or "the model"
            return route.stay_stock(f"{suspects} checkpoints the output layer")
        gathers = args[2] if len(args) > 2 else kwargs.get("runtime_gather_output")
        if gathers is None:
            gathers = vars(self.head.layer).get("gather_output")
        # Custom code may count on the whole vocabulary. Megatron's RL trainer is given shards.
        if gathers and self.head.ranks > 1 and (route.is_custom or not self._is_scored):
            cause = "the logits are gathered (parallel_output=False or runtime_gather_output)"
            return route.stay_stock(cause)
        _product.MAKE_LAZY.set(self._make_lazy)
        if gathers and len(args) > 2:
            return (*args[:2], False, *args[3:]), kwargs
        return (args, {**kwargs, "runtime_gather_output": False}) if gathers else None

    def _make_lazy(
        self, hidden: Tensor, weight: Tensor, arguments: dict[str, Any]
    ) -> Tensor | None:
        """Step 3. None leaves the product to Megatron."""
        model, head, route = self.model, self.head, self.route
        # An adapter's factors, or a projection in front, are products too.
        if not (route.is_lazy and len(weight) * head.ranks == head.width):
            return None
        if head.width < model.vocab_size and not head.is_lm_head(len(weight)):
            return None
        obstacle = _product.obstacle(hidden, weight, arguments)
        if (self.returns_lazy or self.survey.is_student) and hasattr(weight, "__fsdp_param__"):
            obstacle = _obstacles.MEGATRON_FSDP
        if obstacle:
            route.stay_stock(obstacle)
            return None
        is_untied = head.layer._parameters.get("weight") is weight
        if is_untied and (embedding := model._modules.get("embedding")) is not None:
            is_untied = id(weight) not in map(id, embedding.parameters())  # tied by assignment
        linear = _product.describe(hidden, weight, arguments, model.config, self.options, is_untied)
        if route.is_custom or self.returns_lazy:
            linear = stamped(linear, self.note_plan if head.announces else None)
        source, route.has_been_lazy = Source(linear, self), True
        if self.returns_lazy:
            forecast = self.options.forecast(self.loss_mask)
            source.masked = masked_tokens(linear, forecast, model.config)
        elif route.is_first:
            source.made = route.made
        return lazy_logits(source, arguments.get("output_dtype"))

    def after_layer(self, logits: Tensor | None) -> None:
        """`logits` is None if the layer has made losses."""
        route = self.route
        _product.MAKE_LAZY.set(None)
        # A layer may swap its weight for the length of its product. A later write is an error.
        if route.is_first and isinstance(logits, LazyLogits) and _is_overwritten(logits):
            route.note_read("changes the operands after their product")
        route.is_in_layer = False
        if logits is None or isinstance(logits, LazyLogits):
            return
        if not self.head.is_lm_head(width := logits.shape[-1]):
            route.is_lazy = False
            self.head.reporter.stays_stock(
                f"output_layer is a value or classification head: its output has a width of {width}"
            )
        elif not self.wants_lazy:
            self._report_real_logits()

    def _report_real_logits(self) -> None:
        """A call without labels has formed logits. Say so if they may be for a loss."""
        head, modes = self.head, (self.model.training, torch.is_grad_enabled())
        if not (all(modes) or (head.is_switched_on and not self._generates)):
            return
        # A direct call in evaluation may be inference, which strict lets through.
        is_for_a_loss = any(modes) or IN_SCHEDULE.get()
        cause = "the model is called without `labels` or an inference context (see lazy_logits)"
        head.reporter.stays_stock(cause, self.options.strict and is_for_a_loss)

    def signal_backward_of(self, loss: Tensor) -> None:
        """Move Megatron-FSDP's hooks from the lazy logits to their loss."""
        while self.backward_signals:
            loss.register_hook(self.backward_signals.pop(0))

    def answer(self, logits: Tensor, operation: str, operands: tuple) -> Any:
        """Two uses of the logits that need no values, though only Megatron's head can tell."""
        # Megatron-FSDP's hook only notes the moment that backward arrives.
        hook = operands[0] if operation == "register_hook" and operands else None
        if hook is not None and "megatron_fsdp" in str(getattr(hook, "__module__", None)):
            return self.backward_signals.append(hook)
        # MTP's acceptance metric reads the largest logit, after the loss that found it.
        if operation in ("max", "argmax") and self.maxima and self.maxima[0] is logits:
            wants_gradient = operation == "max" and logits.requires_grad and torch.is_grad_enabled()
            if operands == (-1,) and not wants_gradient:
                maxima = torch.return_types.max(self.maxima[1])
                return maxima if operation == "max" else maxima.indices
        self.route.note_read(f"needs the logits for `{operation}`")
        return NotImplemented

    def meet(self, logits: Tensor) -> None:
        self.route.meet(logits)

    def note_plan(self, plan: str) -> None:
        if self.is_over:
            self.announce(plan)
        self.plan = self.plan or plan

    def announce(self, plan: str) -> None:
        """Logits that were made under `no_grad` have no backward, wherever they are scored."""
        self.head.announce(plan, self._had_grad and torch.is_grad_enabled())

    def _with_real_logits(self, processor: Callable) -> Callable:
        """An output_processor gets the stock layer. The MTP heads before it are still fused."""
        cause = "the model is given an output_processor"
        was_lazy = self.wants_lazy and self.route.may_fuse
        if was_lazy:  # now, since MTP may run its backward before the processor
            self.head.reporter.stays_stock(cause, self.options.strict)

        def process(*args: Any, **kwargs: Any) -> Any:
            self.regularised = None
            if was_lazy:
                self.route.stay_stock(cause)
            return processor(*args, **kwargs)

        return process


def _is_inference(named: dict[str, Any]) -> bool:
    if (named.get("inference_context") or named.get("inference_params")) is not None:
        return True
    mode = getattr(sys.modules.get("megatron.core.inference.utils"), "InferenceMode", None)
    return mode is not None and mode.is_active()  # early releases have no such switch


def _is_overwritten(logits: LazyLogits) -> bool:
    linear = logits._source.linear
    try:
        if linear._stamp is not None and not is_capturing(linear.weight):
            check_now(linear._stamp)
    except RuntimeError:
        return True
    return False
