"""The head under Megatron's other trainers: their own functions, on a stock and a patched model."""

import contextlib
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megatron_xent._self_check.timing import Step
from scripts.benchmark.contender import SAMPLES, Contender
from scripts.benchmark.inputs import Inputs, Shape
from scripts.benchmark.megatron_head import last_stage

TOP_K = 64
WITH_TE = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
Options = dict[str, Any] | None  # of `patch_model`; None is stock


def train_rl(shape: Shape) -> list[Contender]:
    """train_rl.py's get_logprobs, with and without backward. Needs a checkout on PYTHONPATH."""
    inputs = Inputs.random(shape)
    return [
        Contender("floor", inputs.floor),
        *_heads("training", partial(_log_probs, inputs, True), sampled=True),
        *_heads("old policy", partial(_log_probs, inputs, False)),
    ]


def mtp_kl(shape: Shape) -> list[Contender]:
    """The main head and one MTP head with its KL, at a temperature of 2: seven GEMMs at least."""
    inputs = Inputs.random(shape)
    return [
        Contender("floor", inputs.floor),
        *_heads("step", partial(_mtp_step, inputs), sampled=True, with_te=True),
    ]


def offline(shape: Shape) -> list[Contender]:
    """Offline distillation of a top 64: a frozen teacher, and students with two loss_alphas."""
    inputs = Inputs.random(shape)
    return [
        Contender("floor", inputs.floor),
        *_heads("teacher", partial(_teacher, inputs)),
        *_heads("student", partial(_student, inputs, 1.0), sampled=True),
        *_heads("student with labels", partial(_student, inputs, 0.9)),
    ]


def _heads(
    name: str, build: Callable[..., Step], sampled: bool = False, with_te: bool = False
) -> list[Contender]:
    rows = [Contender(f"stock {name}", partial(build, None), is_peer=True)]
    if with_te:
        rows.append(Contender(f"TE {name}", partial(build, None, **WITH_TE), is_peer=True))
    rows.append(Contender(f"{name} in Megatron", partial(build, {})))
    if sampled:
        options = {"backward_samples": SAMPLES}
        rows.append(Contender(f"sampled {name} in Megatron", partial(build, options)))
    return rows


def _model(inputs: Inputs, hidden: Tensor, options: Options, **config: Any) -> Any:
    """Its decoder returns `hidden`."""
    from megatron_xent.mcore import patch_model

    model = last_stage(inputs, **config)
    model.decoder.forward = lambda *args, **kwargs: hidden[:, None]
    return model if options is None else patch_model(model, strict=True, **options)


def _backward(loss: Tensor, model: Any, hidden: Tensor) -> Tensor | None:
    """With what Megatron's DDP does for the weight. Returns the hidden states' gradient."""
    weight = model.output_layer.weight
    weight.grad_added_to_main_grad = False
    loss.backward()
    if not weight.grad_added_to_main_grad:
        weight.main_grad.add_(weight.grad)
    gradient, hidden.grad, weight.grad = hidden.grad, None, None
    return gradient


def _log_probs(inputs: Inputs, trains: bool, options: Options) -> Step:
    from megatron.core.transformer.module import Float16Module
    from megatron.rl import rl_utils

    # In place of a whole run's arguments and timers.
    rl_utils.get_args = lambda: SimpleNamespace(fp16=False, bf16=True)
    rl_utils.get_nvtx_range = lambda: lambda *args, **kwargs: contextlib.nullcontext()
    model, tokens = _model(inputs, inputs.hidden, options), inputs.labels[None]
    wrapped, advantages = Float16Module(model.config, model), tokens[:, 1:].cos()

    def step() -> object:
        log_probs = rl_utils.get_logprobs(wrapped, tokens, None, no_grad=not trains)
        if not trains:
            return log_probs
        return _backward((log_probs * advantages).mean(), model, inputs.hidden)

    return step


def _mtp_step(inputs: Inputs, options: Options, **config: Any) -> Step:
    main = inputs.hidden.detach()
    hidden = torch.cat([main, (main.roll(-1, 0) + main.flip(0)) / 2**0.5]).requires_grad_()
    model, labels = _model(inputs, hidden, options, **config), inputs.labels[None]
    # Only now, so that the model builds no MTP layer.
    vars(model.config).update(mtp_num_layers=1, mtp_kl_loss_weight=1, mtp_kd_logit_temperature=2)
    mask = torch.ones_like(labels, dtype=torch.float32)

    def step() -> object:
        losses = model(labels, None, None, labels=labels, loss_mask=mask)
        return _backward(losses.mean(), model, hidden)

    return step


def _teacher(inputs: Inputs, options: Options) -> Step:
    from megatron.training.distillation import logits_saver

    model, labels = _model(inputs, inputs.hidden, options), inputs.labels[None]
    saver, rows = object.__new__(logits_saver.LogitsSaverHooks), []  # without its files
    logits_saver._ACTIVE_LOGITS_SAVER = saver
    vars(saver).update(k=TOP_K, p=None, tp_rank=0, tp_size=1, _save_dtype=torch.float16)
    vars(saver).update(_loss_overrides=[])
    saver._override_language_model_loss(model)
    model.output_layer.register_forward_hook(
        lambda layer, args, output: rows.append(saver._process_single_microbatch(output[0]))
    )

    @torch.no_grad()
    def step() -> object:
        model(labels, None, None, labels=labels)
        return rows.pop()

    return step


def _student(inputs: Inputs, alpha: float, options: Options) -> Step:
    from megatron.training import global_vars
    from megatron.training.distillation import cached_logits_loss as module

    values, ids = _teacher(Inputs(0.5 * inputs.hidden.detach(), inputs.weight, inputs.labels), {})()
    model, labels = _model(inputs, inputs.hidden, options), inputs.labels[None]
    capture, loss = module.StudentLogitsCapture(), module.LossFuncCallable("", kd_loss_alpha=alpha)
    capture.attach_hooks(model)
    loss.kd_func = lambda logits: module.topk_kl_div(logits, values, ids, 1, 0, None, True)
    mask = torch.ones_like(labels, dtype=torch.float32)

    def step() -> object:
        # Each contender has its own of these.
        module._ACTIVE_STUDENT_LOGITS_CAPTURE = capture
        global_vars._GLOBAL_ARGS = SimpleNamespace(logits_load_loss_alpha=alpha)
        total, count, _ = loss(
            mask, model(labels, None, None, labels=labels, loss_mask=mask), model
        )
        return _backward(total / count, model, inputs.hidden)

    return step
