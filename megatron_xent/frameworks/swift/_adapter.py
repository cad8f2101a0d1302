"""Fuses the heads of the models that one of ms-swift's Megatron trainers holds."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from megatron_xent import LazyLogits, token_stats
from megatron_xent.compat import score_around
from megatron_xent.frameworks._environment import head_options, may_read_logits, without_backward
from megatron_xent.frameworks._hosts import SWIFT
from megatron_xent.mcore import leave_stock, patch_model, unpatch_model
from megatron_xent.patching import is_from, wrap_once

_TRAINERS = "swift.megatron.trainers"
_CALLBACK = "default_flow"
_LOG_PROBS = "compute_logps_and_entropy_from_logits"
_MASKED = -100
# These give the model labels, and mask its losses wherever a label is -100. None is SFT.
_USE_TOKEN_LOSSES = (None, "dpo", "kto")


def register() -> None:
    """Join the callback that every trainer builds, so that there is no second flag to forget."""
    options = head_options()
    callbacks = SWIFT.require("swift.megatron.callbacks:megatron_callbacks_map")
    if _CALLBACK not in callbacks:
        SWIFT.refuse(f"a callback named {_CALLBACK}")
    trainer_class = f"{_TRAINERS}.base:BaseMegatronTrainer"
    SWIFT.require(f"{trainer_class}.__init__", uses=["prepare_model", "megatron_callbacks_map"])
    SWIFT.require(f"{trainer_class}.prepare_model", uses=["unwrapped_models"])
    stock_callback: Any = callbacks[_CALLBACK]

    class FusingCallback(stock_callback):
        def __init__(self, trainer: Any) -> None:
            super().__init__(trainer)
            if trainer.args.rlhf_type == "grpo":
                _fuse_log_probs(trainer)
            _choose_heads(trainer, options)

        def on_step_begin(self) -> None:
            super().on_step_begin()
            _choose_heads(self.trainer, options)  # a Ray worker assigns `forward_step` late

    callbacks[_CALLBACK] = FusingCallback


def _choose_heads(trainer: Any, options: dict[str, Any]) -> None:
    policy, task, method = trainer.unwrapped_models, trainer.args.task_type, trainer.args.rlhf_type
    strict, is_grpo = options["strict"], method == "grpo"
    if task != "causal_lm":
        return leave_stock(policy, f"task_type {task} has no loss over the vocabulary")
    if not is_grpo and method not in _USE_TOKEN_LOSSES:
        return leave_stock(policy, f"rlhf_type {method} reads the logits", strict)

    frozen = [] if method is None else _references(trainer)
    if is_grpo:
        frozen += _teachers(trainer, strict)
        if not (strict or is_from("swift", trainer.forward_step)):
            unpatch_model([*policy, *frozen])
            return leave_stock(policy, may_read_logits("a custom forward_step"))
    patch_model(policy, lazy_logits=is_grpo, announce=True, **options)
    for model in frozen:
        patch_model(model, lazy_logits=is_grpo, **without_backward(options))


def _references(trainer: Any) -> list[Any]:
    """Empty under LoRA, whose reference is the policy with another adapter or none."""
    context = f"{_TRAINERS}.rlhf_mixin:MegatronRLHFTrainer.null_ref_context"
    SWIFT.require(context, uses=["ref_models"])
    return list(trainer.ref_models)


def _teachers(trainer: Any, strict: bool) -> list[Any]:
    teachers = getattr(trainer, "teacher_models", None) or []
    if trainer.args.teacher_model and not teachers:  # a Ray worker loads its teacher later
        cause = "the teacher is not the trainer's, as under use_ray, so it alone forms logits"
        leave_stock(trainer.unwrapped_models, cause, strict)
    return list(teachers)


def _fuse_log_probs(trainer: Any) -> None:
    """GRPO's passes divide the logits by the temperature, and then all call one function."""
    home, grpo = f"{_TRAINERS}.vocab_parallel_utils", f"{_TRAINERS}.grpo_trainer"
    SWIFT.require(f"{_TRAINERS}.utils:compute_per_token_logps_fn", uses=[_LOG_PROBS])
    SWIFT.require(f"{grpo}:MegatronGRPOTrainer.forward_step", uses=[_LOG_PROBS])
    for module in (home, grpo):
        SWIFT.require(f"{module}:{_LOG_PROBS}", takes=["logits", "labels", "compute_entropy"])
    # Other code imports the function from its home, and may read any token's entropy.
    wrap_once(SWIFT.require(home), _LOG_PROBS, _log_probs)
    wrap_once(SWIFT.require(grpo), _LOG_PROBS, partial(_log_probs, caller=weakref.ref(trainer)))


def _log_probs(
    stock: Callable,
    logits: Tensor,
    labels: Tensor,
    compute_entropy: bool = False,
    *args: Any,
    caller: Callable[[], Any] = lambda: None,
    **kwargs: Any,
) -> tuple[Tensor | None, Tensor | None]:
    """Log-probs and entropy. Where a label is -100 the log-prob is 0, as swift's is.

    That token's entropy is skipped too if the caller is swift's own trainer, which masks it.
    """
    if not isinstance(logits, LazyLogits):
        return stock(logits, labels, compute_entropy, *args, **kwargs)
    score = partial(token_stats, logits, entropy=compute_entropy)
    readers = (getattr(caller(), name, None) for name in ("forward_step", "loss_func"))
    if compute_entropy and not all(is_from("swift", reader) for reader in readers):
        stats = score_around(labels == _MASKED, labels, score)
    else:
        stats = score(labels)
    return stats.log_prob, stats.entropy
