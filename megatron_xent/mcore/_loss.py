"""A patched model's loss: fused for lazy logits, and with the same options for real ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_xent import LazyLogits
from megatron_xent._engine.stream import Guess
from megatron_xent._inputs.logits import Logits
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._lazy.tensor import describe
from megatron_xent._losses.admission import admitted
from megatron_xent._torch_private import current_backward
from megatron_xent.mcore import _mtp
from megatron_xent.mcore._call import Call
from megatron_xent.mcore._head import CURRENT, HEAD
from megatron_xent.mcore._labels import (
    count_labels,
    drop_masked_outliers,
    token_losses,
)
from megatron_xent.mcore._obstacles import LOSS
from megatron_xent.mcore._options import first_of, mask_padding_of, with_first
from megatron_xent.mcore._reporter import replica_group
from megatron_xent.mcore._training import offline_distillation, stats


@torch.compiler.disable(reason="lazy logits, and a write to main_grad, can't be traced")
def compute_loss(
    stock: Callable, model: Any, /, labels: Tensor, logits: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Megatron's `compute_language_model_loss`, for [b, s] labels and [s, b, V] logits."""
    call = CURRENT.get()
    if call is None or call.model is not model:
        return _compute_loss_after_the_call(stock, model, labels, logits, args, kwargs)
    head, options, survey = call.head, call.options, call.survey
    if call.guard is not None:
        call.guard.stop()
    if call.wants_lazy:
        if not call.route.is_decided:
            call.route.decide()
        call.route.meet(logits)
    is_main = labels is call.labels
    terms = options.loss_terms(model.training) if options.has_terms else {}
    mask = call.loss_mask if is_main else None  # MTP keeps its own to itself
    logs = head.logs_stats and model.training and torch.is_grad_enabled()
    logs = logs and (is_main or not model.config.mtp_num_layers)
    obstacle = survey.loss_obstacle or survey.replaced_in_loss
    # Only a replacement of the method, which is an obstacle, has other arguments.
    return_argmax = not obstacle and bool(args[0] if args else kwargs.get("return_argmax"))

    if isinstance(logits, LazyLogits) and not obstacle:
        linear = admitted("logits", describe(logits))
        tokens = _count(call, linear, labels, mask)
        if head.announces:
            tokens = tokens._replace(on_plan=call.note_plan)
        finds_maxima = return_argmax or (_mtp.READS_ARGMAX and model.training and not is_main)
        if _mtp.shares_gemms(call):
            losses = _mtp.losses_with_kl(call, linear, tokens, **terms)
        else:
            losses = token_losses(
                linear,
                tokens,
                _guess(call, tokens, mask) if is_main else None,
                argmax=return_argmax or logs,
                shard_max=finds_maxima,
                **terms,
            )
        call.maxima = losses.shard_max and (logits, losses.shard_max)
        call.signal_backward_of(losses.loss if call.mtp_kl is None else call.mtp_kl)
    else:
        if isinstance(logits, LazyLogits):
            call.route.stay_stock(obstacle or "")
            logits = logits.materialize()
        logits = _masked_again(call, logits)
        is_ours = (terms or call.skips_linear_fusion) and not obstacle
        if is_ours or logs:
            dense = admitted("logits", head.dense(logits if is_ours else logits.detach()))
            tokens = _count(call, dense, labels, mask)
            losses = token_losses(dense, tokens, argmax=return_argmax or logs, **terms)
        if not is_ours:
            if logs:
                stats.STEP_STATS.add(losses, labels, mask, 0.0, replica_group(model))
            return stock(model, labels, logits, *args, **kwargs)

    if logs:
        stats.STEP_STATS.add(losses, labels, mask, options.z_loss, replica_group(model))
    # A copy even at batch size 1, or an in-place operation would bypass the hooks on it.
    loss = losses.loss.t().clone(memory_format=torch.contiguous_format)
    call.regularised = loss if terms else None
    return (loss, losses.argmax) if return_argmax else loss


def _compute_loss_after_the_call(
    stock: Callable, model: Any, labels: Tensor, logits: Tensor, args: tuple, kwargs: dict[str, Any]
) -> Any:
    head = vars(model)[HEAD]
    if model.output_layer is not head.layer:
        head.follow(model, model.output_layer)
    call = Call(model, head, {"labels": labels}, reaches_the_layer=False)
    # A checkpoint that repeats a call which stayed stock needs no second warning.
    if not isinstance(logits, LazyLogits) and (head.options.strict or not head.reporter.causes):
        call.route.stay_stock("the model computes its loss outside Megatron's own head")
    token = CURRENT.set(call)
    try:
        output = compute_loss(stock, model, labels, logits, *args, **kwargs)
    finally:
        CURRENT.reset(token)
    _require_terms(call, None)
    if call.regularised is not None and call.regularised.requires_grad:
        note = vars(head).update
        call.regularised.register_hook(lambda _: note(backward_with_terms=current_backward()))
    if call.plan is not None:
        call.announce(call.plan)
    return output


