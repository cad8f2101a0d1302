"""What multi-token prediction does with logits beside its cross-entropy.

With `mtp_kl_loss_weight`, Megatron makes the main head's logits, and then for each MTP head:

1. rolls them by one token, to be that head's teacher. Lazy logits roll their hidden states.
2. takes the head's cross-entropy. Its GEMMs give the KL too, and the gradient of their sum.
3. takes the KL, which is ready by then. A head without step 2 computes it here.
4. counts how often the head's argmax is right.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from megatron.core.transformer import multi_token_prediction
from torch import Tensor

from megatron_xent import LazyLogits
from megatron_xent._engine.saved import without_selective_checkpointing
from megatron_xent._inputs.logits import Logits, shard_of
from megatron_xent._inputs.tokens import Tokens, count_tokens
from megatron_xent._lazy.source import Source
from megatron_xent._lazy.tensor import describe, lazy_logits
from megatron_xent._losses.admission import admitted
from megatron_xent._losses.distillation import run_with_hard_labels
from megatron_xent.kernels.tables import Wanted
from megatron_xent.mcore._head import CURRENT
from megatron_xent.mcore._labels import TokenLosses
from megatron_xent.mcore._obstacles import MEGATRON, is_ours
from megatron_xent.patching import wrap_once

# From 0.19 on, MTP logs how often each head's argmax is right.
READS_ARGMAX = hasattr(multi_token_prediction, "_compute_mtp_acceptance_counts")
_PROCESS = "process_mtp_loss"


def install(config: Any) -> None:
    if READS_ARGMAX:
        wrap_once(multi_token_prediction, "_compute_mtp_acceptance_counts", _acceptance_counts)
    if hasattr(config, "mtp_kl_loss_weight"):  # from 0.21 on
        for name, wrapper in _KL_STEPS.items():
            MEGATRON.require(f"{multi_token_prediction.__name__}:{name}")
            wrap_once(multi_token_prediction, name, wrapper)


def shares_gemms(call: Any) -> bool:
    """Whether this head's cross-entropy can take its KL along.

    Their gradients are summed in forward, so the weights must be known: only Megatron's own code
    may stand between the two losses and backward.
    """
    config = call.model.config
    if call.mtp_teacher is None or call.route.is_custom or config.mtp_kd_loss_scale == 0:
        return False
    modules = (sys.modules.get(kind.__module__) for kind in type(call.model).__mro__)
    return all(is_ours(getattr(it, _PROCESS)) for it in modules if hasattr(it, _PROCESS))


def losses_with_kl(call: Any, logits: Logits, tokens: Tokens, **terms: float) -> TokenLosses:
    """Step 2. The cross-entropy is detached, since the KL of step 3 carries its gradient too."""
    config = call.model.config
    temperature = config.mtp_kd_logit_temperature
    kl_weight = config.mtp_kl_loss_weight * _scale(temperature, config.mtp_kd_loss_scale)
    weight = config.mtp_ce_loss_weight / kl_weight
    teacher = describe(call.mtp_teacher)
    call.mtp_kl, losses = _distil(logits, teacher, temperature, tokens, weight, **terms)
    return losses


def _log_normalizer(stock: Callable, logits: Tensor, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """None, which Megatron's KL accepts too, if the kernels will find it themselves."""
    _meet(logits)
    return None if isinstance(logits, LazyLogits) else stock(logits, *args, **kwargs)


def _roll_teacher(stock: Callable, logits: Tensor | None, /, *args: Any) -> Tensor | None:
    if not isinstance(logits, LazyLogits):
        return None if logits is None else stock(logits, *args)
    linear, call = describe(logits), CURRENT.get()
    hidden = linear.hidden
    if linear.sequence_parallel:
        hidden = shard_of(linear).start_gather(hidden)()
    # A token that is rolled in is masked, so it does no harm that a bias makes its logits nonzero.
    hidden = stock(hidden, *args)
    linear = dataclasses.replace(
        linear, hidden=hidden, sequence_parallel=False, _stamp=None, _stamped=None
    )
    call.mtp_teacher = lazy_logits(Source(linear, call), logits.dtype)
    return call.mtp_teacher


def _kl_divergence(
    stock: Callable,
    /,
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float = 1.0,
    tp_group: Any = None,
    teacher_log_normalizer: Tensor | None = None,
    loss_scale: float | None = None,
) -> Tensor:
    pair = student_logits, teacher_logits
    if not any(isinstance(logits, LazyLogits) for logits in pair):
        _meet(None)
        return stock(*pair, temperature, tp_group, teacher_log_normalizer, loss_scale)
    call = CURRENT.get()
    kl, maxima = call.mtp_kl, call.maxima and call.maxima[1]
    if kl is None:
        student, teacher = (_described(call, logits) for logits in pair)
        with without_selective_checkpointing():
            tokens = count_tokens(student, None, -1)
        kl, losses = _distil(student, teacher, temperature, tokens, 0.0)
        maxima = losses.shard_max
        call.signal_backward_of(kl)
    call.mtp_teacher, call.mtp_kl, call.maxima = None, None, maxima and (student_logits, maxima)
    return kl * _scale(temperature, loss_scale)


def _acceptance_counts(stock: Callable, /, *args: Any, **kwargs: Any) -> Any:
    _meet(None)
    return stock(*args, **kwargs)


def _distil(
    student: Logits,
    teacher: Logits,
    temperature: float,
    tokens: Tokens,
    label_weight: float,
    **terms: Any,
) -> tuple[Tensor, TokenLosses]:
    """Each token's KL, whose gradient includes `label_weight` times the cross-entropy's."""
    terms = {name: float(value) for name, value in terms.items()}
    wanted = Wanted(argmax=True, shard_max=True, loss=True, **terms)
    with without_selective_checkpointing():
        out = run_with_hard_labels(student, teacher, temperature, tokens, wanted, label_weight)
    assert out.loss is not None and out.divergence is not None and out.label_loss is not None
    kl = out.divergence.detach() + (out.loss - out.loss.detach())
    return kl.view(tokens.shape), TokenLosses.of(out.label_loss.detach(), out, tokens)


def _described(call: Any, logits: Tensor) -> Logits:
    """One of the two may be real, if the head has gone stock between them."""
    if isinstance(logits, LazyLogits):
        return admitted("logits", logits)
    _meet(logits)
    return admitted("logits", call.head.dense(logits))


def _scale(temperature: float, loss_scale: float | None) -> float:
    return temperature**2 if loss_scale is None else loss_scale


def _meet(logits: Tensor | None) -> None:
    """Ahead of a collective, which a rank that has read the logits would not join."""
    if (call := CURRENT.get()) is not None:
        call.route.meet(logits)


_KL_STEPS: dict[str, Callable] = {
    "vocab_parallel_log_normalizer": _log_normalizer,
    "_roll_mtp_teacher": _roll_teacher,
    "vocab_parallel_kl_div": _kl_divergence,
}
