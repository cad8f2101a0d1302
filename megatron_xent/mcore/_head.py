"""What a patched model holds: its options, and two hooks that follow its output layer."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core.utils import get_pg_size
from torch import Tensor

from megatron_xent import DenseLogits, LazyLogits
from megatron_xent.mcore._deferred_dw import take_over_deferral
from megatron_xent.mcore._layer import FusedOutputLayer
from megatron_xent.mcore._obstacles import Survey, fingerprint, take_survey, width_of
from megatron_xent.mcore._options import HeadOptions, cap_and_mask, first_of, with_first
from megatron_xent.mcore._reporter import reporter_of
from megatron_xent.mcore._training.offline_distillation import is_student

HEAD = "_megatron_xent_head"  # the model's attribute
CURRENT: ContextVar[Any] = ContextVar("megatron_xent_call", default=None)  # the `Call` under way
DESCRIBED: ContextVar[Any] = ContextVar("megatron_xent_described", default=None)  # by model_logits
SCORED: ContextVar[Any] = ContextVar("megatron_xent_scored", default=None)  # a head, by train_rl.py
_MOST_SURVEYS = 64


class Head:
    """It refers to no model, so a copy of the model can share it. It holds no tensor."""

    def __init__(
        self, model: Any, asked: dict[str, Any], announce: bool, install: Callable[[Any], None]
    ) -> None:
        """`asked` holds the options that take the place of those a `FusedOutputLayer` has."""
        self.asked, self._install = (asked, announce), install
        if asked.get("softcap") and getattr(model.config, "use_mup", False):
            # The layer caps its output before the model scales it.
            asked = {**asked, "softcap": asked["softcap"] / model.config.mup_output_mult}
        self._overrides, self.options = asked, HeadOptions(**asked)
        self.reporter, self.group = reporter_of(model), model.pg_collection.tp
        self.ranks = get_pg_size(self.group)
        self.lazy_logits = self.logs_stats = self.has_missed_a_guess = False
        self._has_announced = False
        self.is_switched_on = self.reporter.announces_flush = announce  # as by the flag
        # The last backward that came through a loss of ours on logits which the model had returned.
        self.backward_with_terms = -1
        self.layer: Any = None
        self._hooks: list[Any] = []
        self._changed: list[tuple[Any, dict[str, Any]]] = []  # modules, and their old attributes
        self.follow(model, getattr(model, "output_layer", None))
        self.announces = announce or self.options.changes_backward
        self.lm_widths = {self.width}  # that are known to be an LM head's, however narrow

    def follow(self, model: Any, layer: Any) -> None:
        """Move the hooks to the current `output_layer`, which PEFT may have wrapped since."""
        while self._hooks:
            self._hooks.pop().remove()
        self.layer, self._vocab_size = layer, model.vocab_size
        # Over all ranks, with and without the padding.
        self.width = self.real_size = model.vocab_size if layer is None else width_of(model, layer)
        if layer is None:
            return
        if model.config.defer_embedding_wgrad_compute:
            self._changed += take_over_deferral(layer)
        if isinstance(layer, FusedOutputLayer):
            self.options = dataclasses.replace(layer._options, **self._overrides)
            self._changed.append((layer, layer._take_options(self.options, self.reporter)))
        self._hooks = [
            layer.register_forward_pre_hook(self._before_layer, with_kwargs=True),
            layer.register_forward_hook(self._after_layer, prepend=True, with_kwargs=True),
        ]

    def release(self, model: Any) -> None:
        self.follow(model, None)
        while self._changed:
            module, attributes = self._changed.pop()
            vars(module).update(attributes)

    def survey(self, model: Any, returns_lazy: bool) -> Survey:
        """What the model holds now. It is looked at closely only when something has changed."""
        surveys, state = self.reporter.surveys, (model, self.layer, self._hooks[1].id, returns_lazy)
        if (survey := surveys.get(fingerprint(*state))) is None:
            self._install(model)  # which may change the fingerprint
            if (key := fingerprint(*state)) not in surveys:
                if len(surveys) == _MOST_SURVEYS:
                    del surveys[next(iter(surveys))]
                surveys[key] = take_survey(model, self.layer, returns_lazy, is_student(self.layer))
            survey = surveys[key]
        self.width, self._vocab_size = survey.width, model.vocab_size
        self.real_size = self.options.vocab_size or self.width
        return survey

    def is_lm_head(self, columns: int) -> bool:
        """By the width of this rank's output. False for a value or classification head."""
        if columns * self.ranks >= self._vocab_size:
            return True
        return columns > 1 and not self.lm_widths.isdisjoint((columns, columns * self.ranks))

    def is_logits(self, output: Any) -> bool:
        if isinstance(output, LazyLogits):
            return True
        is_shaped = isinstance(output, Tensor) and output.dim() == 3
        return is_shaped and self.width in (output.shape[-1], output.shape[-1] * self.ranks)

    def group_of(self, logits: Tensor) -> Any:
        """The group over which real logits are split. Gathered ones have none."""
        return None if logits.shape[-1] == self.width else self.group

    def dense(self, logits: Tensor, temperature: float | Tensor = 1.0) -> DenseLogits:
        """Real logits of this head, for the core's losses."""
        size, group = self.options.vocab_size, self.group_of(logits)
        return DenseLogits(logits, temperature=temperature, vocab_size=size, group=group)

    def announce(self, plan: str, has_backward: bool) -> None:
        """Print the first call's plan. With FP8 or samples, print the first backward's too."""
        if self.announces and (has_backward or not self._has_announced):
            self.announces = self.options.changes_backward and not has_backward
            self._has_announced = True
            self.reporter.say(f"the LM head is fused: {plan}")

    @torch.compiler.disable(reason="the head runs eagerly")
    def _before_layer(self, layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = CURRENT.get()
        return call.before_layer(args, kwargs) if call and call.head is self else None

    @torch.compiler.disable(reason="the head runs eagerly")
    def _after_layer(self, layer: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        """Applies softcap and vocab_size, in a direct call of the layer too."""
        call = CURRENT.get()
        if call is not None and call.head is not self:
            if call.head.layer is layer:  # two models share it
                return None
            call = None
        logits = first_of(output)
        makes_losses = kwargs.get("labels") is not None and isinstance(output, Tensor)
        if call is not None:
            call.after_layer(None if makes_losses or not isinstance(logits, Tensor) else logits)
        if makes_losses and any(isinstance(part, FusedOutputLayer) for part in layer.modules()):
            if call is not None:
                call.regularised = output
            return None
        if not (self.options.changes_logits and isinstance(logits, Tensor)):
            return None
        if makes_losses:
            kind = type(layer).__name__
            raise RuntimeError(f"softcap and vocab_size cannot be applied: {kind} returns losses")
        if not self.is_lm_head(logits.shape[-1]):
            return None
        guard = call and call.guard
        if guard:
            guard.stop()
        logits = cap_and_mask(logits, self.options, self.group_of(logits))
        if guard:
            guard.start()
        return with_first(output, logits)
