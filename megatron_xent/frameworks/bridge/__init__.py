"""The fused LM head in Megatron-Bridge: `pretrain(config, step, callbacks=[FusedLMHead()])`."""

import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from megatron_xent import LazyLogits
from megatron_xent.frameworks._environment import head_options, without_backward
from megatron_xent.frameworks._hosts import BRIDGE
from megatron_xent.frameworks.bridge._modelopt import distillation_model_in, fuse_distillation
from megatron_xent.mcore import HeadOptions, attach_loss_mask, leave_stock, patch_model
from megatron_xent.patching import wrap_once

__all__ = ["FusedLMHead"]

_TRAINING = "megatron.bridge.training"
_Callback: Any = BRIDGE.require(f"{_TRAINING}.callbacks:Callback")
# Not in the callback, which a launcher may pickle.
_fused_with: weakref.WeakKeyDictionary[Module, object] = weakref.WeakKeyDictionary()
_in_evaluation: weakref.WeakSet[Module] = weakref.WeakSet()


class FusedLMHead(_Callback):
    """A callback for `pretrain`, `finetune` and `distill`, with the options of `patch_model`.

    MEGATRON_XENT_BUDGET_MB, _STRICT, _BACKWARD_SAMPLES and _FP8_BACKWARD give the defaults. It
    changes neither the configuration nor the checkpoints.
    """

    def __init__(self, **options: Any) -> None:
        defaults = head_options()
        if options.get("backward_samples") or options.get("fp8_backward"):
            defaults = without_backward(defaults)  # the two exclude each other, and a keyword wins
        self._options = {**defaults, **options}
        self._terms = HeadOptions(**self._options).loss_terms(training=True)
        for event in ("on_train_start", "on_eval_start", "on_test_start"):
            BRIDGE.require(f"{_TRAINING}.callbacks:Callback.{event}", takes=["context"])
        for loop in ("train:train", "eval:evaluate"):
            BRIDGE.require(f"{_TRAINING}.{loop}", takes=["callback_manager"], uses=["fire"])
        if not _gpt_step_passes_mask():
            BRIDGE.require(f"{_TRAINING}.gpt_step:_forward_step_common", uses=["get_batch"])

    def on_train_start(self, context: Any) -> None:
        """Fuse the head. By now PEFT and ModelOpt have made their changes to the model."""
        if _fused_with.get(context.model[0]) is self:
            return
        if getattr(context.state.cfg, "dpo", None) is not None:
            if self._terms:
                raise ValueError(
                    f"megatron_xent: {' and '.join(self._terms)} cannot be used with DPO, which "
                    "takes each token's loss for -log p"
                )
            BRIDGE.require(f"{_TRAINING}.dpo_step:forward_step", uses=["get_dpo_batch"])
            wrap_once(BRIDGE.require(f"{_TRAINING}.dpo_step"), "get_dpo_batch", _get_batch)
        elif not _gpt_step_passes_mask():
            wrap_once(BRIDGE.require(f"{_TRAINING}.gpt_step"), "get_batch", _get_batch)
        for chunk in context.model:
            if (student := distillation_model_in(chunk)) is not None:
                fuse_distillation(student, self._options)
                chunk.register_forward_hook(partial(_real_output, student, self._options["strict"]))
            else:
                patch_model(chunk, announce=True, **self._options)
        _fused_with[context.model[0]] = self

    # With `validation.skip_train`, these are the first events.
    on_eval_start = on_test_start = on_train_start

    def on_eval_step_start(self, context: Any) -> None:
        _in_evaluation.update(context.model)

    def on_eval_step_end(self, context: Any) -> None:
        _in_evaluation.difference_update(context.model)

    on_test_step_start, on_test_step_end = on_eval_step_start, on_eval_step_end


def _real_output(student: Any, strict: bool, chunk: Module, args: tuple, output: Any) -> Any:
    """Only ModelOpt's loss asks for lazy logits. A call without labels still returns real ones."""
    if not isinstance(output, LazyLogits):
        return None
    # A call outside the trainer's steps may be inference, which strict lets through.
    is_for_a_loss = student.training or torch.is_grad_enabled() or chunk in _in_evaluation
    with student.hide_teacher_model():
        leave_stock(student, "the student is called without `labels`", strict and is_for_a_loss)
    return output.materialize()


def _gpt_step_passes_mask() -> bool:
    release = re.findall(r"\d+", BRIDGE.require("megatron.bridge:__version__"))
    return tuple(map(int, release[:2])) >= (0, 8)


def _get_batch(stock: Callable, *args: Any, **kwargs: Any) -> Any:
    """Give the loss mask to the head alone. Passing it to the model would change MTP's loss."""
    batch = stock(*args, **kwargs)
    labels, mask = (batch["labels"], batch["loss_mask"]) if isinstance(batch, dict) else batch[1:3]
    if labels is not None:
        attach_loss_mask(labels, mask)
    return batch
