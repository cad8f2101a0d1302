"""The switch of slime and of miles, which grew out of it.

Their hooks run too late to rebind the callback of the log-prob pass under way. But each pass and
each training step then asks for Megatron's schedule, so the switch sits around that.
"""

import dataclasses
import inspect
import pkgutil
import sys
import weakref
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from megatron_xent.frameworks._environment import head_options
from megatron_xent.frameworks._hooks import Framework
from megatron_xent.mcore import unpatch_model
from megatron_xent.mcore._lazy import formed, is_lazy
from megatron_xent.mcore._override import assigned
from megatron_xent.mcore._patch import language_models
from megatron_xent.mcore._switch import leave_stock, switch_on

SCORER, GET_SCHEDULE = "get_log_probs_and_entropy", "get_forward_backward_func"
_PASS_RESULTS = ("log_probs", "ref_log_probs")


@dataclasses.dataclass
class _History:
    """Of one model. Stock rounds 16-bit logits and the fused head does not, so an on-policy ratio
    is 1 only if a rollout's log-prob passes and its loss take the same head."""

    has_run_a_pass: bool = False
    loss_reads_logits: bool = False


@dataclasses.dataclass
class Switch:
    framework: Framework
    scorer_module: str  # where SCORER is defined
    losses_module: str  # where the losses call it
    fused_scorer: Callable  # SCORER for lazy logits and a mask, with every known version's keywords
    helpers: dict[str, Sequence[str]]  # what that calls, and with which keywords
    obstacle: Callable[[Namespace], str | None]

    def __post_init__(self) -> None:
        self._is_installed = False
        self._loss_mask: Tensor | None = None
        self._histories: weakref.WeakKeyDictionary[Module, _History] = weakref.WeakKeyDictionary()

    def turn_on(self, args: Namespace) -> None:
        self._args, self._options = args, head_options()
        if not self._is_installed:
            self._install()
            self._is_installed = True

    def _install(self) -> None:
        steps_module = f"{self.framework.name}.backends.megatron_utils.model"
        stock_scorer = self._stock_scorer = self._check_version(steps_module)
        steps = pkgutil.resolve_name(steps_module)
        get_schedule = getattr(steps, GET_SCHEDULE)

        @wraps(stock_scorer)
        def scorer(logits: Tensor, **arguments: Any) -> Any:
            if is_lazy(logits):
                return self.fused_scorer(logits, self._loss_mask, **arguments)
            return stock_scorer(logits, **arguments)

        @wraps(get_schedule)
        def get_fusing_schedule(*args: Any, **kwargs: Any) -> Callable:
            return partial(self._run_schedule, get_schedule(*args, **kwargs))

        self._scorer: Callable = scorer
        setattr(steps, GET_SCHEDULE, get_fusing_schedule)
        # The actor and the losses have imported it by name, and so may a custom loss.
        for module in list(sys.modules.values()):
            if inspect.getattr_static(module, SCORER, None) is stock_scorer:
                setattr(module, SCORER, scorer)

    def _check_version(self, steps: str) -> Callable:
        require = self.framework.require
        require(f"{steps}:forward_only", takes=["f"], uses=[GET_SCHEDULE, "partial"])
        require(f"{steps}:train_one_step", uses=[GET_SCHEDULE, "partial", "loss_function"])
        loss = require(f"{steps}:loss_function", takes=["logits"], uses=["recompute_loss_function"])
        if _parameters(loss)[:2] != ["args", "batch"]:
            self.framework.refuse(f"{steps}:loss_function to begin with args, batch")
        for name in ("policy_loss_function", "sft_loss_function"):
            require(f"{self.losses_module}:{name}", uses=[SCORER])
        for path, keywords in self.helpers.items():
            require(path, takes=keywords)
        # A parameter that is new to us may change the log-probs.
        path, known = f"{self.scorer_module}:{SCORER}", _parameters(self.fused_scorer)
        if not set(_parameters(scorer := require(path))) <= set(known):
            self.framework.refuse(f"{path} to take no more than {', '.join(known)}")
        return scorer

    def _run_schedule(
        self,
        schedule: Callable,
        *,
        forward_step_func: Callable,
        model: Sequence[Module],
        forward_only: bool,
        **options: Any,
    ) -> Any:
        history = self._histories.setdefault(model[0], _History())
        history.has_run_a_pass |= forward_only
        self._choose_head(model, history, forward_only)
        run_callback = self._score if forward_only else partial(self._compute_loss, history)

        def forward_step(*args: Any, **kwargs: Any) -> tuple[Any, Callable]:
            output, callback = forward_step_func(*args, **kwargs)
            return output, partial(run_callback, callback) if is_lazy(output) else callback

        with model[-1].register_forward_pre_hook(self._note_loss_mask, with_kwargs=True):
            return schedule(
                forward_step_func=forward_step, model=model, forward_only=forward_only, **options
            )

    def _note_loss_mask(self, chunk: Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """The model is given the micro-batch's mask, and SCORER is not."""
        self._loss_mask = kwargs.get("loss_mask")

    def _choose_head(self, model: Sequence[Module], history: _History, is_pass: bool) -> None:
        args = self._args
        if args.loss_type == "custom_loss":  # which may read the logits on one rank, for a log
            history.loss_reads_logits = _on_any_tensor_rank(history.loss_reads_logits, model[0])
        if getattr(model[0], "role", None) == "critic":
            leave_stock(model, "a critic has a value head")
        elif cause := self.obstacle(args) or _shared_obstacle(args, model[0].config):
            leave_stock(model, cause, self._options["strict"])
        elif not history.loss_reads_logits:
            switch_on(model, lazy_logits=True, **self._options)
        elif is_pass:  # of the next rollout. The warning came when the loss read them
            unpatch_model(model)

    def _score(self, callback: partial, logits: Tensor, **options: Any) -> Any:
        function = self._scorer if callback.func is self._stock_scorer else callback.func
        return function(*callback.args, logits, **callback.keywords, **options)

    def _compute_loss(self, history: _History, loss: partial, logits: Tensor) -> Any:
        args, batch = loss.args[:2]
        if not history.has_run_a_pass and any(map(batch.get, _PASS_RESULTS)):
            cause = (
                "in the first rollout, since its log-prob passes ran before any hook: give "
                "--custom-megatron-before-log-prob-hook-path too"
            )
            return loss(formed(logits, cause))
        # That option frees the softmax until backward. Here the budget bounds what is kept.
        with assigned(args, "recompute_loss_function", False):
            result = loss(logits)
        history.loss_reads_logits |= not is_lazy(logits)
        return result


def _shared_obstacle(args: Namespace, config: Any) -> str | None:
    if config.overlap_moe_expert_parallel_comm:
        return "the schedule plan of --overlap-moe-expert-parallel-comm detaches the logits"
    if args.loss_type == "custom_loss" and args.recompute_loss_function:
        return "a custom loss may read the logits again under --recompute-loss-function"
    return None


def _on_any_tensor_rank(holds: bool, chunk: Module) -> bool:
    votes = torch.tensor(int(holds), device=next(chunk.parameters()).device)
    for model in language_models(chunk)[:1]:
        dist.all_reduce(votes, group=model.pg_collection.tp)
    return bool(votes)


def _parameters(function: Callable) -> list[str]:
    return list(inspect.signature(function).parameters)
