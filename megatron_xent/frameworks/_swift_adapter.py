"""Fuses the heads of the models that one of ms-swift's Megatron trainers holds."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_xent.compat._labels import score_around
from megatron_xent.frameworks._environment import head_options
from megatron_xent.frameworks._hooks import Framework, is_from
from megatron_xent.mcore._lazy import is_lazy, lazy_stats
from megatron_xent.mcore._switch import leave_stock, switch_on

SWIFT = Framework("ms-swift", "4.6.0, on mcore-bridge 1.6.5 and 1.8.0")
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
            _fuse(trainer, options)

    callbacks[_CALLBACK] = FusingCallback


def _fuse(trainer: Any, options: dict[str, Any]) -> None:
    policy, task, method = trainer.unwrapped_models, trainer.args.task_type, trainer.args.rlhf_type
    if task != "causal_lm":
        return leave_stock(policy, f"task_type {task} has no loss over the vocabulary")
    if method not in (*_USE_TOKEN_LOSSES, "grpo"):
        return leave_stock(policy, f"rlhf_type {method} reads the logits", options["strict"])

    frozen = [] if method is None else _references(trainer)
    if method == "grpo":
        frozen += _teachers(trainer, options["strict"])
        _fuse_log_probs(trainer)
    switch_on(policy, lazy_logits=method == "grpo", **options)
    for model in frozen:
        switch_on(model, lazy_logits=method == "grpo", announces=False, **options)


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
    stock = {
        module: SWIFT.require(
            f"{module}:{_LOG_PROBS}", takes=["logits", "labels", "compute_entropy"]
        )
        for module in (home, grpo)
    }
    for module, function in stock.items():
        # Other code imports the function from its home, and may read any token's entropy.
        caller = weakref.ref(trainer) if module == grpo else lambda: None
        setattr(SWIFT.require(module), _LOG_PROBS, _LogProbs(function, caller))


class _LogProbs:
    """Where a label is -100 the log-prob is 0, as swift's is. Its entropy is skipped too if the
    caller is swift's own trainer, which masks it before any use."""

    def __init__(self, stock: Callable, caller: Callable[[], Any]) -> None:
        stock = stock._stock if isinstance(stock, _LogProbs) else stock
        functools.update_wrapper(self, stock)
        self._stock: Callable = stock
        self._caller = caller

    def __call__(
        self, logits: Tensor, labels: Tensor, compute_entropy: bool = False, *args: Any, **kw: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        if not is_lazy(logits):
            return self._stock(logits, labels, compute_entropy, *args, **kw)
        score = functools.partial(lazy_stats, logits, entropy=compute_entropy)
        readers = (getattr(self._caller(), name, None) for name in ("forward_step", "loss_func"))
        if compute_entropy and not all(is_from("swift", reader) for reader in readers):
            stats = score_around(labels == _MASKED, labels, score)
        else:
            stats = score(labels)
        return stats.log_prob, stats.entropy
