"""The fused LM head in Megatron-Bridge: `pretrain(config, step, callbacks=[FusedLMHead()])`."""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Linear, Module

from megatron_xent.frameworks._environment import head_options
from megatron_xent.frameworks._hooks import Framework
from megatron_xent.frameworks._modelopt import distillation_model_in, fuse_distillation
from megatron_xent.mcore._labels import attach_loss_mask
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patch import language_models
from megatron_xent.mcore._switch import leave_stock, switch_on

__all__ = ["FusedLMHead"]

_BRIDGE = Framework("Megatron-Bridge", "0.6.2 and 0.8.0")
_TRAINING = "megatron.bridge.training"
_Callback: Any = _BRIDGE.require(f"{_TRAINING}.callbacks:Callback")
# Not in the callback, which a launcher may pickle.
_fused_with: weakref.WeakKeyDictionary[Module, object] = weakref.WeakKeyDictionary()


class FusedLMHead(_Callback):
    """A callback for `pretrain`, `finetune` and `distill`, with the options of `patch_model`.

    MEGATRON_XENT_BUDGET_MB and MEGATRON_XENT_STRICT give the defaults of `memory_budget` and
    `strict`. It changes neither the configuration nor the checkpoints.
    """

    def __init__(self, **options: Any) -> None:
        self._options = {**head_options(), **options}
        self._asked = HeadOptions(**self._options)
        for event in ("on_train_start", "on_eval_start", "on_test_start"):
            _BRIDGE.require(f"{_TRAINING}.callbacks:Callback.{event}", takes=["context"])
        for loop in ("train:train", "eval:evaluate"):
            _BRIDGE.require(f"{_TRAINING}.{loop}", takes=["callback_manager"], uses=["fire"])
        _step_without_mask()  # for its checks

    def on_train_start(self, context: Any) -> None:
        """By now PEFT and ModelOpt have made their changes to the model."""
        if _fused_with.get(context.model[0]) is self:
            return
        terms = self._asked.loss_terms(training=True)
        is_dpo = getattr(context.state.cfg, "dpo", None) is not None
        if terms and is_dpo:
            raise ValueError(
                f"megatron_xent: {' and '.join(terms)} cannot be used with DPO, which takes each "
                "token's loss for -log p"
            )
        for chunk in context.model:
            self._fuse(chunk)
        step, name = (
            (_dpo_step(), "get_dpo_batch") if is_dpo else (_step_without_mask(), "get_batch")
        )
        if step is not None and not isinstance(
            get_batch := getattr(step, name), _AttachingLossMask
        ):
            setattr(step, name, _AttachingLossMask(get_batch))
        _fused_with[context.model[0]] = self

    # With `validation.skip_train`, these are the first events.
    on_eval_start = on_test_start = on_train_start

    def _fuse(self, chunk: Module) -> None:
        if (student := distillation_model_in(chunk)) is not None:
            return fuse_distillation(student, self._options)
        for model in language_models(chunk):
            if isinstance(layer := getattr(model, "output_layer", None), Linear):
                leave_stock(model, f"{type(layer).__name__} is a value or classification head")
            else:
                switch_on(model, **self._options)


def _step_without_mask() -> Any:
    """The module of the GPT step, in the releases where that gives the model no `loss_mask`."""
    release = re.findall(r"\d+", _BRIDGE.require("megatron.bridge:__version__"))
    if tuple(map(int, release[:2])) >= (0, 8):
        return None
    _BRIDGE.require(f"{_TRAINING}.gpt_step:_forward_step_common", uses=["get_batch"])
    return _BRIDGE.require(f"{_TRAINING}.gpt_step")


def _dpo_step() -> Any:
    """It gives the model no `loss_mask` in any release."""
    _BRIDGE.require(f"{_TRAINING}.dpo_step:forward_step", uses=["get_dpo_batch"])
    return _BRIDGE.require(f"{_TRAINING}.dpo_step")


class _AttachingLossMask:
    """Passing the mask to the model instead would change the loss of its MTP heads."""

    def __init__(self, get_batch: Callable) -> None:
        self._get_batch = get_batch
        functools.update_wrapper(self, get_batch)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._get_batch(*args, **kwargs)
        is_named = isinstance(batch, dict)
        labels, loss_mask = (batch["labels"], batch["loss_mask"]) if is_named else batch[1:3]
        if labels is not None:
            attach_loss_mask(labels, loss_mask)
        return batch
