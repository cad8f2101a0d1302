"""Whether a call is fused or stock. The two have different collectives, so all ranks must agree."""

import gc
import operator
import weakref
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_xent import LazyLogits
from megatron_xent._inputs.read_back import ReadBack, is_capturing
from megatron_xent._inputs.shard import Shard
from megatron_xent._lazy.tensor import require_intact
from megatron_xent._torch_private import can_swap
from megatron_xent.mcore._head import Head
from megatron_xent.mcore._obstacles import Survey, loss_is_cross_entropy, option_obstacle
from megatron_xent.mcore._training.offline_distillation import awaits_its_loss

# The bits of the note that each rank sends before the decoder.
_STOCK, _FIRST, _CUSTOM, _TRIES_LOSS, COUNTS_LATE = 1, 2, 4, 8, 16
# What a rank has at a point where the ranks meet.
_LAZY, _REAL, _READ = range(3)


class NeedsLogits(BaseException):
    """Unwinds the model on every rank. It is no `Exception`, so the model's code can't catch it."""


class Route:
    census: ReadBack | None = None  # which carries the notes
    is_lazy = False  # the layer's next product will be
    has_been_lazy = False
    counts_late = False  # on any rank, the labels could not be counted before the decoder
    is_custom = False  # on any rank, code other than Megatron's sees the logits
    is_watched = False  # the ranks meet before each loss, in case one has read the logits
    is_in_layer = False
    read: str | None = None  # who has needed the logits' values on this rank
    cause: str | None = None  # that the user has been told in this call

    def __init__(
        self, model: Any, head: Head, survey: Survey, needs_loss: bool, may_fuse: bool
    ) -> None:
        self._model, self._head, self._survey, self._needs_loss = model, head, survey, needs_loss
        self._kind = needs_loss, model.training, torch.is_grad_enabled()
        self._obstacle = obstacle = (
            option_obstacle(model, head.layer)
            or survey.obstacle
            or (None if model.training else survey.obstacle_in_evaluation)
            or (survey.loss_obstacle if needs_loss else None)
        )
        self.is_decided, self.may_fuse = not may_fuse, may_fuse and not obstacle
        self.is_first = self.may_fuse and self._kind not in survey.unread_in
        self.made: list[weakref.ref[LazyLogits]] = []  # in a first call
        self.note = _STOCK * bool(obstacle) | _FIRST * self.is_first
        self.note |= _CUSTOM * bool(survey.in_layer or survey.after_layer)
        self.note |= _TRIES_LOSS * bool(survey.replaced_in_loss)

    def decide(self) -> None:
        """Read the ranks' notes. That waits only for the work that was queued before them."""
        if self.is_decided:
            return
        self.is_decided, notes, survey, cause = True, [self.note], self._survey, self._obstacle
        if self.census is not None and self._head.ranks > 1:
            notes = self.census.last_of_each_rank() or notes
        of_any, of_all = reduce(operator.or_, notes), reduce(operator.and_, notes)
        is_stock = bool(of_any & _STOCK)
        if of_any & ~of_all & _FIRST and not is_stock:  # then not all could run the call again
            is_stock = any(note & _FIRST and note & (_CUSTOM | _TRIES_LOSS) for note in notes)
            names = survey.custom_code() or survey.replaced_in_loss
            if is_stock and self.is_first and names:
                cause = survey.obstacle = f"{names} is new on only some of the ranks"
            elif not is_stock:
                survey.unread_in.add(self._kind)
        self.is_first, self.counts_late = bool(of_all & _FIRST), bool(of_any & COUNTS_LATE)
        if is_stock:
            self.stay_stock(cause if cause and of_all & _STOCK else self._of_any_rank(cause))
            return
        self.is_lazy, self.is_custom = True, bool(of_any & _CUSTOM)
        self.is_watched = self.is_custom or self.is_first
        if self.is_first and of_any & _TRIES_LOSS:
            self._try_loss()

    def meet(self, logits: Tensor | None) -> None:
        """A point that all ranks pass ahead of their next collective, with the logits to be used.

        A rank on which code has read them has left the model by an exception, and comes here too.
        """
        state, cause = _LAZY, None
        if self.is_lazy and logits is not None and not isinstance(logits, LazyLogits):
            maker = " or ".join(self._survey.in_layer or self._survey.after_layer) or "output_layer"
            state, cause = _REAL, f"{maker} does not pass on the product of ColumnParallelLinear"
        states = [state]
        if self.is_watched:
            if isinstance(logits, LazyLogits):
                require_intact(logits)
            if self.read is not None:
                state, cause = _READ, self.read
            states = self._of_each_rank(state)
        if not any(states):
            return
        cause = self._of_any_rank(cause) if len(states) > 1 else str(cause)
        if set(states) != {_REAL}:
            self.is_lazy = self.is_watched = False
            raise NeedsLogits(cause)
        self.stay_stock(cause)

    def stay_stock(self, cause: str) -> None:
        """For a cause that every rank has. Lazy logits that exist by now may still be read."""
        self.is_decided, self.is_lazy, self.may_fuse = True, False, False
        self.is_watched &= self.has_been_lazy
        self.cause = self.cause or cause
        self._head.reporter.stays_stock(self.cause, self._head.options.strict)

    def stay_stock_for_good(self, cause: str, can_rerun: bool) -> None:
        if not (can_rerun or self._head.options.strict):
            raise RuntimeError(
                f"megatron_xent: {cause}, unlike in its first call. Code that reads the logits in "
                "its first call keeps the head stock. Or call .materialize() on them, on every rank"
            ) from None
        self.stay_stock(cause)
        self.is_watched = False
        # Metrics that only evaluation computes need not cost training its fusion.
        if self._model.training:
            self._survey.obstacle = self.cause
        else:
            self._survey.obstacle_in_evaluation = self.cause

    def note_read(self, what: str) -> None:
        self.read = self.read or f"{self.suspects()} {what}"

    def suspects(self) -> str:
        """The code that has the logits at this point."""
        names = self._survey.in_layer if self.is_in_layer else self._survey.after_layer
        return " or ".join(names or self._survey.in_layer) or "code in the model"

    def end_first_call(self, may_keep: bool) -> None:
        """Logits that outlive it are given their values. A second run would keep them twice."""
        if any(made() is not None for made in self.made):
            gc.collect()
        kept = [logits for made in self.made if (logits := made()) is not None]
        kept = [logits for logits in kept if not awaits_its_loss(logits)]
        self.made.clear()
        count = len(kept) if all(map(can_swap, kept)) else -1
        if may_keep or not any(counts := self._of_each_rank(count)):
            if self.is_lazy and self.has_been_lazy:
                self._survey.unread_in.add(self._kind)
            return
        names = self._survey.custom_code() or self.suspects()
        cause = self._of_any_rank(f"{names} keeps the logits, or returns them" if kept else None)
        if len(set(counts)) > 1 or count < 0:  # forming them is a collective
            raise NeedsLogits(cause)
        self.stay_stock_for_good(cause, can_rerun=True)
        for logits in kept:
            torch.utils.swap_tensors(logits, logits.materialize())

    def _try_loss(self) -> None:
        survey, head = self._survey, self._head
        is_plain = loss_is_cross_entropy(self._model, head.width, head.group)
        if not all(self._of_each_rank(is_plain)):
            replaced = self._of_any_rank(survey.replaced_in_loss)
            survey.loss_obstacle = f"{replaced} changes Megatron's loss"
        survey.replaced_in_loss = None
        if survey.loss_obstacle and self._needs_loss:
            self.stay_stock(survey.loss_obstacle)

    def _of_each_rank(self, number: int) -> list[int]:
        """It waits for the GPU, so a CUDA graph's capture gets this rank's alone."""
        like = next(self._model.parameters())
        if self._head.ranks == 1 or is_capturing(like):
            return [number]
        own = torch.full((), int(number), device=like.device)
        return Shard.of(self._head.group, 1, None).stack(own).tolist()

    def _of_any_rank(self, cause: str | None) -> str:
        """This rank's cause, or else the first that another has."""
        causes: list[Any] = [cause] * self._head.ranks
        if len(causes) > 1:
            dist.all_gather_object(causes, cause, self._head.group)
        return cause or next(filter(None, causes))