def _count(call: Call, logits: Logits, labels: Tensor, mask: Tensor | None) -> Tokens:
    early, config, is_main = call.early, call.model.config, labels is call.labels
    if early and (call.route.counts_late or not early.is_of(call.labels, call.loss_mask)):
        early = None
    if not is_main and config.mtp_num_layers:
        if not call.has_clean_labels:  # then they may be the inputs, with image ids
            labels = drop_masked_outliers(labels, torch.zeros_like(labels), call.head.real_size)
        if early:  # MTP rolls the labels after the decoder, so reading their count would wait
            early.tokens.checks.raise_if_flagged()
            return count_labels(logits, labels, config)._replace(may_wait=False)
    call.early = None  # its checks serve one loss
    if early and is_main and early.fits(logits):
        tokens = early.tokens
    else:
        if not (is_main and call.has_clean_labels):
            labels = drop_masked_outliers(labels, mask, call.head.real_size)
        if is_main and call.survey.is_student and offline_distillation.only_logs_the_label_loss():
            mask = torch.zeros_like(labels)  # so that it costs one GEMM, and keeps nothing
        tokens = count_labels(logits, labels, config, call.options.forecast(mask))
    # Now, since Megatron checks the loss before backward, and blames a NaN on the hardware.
    tokens.checks.raise_if_flagged()
    return tokens


def _guess(call: Call, tokens: Tokens, mask: Tensor | None) -> Guess | None:
    """That the loss is the masked sum; without a mask, that of all labels but negative ones."""
    head, config, weights = call.head, call.model.config, tokens.ones
    if call.options.backward_samples is not None:  # which never streams
        return None
    # A miss changes the last bits of later gradients, and a resumed run would not repeat it.
    if torch.are_deterministic_algorithms_enabled() or config.deterministic_mode:
        return None
    # Activation checkpointing repeats forward, which must not depend on a miss in between.
    if head.has_missed_a_guess or call.checkpoint is not None:
        return None
    if not tokens.may_wait or is_capturing(weights):  # a replay leaves out the host's check
        return None
    if mask is not None:  # a copy, since the caller may change the mask before backward
        weights = weights.new_empty(tokens.shape).copy_(mask.detach().t()).view(-1)
    return Guess(weights, lambda: vars(head).update(has_missed_a_guess=True))


def finish(call: Call, output: Any) -> Any:
    """Return the model's output, once it is sure that no option has been lost on the way."""
    head, options = call.head, call.options
    if call.labels is not None and not call.has_run_the_layer:
        cause = "the model is given `labels`, and does not call its output_layer"
        if options.changes_logits:
            raise RuntimeError(f"softcap and vocab_size cannot be applied: {cause}")
        if not head.reporter.causes or options.strict:
            call.route.stay_stock(cause)
    if call.labels is not None and not call.is_described:
        if options.has_terms:
            _require_terms(call, first_of(output))
    elif head.is_logits(result := first_of(output)):
        if not isinstance(result, LazyLogits):
            output = with_first(output, result := _masked_again(call, result))
        if options.loss_terms(call.model.training) and torch.is_grad_enabled():
            _refuse_training_without_terms(call, result)
    if call.plan is not None and call.route.is_lazy:
        call.announce(call.plan)
    return output


def _masked_again(call: Call, logits: Tensor) -> Tensor:
    """A model's own cap, after the layer, has brought the padding back to life."""
    if call.options.vocab_size is None or not call.survey.after_layer:
        return logits
    return mask_padding_of(logits, call.options.vocab_size, call.head.group_of(logits))


def _require_terms(call: Call, result: Any) -> None:
    """A model's own loss method may have them only if the model returns our losses as they are."""
    survey, terms = call.survey, call.options.loss_terms(call.model.training)
    if not terms or (call.regularised is not None and not survey.has_own_loss):
        return
    if offline_distillation.has_zero_loss(call.model):
        return
    if call.regularised is None or call.regularised is not result:
        cause = survey.loss_obstacle or (
            f"the loss is computed by an output_processor, or by the model's own {LOSS} or forward"
        )
        raise RuntimeError(f"{' and '.join(terms)} cannot be applied: {cause}")


def _refuse_training_without_terms(call: Call, logits: Tensor) -> None:
    """Real logits may only be looked at, so for them backward decides."""
    head, terms = call.head, " and ".join(call.options.loss_terms(training=True))
    message = (
        f"{terms} cannot be applied: the model is trained through its logits. "
        "Add that to your own loss, and leave the option out"
    )

    def refuse(gradient: Tensor) -> None:
        if head.backward_with_terms != current_backward():
            raise RuntimeError(message)

    if call.returns_lazy:
        raise RuntimeError(f"{message}; or if this call doesn't train, use torch.no_grad()")
    if logits.requires_grad:
        logits.register_hook(refuse)
