"""Megatron's offline distillation: `--logits-save-dir` and `--logits-load-dir`.

Both hook the output layer, and so get lazy logits. Only the functions that read values are
replaced here. The files and the top-p cut stay Megatron's.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor

from megatron_xent import LazyLogits, TopK, distillation_loss, token_stats
from megatron_xent._inputs.logits import shard_of
from megatron_xent.mcore._obstacles import LOSS, MEGATRON
from megatron_xent.patching import wrap_once

_SAVER = "megatron.training.distillation.logits_saver"
_LOADER = "megatron.training.distillation.cached_logits_loss"
_ALPHA = "logits_load_loss_alpha", "logits_load_kd_loss_alpha"  # from 0.21 on, and before


def install(model: Any) -> None:
    """Megatron adds its hooks after the model is patched. A new hook brings us here again."""
    if (saver := _saver()) is not None:
        uses = ["_apply_topp_truncation", "_save_dtype", "_MAX_VOCAB_SIZE"]
        MEGATRON.require(f"{_SAVER}:LogitsSaverHooks._process_single_microbatch", uses=uses)
        wrap_once(type(saver), "_process_single_microbatch", _top_k)
        if has_zero_loss(model):
            wrap_once(model, LOSS, _zero_loss)
    if _capture() is not None:
        MEGATRON.require(f"{_LOADER}:topk_kl_div", takes=["tp_rank", "add_ghost_token"])
        wrap_once(sys.modules[_LOADER], "topk_kl_div", _top_k_kl)


def has_zero_loss(model: Any) -> bool:
    """Whether the saver has replaced a teacher's loss, which nobody needs, with zeros."""
    return getattr(vars(model).get(LOSS), "__name__", "") == "_compute_zero_language_model_loss"


def is_student(layer: Any) -> bool:
    """Whether the layer's logits are kept for a loss that comes after the model's call."""
    capture = _capture()
    return capture is not None and capture._capture_logits in layer._forward_hooks.values()


def awaits_its_loss(logits: Tensor) -> bool:
    return getattr(_capture(), "_logits", None) is logits


def only_logs_the_label_loss() -> bool:
    """As with the default `--logits-load-kd-loss-alpha` of 1."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    return any(getattr(arguments, name, None) == 1 for name in _ALPHA)


def saver_checkpoint() -> Callable[[], None]:
    """A function that takes the saver back to now, so that a second run saves no tokens twice."""
    state = getattr(_saver(), "__dict__", {})
    before = {name: copy.copy(it) for name, it in state.items() if isinstance(it, int | list)}
    return lambda: state.update(before)


def _saver() -> Any:
    return _active(_SAVER, "get_logits_saver")


def _capture() -> Any:
    return _active(_LOADER, "get_student_logits_capture")


def _active(module: str, getter: str) -> Any:
    return getattr(sys.modules[module], getter)() if module in sys.modules else None


def _top_k(stock: Callable, saver: Any, /, logits: Tensor) -> tuple[Tensor, ...] | None:
    """The teacher's log-probs and ids on the first tensor-parallel rank, and None on the others."""
    module, width = sys.modules[_SAVER], logits.shape[-1] * saver.tp_size
    if not isinstance(logits, LazyLogits) or width > module._MAX_VOCAB_SIZE:  # which stock refuses
        return stock(saver, logits)
    top = token_stats(logits, top_k=min(saver.k, width)).top_k
    if saver.tp_rank:
        return None
    assert top is not None
    is_filler = top.log_probs == -torch.inf
    values = top.log_probs.masked_fill(is_filler, module.CACHED_LOGITS_LOGPROB_SENTINEL)
    ids = top.ids.masked_fill(is_filler, module.CACHED_LOGITS_INDEX_SENTINEL)
    if saver.p is not None:
        values, ids = saver._apply_topp_truncation(values, ids)
    packed = module.pack_indices(ids) if hasattr(module, "pack_indices") else [ids]  # before 0.21
    return values.to(saver._save_dtype), *packed


def _zero_loss(stock: Callable, /, labels: Tensor, logits: Tensor) -> Tensor:
    """The saver's stand-in for the teacher's loss sums 0 times the logits. One column will do."""
    if not isinstance(logits, LazyLogits):
        return stock(labels, logits)
    model = stock.__self__  # type: ignore[attr-defined]
    if not (logits.requires_grad or model.config.mtp_num_layers):
        return stock(labels, labels.new_zeros(*logits.shape[:-1], 1, dtype=logits.dtype))
    # The real loss has the edges for backward, and finds the argmax for MTP's metric.
    return stock(labels, getattr(LanguageModule, LOSS)(model, labels, logits).t()[..., None])


def _top_k_kl(
    stock: Callable,
    /,
    student_logits: Tensor,
    teacher_topk_logprobs: Tensor,
    teacher_topk_indices: Tensor,
    tp_size: int,
    tp_rank: int,
    tp_group: Any,
    add_ghost_token: bool = False,
) -> Tensor:
    """The forward KL over the teacher's ids and a "ghost token" for the rest, as [b, s].

    Stock does not renormalise the teacher, whose rounded probabilities have a total near 1. So its
    loss is total * (KL + log(total)), with the KL of the renormalised teacher.
    """
    logits, log_probs, ids = student_logits, teacher_topk_logprobs.float(), teacher_topk_indices
    if not (isinstance(logits, LazyLogits) and add_ghost_token):  # which the trainer always adds
        return stock(logits, log_probs, ids, tp_size, tp_rank, tp_group, add_ghost_token)
    rest = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=0)
    # Stock leaves out an id that no rank has, as from a teacher with more padding.
    is_left_out = ids >= shard_of(logits._source.linear).vocab_size
    log_probs = log_probs.masked_fill(is_left_out, -torch.inf)
    total = (log_probs.exp().sum(-1, keepdim=True) + rest).clamp(min=torch.finfo(rest.dtype).tiny)
    teacher = TopK(ids, log_probs - total.log())
    divergence = distillation_loss(logits, teacher, reduction="none").loss
    losses = (total[..., 0] * (divergence + total[..., 0].log())).t().contiguous()
    # The caller sums the ranks' values out of autograd's sight, so each rank keeps its gradient.
    return losses - losses.detach() if tp_rank else losses
