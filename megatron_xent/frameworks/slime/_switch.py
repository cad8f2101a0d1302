"""The switch of slime and of miles, which grew out of it.

Their hooks run too late to rebind the callback of the log-prob pass under way. But each pass and
each training step then asks for Megatron's schedule, so the switch sits around that.
"""

import copy
import dataclasses
import inspect
import pkgutil
import sys
import weakref
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from megatron_xent import LazyLogits
from megatron_xent.frameworks._environment import head_options, may_read_logits
from megatron_xent.mcore import leave_stock, patch_model, unpatch_model
from megatron_xent.patching import Host, is_from, unwrapped, wrap_once

SCORER, GET_SCHEDULE = "get_log_probs_and_entropy", "get_forward_backward_func"
_PASS_RESULTS = ("log_probs", "ref_log_probs")


@dataclasses.dataclass
class Switch:
    host: Host
    scorer_module: str  # where SCORER is defined
    losses_module: str  # where the losses call it
    fused_scorer: Callable  # SCORER for lazy logits and a mask, with every known version's keywords
    helpers: dict[str, Sequence[str]]  # what that calls, and with which keywords
    obstacle: Callable[[Namespace], str | None]

    def __post_init__(self) -> None:
        self._stock_scorer: Callable | None = None
        self._loss_mask: Tensor | None = None  # of the micro-batch under way
        self._has_run_a_pass: weakref.WeakSet[Module] = weakref.WeakSet()

    def turn_on(self, args: Namespace) -> None:
        self._args, self._options = args, head_options()
        if self._stock_scorer is not None:
            return
        steps = f"{self.host.name}.backends.megatron_utils.model"
        self._stock_scorer = self._check_version(steps)
        wrap_once(pkgutil.resolve_name(steps), GET_SCHEDULE, self._get_schedule)
        # The actor and the losses have imported it by name, and so may a custom loss.
        for module in list(sys.modules.values()):
            if inspect.getattr_static(module, SCORER, None) is self._stock_scorer:
                wrap_once(module, SCORER, self._score)

    def _check_version(self, steps: str) -> Callable:
        require = self.host.require
        require(f"{steps}:forward_only", takes=["f"], uses=[GET_SCHEDULE, "partial"])
        require(f"{steps}:train_one_step", uses=[GET_SCHEDULE, "partial", "loss_function"])
        loss = require(f"{steps}:loss_function", takes=["logits"], uses=["recompute_loss_function"])
        if _parameters(loss)[:2] != ["args", "batch"]:
            self.host.refuse(f"{steps}:loss_function to begin with args, batch")
        for name in ("policy_loss_function", "sft_loss_function"):
            require(f"{self.losses_module}:{name}", uses=[SCORER])
        for path, keywords in self.helpers.items():
            require(path, takes=keywords)
        # A parameter that is new to us may change the log-probs.
        path, known = f"{self.scorer_module}:{SCORER}", _parameters(self.fused_scorer)
        if not set(_parameters(scorer := require(path))) <= set(known):
            self.host.refuse(f"{path} to take no more than {', '.join(known)}")
        return scorer

    def _get_schedule(self, stock: Callable, *args: Any, **kwargs: Any) -> Callable:
        return partial(self._run_schedule, stock(*args, **kwargs))

    def _run_schedule(
        self,
        schedule: Callable,
        *,
        forward_step_func: Callable,
        model: Sequence[Module],
        **options: Any,
    ) -> Any:
        """Choose the head, then run one log-prob pass or training step."""
        if options["forward_only"]:
            self._has_run_a_pass.add(model[0])
        if getattr(model[0], "role", None) == "critic":
            leave_stock(model, "a critic has a value head")
        elif cause := self._obstacle(model[0], options["data_iterator"][0].rollout_data):
            leave_stock(unpatch_model(model), cause, self._options["strict"])
        else:
            patch_model(model, lazy_logits=True, announce=True, **self._options)
        run = partial(self._run_pass_callback, model) if options["forward_only"] else _run_loss

        def forward_step(*args: Any, **kwargs: Any) -> tuple[Any, Callable]:
            output, callback = forward_step_func(*args, **kwargs)
            return output, partial(run, callback) if isinstance(output, LazyLogits) else callback

        with model[-1].register_forward_pre_hook(self._note_loss_mask, with_kwargs=True):
            return schedule(forward_step_func=forward_step, model=model, **options)

    def _obstacle(self, chunk: Any, rollout: dict[str, Any]) -> str | None:
        """Why the head stays stock, in a rollout's log-prob passes and its loss alike.

        Only stock rounds 16-bit logits, so with two heads the on-policy ratio would not be 1.
        """
        if cause := self.obstacle(self._args):
            return cause
        if chunk.config.overlap_moe_expert_parallel_comm:
            return "the schedule plan of --overlap-moe-expert-parallel-comm detaches the logits"
        losses = pkgutil.resolve_name(self.losses_module)
        loss = getattr(losses, f"{self._args.loss_type}_function", None)
        if not (self._options["strict"] or is_from(self.host.name, loss)):
            return may_read_logits("a custom loss")
        # With another --opd-type, the teacher's log-probs come from a server.
        has_teacher = self._args.use_opd and self._args.opd_type == "megatron"
        had_passes = has_teacher or any(map(rollout.get, _PASS_RESULTS))
        if had_passes and chunk not in self._has_run_a_pass:
            return (
                "in the first rollout, since its log-prob passes ran before any hook: give "
                "--custom-megatron-before-log-prob-hook-path too"
            )
        return None

    def _note_loss_mask(self, chunk: Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """The model is given the micro-batch's mask, and SCORER is not."""
        self._loss_mask = kwargs.get("loss_mask")

    def _score(self, stock: Callable, logits: Tensor, **arguments: Any) -> Any:
        if isinstance(logits, LazyLogits):
            return self.fused_scorer(logits, self._loss_mask, **arguments)
        return stock(logits, **arguments)

    def _run_pass_callback(
        self,
        model: Sequence[Module],
        callback: partial,
        logits: LazyLogits,
        **options: Any,
    ) -> Any:
        if unwrapped(callback.func) is self._stock_scorer:
            return self.fused_scorer(logits, self._loss_mask, **callback.keywords, **options)
        if self._options["strict"]:
            return callback(logits, **options)
        leave_stock(model, may_read_logits("a custom callback of forward_only"))
        return callback(logits.materialize(), **options)


def _run_loss(loss: partial, logits: LazyLogits) -> Any:
    args, *others = loss.args
    if args.recompute_loss_function:  # which frees the softmax. Here the budget bounds what is kept
        args = copy.copy(args)
        args.recompute_loss_function = False
    return loss.func(args, *others, logits, **loss.keywords)


def _parameters(function: Callable) -> list[str]:
    return list(inspect.signature(function).parameters)
