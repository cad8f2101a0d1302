"""One call of a patched model, from top to bottom.

1. Before the decoder, the ranks count the labels, and send each other a note on their models.
2. At the output layer they read the notes, and all take the fused path or all the stock one.
3. The layer's product is `LazyLogits`, which the model may scale, cast and cap.
4. Megatron's loss hands them to the kernels (`_loss.py`), or the model returns them.
5. If code reads them instead, all ranks run a first call again as stock, and fail a later one.
"""

import contextlib
import copy
import gc
import inspect
import operator
import weakref
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from megatron_xent import LazyLogits
from megatron_xent._call.read_back import ReadBack, is_capturing
from megatron_xent._call.stamp import check_now, stamped
from megatron_xent._lazy.source import Source
from megatron_xent._lazy.tensor import NO_VALUES, lazy_logits, require_intact
from megatron_xent.mcore import _obstacles, _product
from megatron_xent.mcore._head import CURRENT, DESCRIBED, Head
from megatron_xent.mcore._labels import (
    ATTACHED_MASK,
    EarlyCount,
    can_count_early,
    count_early,
    drop_masked_outliers,
    masked_tokens,
    send_note,
)
from megatron_xent.mcore._real_logits import SecondCapGuard, first_of
from megatron_xent.mcore._trials import loss_is_cross_entropy
from megatron_xent.patching import assigned

# The bits of a rank's note.
_STOCK, _FIRST, _CUSTOM, _TRIES_LOSS, _COUNTS_LATE = 1, 2, 4, 8, 16
# What a rank has at a point where the ranks meet.
_LAZY, _REAL, _READ = range(3)


class NeedsLogits(BaseException):
    """Unwinds the model on every rank. It is no `Exception`, so the model's code can't catch it."""


class Call:
    """Lives while the model's outermost method runs. Lazy logits know it as their `Owner`."""

    labels: Tensor | None = None  # the main head's; MTP's heads get rolled copies of these two
    loss_mask: Tensor | None = None
    has_clean_labels = False  # the model got them without masked ids beyond the vocabulary
    early: EarlyCount | None = None
    is_lazy = False  # the layer's next product will be
    is_first = False  # with this code between the layer and the loss
    skips_linear_fusion = False
    has_run_the_layer = False
    regularised: Tensor | None = None  # the last head's loss, if z-loss or smoothing are in it
    maxima: tuple[Tensor, tuple[Tensor, Tensor]] | None = None  # the last loss's logits, and theirs
    plan: str | None = None  # of the first fused loss, if that is to be announced
    guard: SecondCapGuard | None = None
    obstacle: str | None = None
    _note: int | None = None  # this rank's, between steps 1 and 2
    _census: ReadBack | None = None  # which carries the notes
    _is_custom = False  # on any rank, code other than Megatron's sees the logits
    _is_watched = False  # the ranks meet before each loss
    _is_in_layer = _is_over = False
    _read: str | None = None  # who has needed the logits' values on this rank

    def __init__(self, model: Any, head: Head, named: dict[str, Any]) -> None:
        self.model, self.head, self.options = model, head, head.options
        self.is_described = DESCRIBED.get() is model
        asks = head.lazy_logits and named.get("inference_context") is None
        self.returns_lazy = self.is_described or asks
        self.backward_signals: list[Callable] = []
        self._made: list[weakref.ref[LazyLogits]] = []  # in a first call
        if named.get("labels") is not None:
            self.take_labels(named)
        self.survey = head.survey(model, self.labels is not None, self.returns_lazy)

    def take_labels(self, named: dict[str, Any]) -> None:
        labels, mask = named["labels"], named.get("loss_mask")
        self.labels = labels
        self.loss_mask = getattr(labels, ATTACHED_MASK, None) if mask is None else mask

    def open(self) -> None:
        """Step 1. Nothing here waits for the GPU."""
        model, survey = self.model, self.survey
        labels = None if self.is_described else self.labels
        self.obstacle = (
            self.obstacle
            or _obstacles.option_obstacle(model, self.head.layer)
            or survey.obstacle
            or (None if labels is None else survey.loss_obstacle)
        )
        self.is_lazy, self.is_first = True, survey.is_new and not self.obstacle
        self._checkpoint = _obstacles.checkpoint_hook()
        note = _STOCK * bool(self.obstacle) | _FIRST * self.is_first
        note |= _CUSTOM * bool(survey.in_layer or survey.after_layer)
        note |= _TRIES_LOSS * bool(survey.replaced_in_loss)
        # A collective, or a write to `.data`, would change the labels and not their version.
        if survey.after_layer or not all(
            map(_obstacles.is_ours, model._forward_pre_hooks.values())
        ):
            labels = None
        like, head = next(model.parameters()), self.head
        if labels is not None and can_count_early(labels, self.loss_mask, like):
            self.early = count_early(like, head, labels, self.loss_mask, model.config, note)
            self._census = self.early.tokens.read_back
        else:  # as large a census, in case another rank does count
            note |= _COUNTS_LATE
            self._census = send_note(like, head, note) if head.ranks > 1 else None
        self._note = note

    def run(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Steps 2 to 4 happen inside `forward`. Step 5 starts here, with `NeedsLogits`."""
        token, logits = CURRENT.set(self), None
        try:
            try:
                output = forward(*args, **kwargs)
                if self.returns_lazy and self.head.is_logits(first_of(output)):
                    logits = first_of(output)
                    if self._is_watched and isinstance(logits, LazyLogits):
                        require_intact(logits)
            except Exception as error:
                is_read = NO_VALUES in str(error) or isinstance(error, TorchDynamoException)
                is_watched = self._is_watched and self.is_lazy and self.has_run_the_layer
                if not (is_watched and (is_read or self._read)):
                    raise
                self._read = self._read or f"{self._suspects()} hands the logits to compiled code"
            finally:
                self.maxima = None
                _product.MAKE_LAZY.set(None)
                if self.guard is not None:
                    self.guard.stop()
            if self._is_watched or logits is not None:
                self.meet(logits)
            if self.is_first and self.is_lazy and not self.returns_lazy:
                self._form_kept_logits()
            if self.is_lazy and self.has_run_the_layer:
                self.survey.is_new = False
            return output
        finally:
            CURRENT.reset(token)
            self.is_lazy, self._is_over, self.early = False, True, None

    def run_head(self, method: Callable[..., Any], arguments: "Arguments") -> Any:
        """Run the method that goes from the hidden states to the loss."""
        model, labels = self.model, arguments.named.get("labels")
        terms = self.options.has_terms and model.training
        if (processor := arguments.named.get("output_processor")) is not None:
            arguments.replace("output_processor", self._with_real_logits(processor))
        elif labels is not None and (self.is_lazy or terms):
            if self.early is not None and self.early.is_of(labels, self.loss_mask):
                self.labels = self.early.labels
            else:
                self.labels = drop_masked_outliers(labels, self.loss_mask, self.head.real_size)
            arguments.replace("labels", self.labels)
            self.has_clean_labels = True

        changes: dict[str, Any] = {}
        # On Megatron's dev branch, this option sends the labels to the layer, past the loss.
        if vars(model).get("fuse_linear_cross_entropy"):
            self.decide()
            if self.is_lazy or self.is_described or self.options.changes_logits or terms:
                self.skips_linear_fusion, changes["cross_entropy_fusion_impl"] = True, "native"
        if self.is_lazy and getattr(model.config, "mtp_loss_early_backward", False):
            self.decide()
            if self.is_first and self._is_custom:  # a second run couldn't take a gradient back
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

    def decide(self) -> None:
        """Step 2. It waits only for the work that was queued before the decoder."""
        if self._note is None:
            return
        notes, self._note = [self._note], None
        if self._census is not None and self.head.ranks > 1:
            notes = self._census.last_of_each_rank() or notes
        survey, cause = self.survey, self.obstacle
        of_any, of_all = reduce(operator.or_, notes), reduce(operator.and_, notes)
        if of_any & _COUNTS_LATE:
            self.early = None
        is_stock = of_any & _STOCK
        if not (is_stock or of_all & _FIRST):  # only the ranks with a new model could run it again
            is_stock = any(note & _FIRST and note & (_CUSTOM | _TRIES_LOSS) for note in notes)
            if self.is_first and is_stock:
                names = " or ".join(survey.in_layer + survey.after_layer) or survey.replaced_in_loss
                cause = survey.obstacle = names and f"{names} is new on only some of the ranks"
        self.is_first = bool(of_all & _FIRST)
        if is_stock:
            return self.stay_stock(cause if cause and of_all & _STOCK else self._any_rank_s(cause))
        self._is_custom = bool(of_any & _CUSTOM)
        self._is_watched = self._is_custom or self.is_first
        if self.is_first and of_any & _TRIES_LOSS:
            if not loss_is_cross_entropy(self.model, self.head):
                replaced = self._any_rank_s(survey.replaced_in_loss)
                survey.loss_obstacle = (
                    f"{replaced} makes Megatron's loss another than cross-entropy"
                )
            survey.replaced_in_loss = None
            if survey.loss_obstacle and self.labels is not None and not self.is_described:
                self.stay_stock(survey.loss_obstacle)

    def before_layer(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.decide()
        self.has_run_the_layer = self._is_in_layer = True
        self.regularised = self.maxima = None
        if kwargs.get("labels") is not None:  # a layer that makes its own losses
            return None
        if self.options.softcap is not None:
            self.guard = self.guard or SecondCapGuard(self.head.is_lm_head, self._suspects)
            self.guard.start()
        if not self.is_lazy:
            return None
        if _obstacles.checkpoint_hook() not in (None, self._checkpoint):
            # Backward would run the layer again outside this call, and must save the same tensors.
            suspects = " or ".join(self.survey.after_layer) or "the model"
            return self.stay_stock(f"{suspects} checkpoints the output layer")
        gathers = args[2] if len(args) > 2 else kwargs.get("runtime_gather_output")
        if gathers is None:
            gathers = vars(self.head.layer).get("gather_output")
        if gathers and self.head.ranks > 1:
            cause = "the logits are gathered (parallel_output=False or runtime_gather_output)"
            return self.stay_stock(cause)
        _product.MAKE_LAZY.set(self._make_lazy)
        if gathers and len(args) > 2:  # a group of one rank has nothing to gather
            return (*args[:2], False, *args[3:]), kwargs
        return (args, {**kwargs, "runtime_gather_output": False}) if gathers else None

    def _make_lazy(
        self, function: Callable, hidden: Tensor, weight: Tensor, arguments: dict[str, Any]
    ) -> Tensor | None:
        """Step 3. None leaves the product to Megatron."""
        model, head = self.model, self.head
        if not (self.is_lazy and head.is_lm_head(weight.shape[0], self.labels is not None)):
            return None
        obstacle = _product.obstacle(function, hidden, weight, arguments)
        if self.returns_lazy and hasattr(weight, "__fsdp_param__"):
            obstacle = _obstacles.MEGATRON_FSDP
        if obstacle:
            self.stay_stock(obstacle)
            return None
        is_untied = head.layer._parameters.get("weight") is weight
        is_untied = is_untied and not _obstacles.is_embedding(model, weight)
        linear = _product.describe(hidden, weight, arguments, model.config, self.options, is_untied)
        if self._is_custom or self.returns_lazy:
            linear = stamped(linear, self.note_plan if head.announces_now() else None)
        masked = None
        if self.returns_lazy and self.loss_mask is not None:
            masked = masked_tokens(linear, self.options.forecast(self.loss_mask), model.config)
        source = Source(linear, self, masked)
        if self.is_first and not self.returns_lazy:
            source.made = self._made
        return lazy_logits(source, arguments.get("output_dtype"))

    def after_layer(self, logits: Tensor | None) -> None:
        """`logits` is None if the layer has made losses."""
        _product.MAKE_LAZY.set(None)
        if self.is_first and isinstance(logits, LazyLogits):
            self._check_operands(logits)
        self._is_in_layer = False
        if logits is None or isinstance(logits, LazyLogits):
            return
        trains = self.model.training and torch.is_grad_enabled()
        if not self.head.is_lm_head(logits.shape[-1], self.labels is not None):
            width = logits.shape[-1]
            self.is_lazy = False
            self.head.reporter.stays_stock(
                f"output_layer is a value or classification head: its output has a width of {width}"
            )
        elif trains and self.labels is None and not self.returns_lazy:
            self.stay_stock("the model is trained without `labels` (see lazy_logits)")

    def answer(self, logits: Tensor, operation: str, operands: tuple) -> Any:
        # Megatron-FSDP's hook only notes the moment that backward arrives.
        hook = operands[0] if operation == "register_hook" and operands else None
        if hook is not None and "megatron_fsdp" in str(getattr(hook, "__module__", None)):
            return self.backward_signals.append(hook)
        # MTP's acceptance metric reads the largest logit, after the loss that found it.
        if operation in ("max", "argmax") and self.maxima and self.maxima[0] is logits:
            wants_gradient = operation == "max" and logits.requires_grad and torch.is_grad_enabled()
            if operands == (-1,) and not wants_gradient:
                self.meet(None)
                maxima = torch.return_types.max(self.maxima[1])
                return maxima if operation == "max" else maxima.indices
        self._read = self._read or f"{self._suspects()} needs the logits for `{operation}`"
        return NotImplemented

    def meet(self, logits: Tensor | None) -> None:
        """Step 5, at a point that all ranks pass ahead of their next collective. A rank on which
        code has read the logits comes here too, from `run`."""
        self.decide()
        if not self.is_lazy:
            return
        state, cause = _LAZY, None
        if logits is not None and not isinstance(logits, LazyLogits):
            maker = " or ".join(self.survey.in_layer or self.survey.after_layer) or "output_layer"
            state, cause = _REAL, f"{maker} does not pass on the product of ColumnParallelLinear"
        states = [state]
        if self._is_watched:
            if isinstance(logits, LazyLogits):
                require_intact(logits)
            if self._read is not None:
                state, cause = _READ, self._read
            states = self.head.of_each_rank(self.model, state)
        if not any(states):
            return
        cause = self._any_rank_s(cause) if len(states) > 1 else cause
        assert cause is not None
        if set(states) == {_REAL}:
            return self.stay_stock(cause)
        self.is_lazy = False
        raise NeedsLogits(cause)

    def stay_stock(self, cause: str) -> None:
        """For a cause that every rank has."""
        self.is_lazy, self.plan = False, None
        self.head.reporter.stays_stock(cause, self.options.strict)

    def note_plan(self, plan: str) -> None:
        if self._is_over:
            self.head.announce(plan)
        self.plan = self.plan or plan

    def _with_real_logits(self, processor: Callable) -> Callable:
        """An output_processor gets the stock layer. The MTP heads before it are still fused."""
        cause, was_lazy = "the model is given an output_processor", self.is_lazy
        if was_lazy:  # now, since MTP may run its backward before the processor
            self.head.reporter.stays_stock(cause, self.options.strict)

        def process(*args: Any, **kwargs: Any) -> Any:
            self.regularised = None
            if was_lazy:
                self.stay_stock(cause)
            return processor(*args, **kwargs)

        return process

    def _suspects(self) -> str:
        """The code that has the logits at this point."""
        survey = self.survey
        names = survey.in_layer if self._is_in_layer else survey.after_layer
        return " or ".join(names or survey.in_layer) or "code in the model"

    def _any_rank_s(self, cause: str | None) -> str:
        """This rank's cause, or else the first that another has."""
        causes: list[Any] = [cause] * self.head.ranks
        if len(causes) > 1:
            dist.all_gather_object(causes, cause, self.head.group)
        return cause or next(filter(None, causes))

    def _check_operands(self, logits: LazyLogits) -> None:
        """A layer may swap its weight for the length of its product. A later write is an error."""
        linear = logits._source.linear
        try:
            if linear._stamp is not None and not is_capturing(linear.weight):
                check_now(linear._stamp)
        except RuntimeError:
            self._read = (
                self._read or f"{self._suspects()} changes the operands after their product"
            )

    def _form_kept_logits(self) -> None:
        """Give values to logits that outlive a first call. A second run would keep them twice."""
        if any(made() is not None for made in self._made):
            gc.collect()
        kept = [logits for made in self._made if (logits := made()) is not None]
        self._made.clear()
        if not any(counts := self.head.of_each_rank(self.model, len(kept))):
            return
        names = " or ".join(self.survey.in_layer + self.survey.after_layer) or "code in the model"
        cause = self._any_rank_s(f"{names} keeps the logits, or returns them" if kept else None)
        if len(set(counts)) > 1:  # forming them is a collective
            raise NeedsLogits(cause)
        self.stay_stock(cause)
        self.survey.obstacle = cause
        for logits in kept:
            torch.utils.swap_tensors(logits, logits.materialize())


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
