"""What verl's losses read of a micro-batch, as nested tensors shaped like its `input_ids`."""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_xent.frameworks._hosts import VERL
from megatron_xent.mcore import drop_masked_outliers
from megatron_xent.patching import is_from

_DISTILLATION = "verl.trainer.distillation"
_slice_responses = VERL.require("verl.workers.utils.padding:no_padding_2_padding")
_ppo_loss = VERL.require("verl.workers.utils.losses:ppo_loss", uses=["no_padding_2_padding"])
_sft_loss = VERL.require("verl.workers.utils.losses:sft_loss", uses=["roll", "masked_sum"])
_distillation_loss = VERL.require(
    f"{_DISTILLATION}.losses:distillation_ppo_loss",
    takes=["distillation_config"],
    uses=["compute_topk_loss"],
)
_mode_named = VERL.require(f"{_DISTILLATION}.losses:get_distillation_loss_fn")
_top_k_losses = VERL.require(f"{_DISTILLATION}.megatron.losses")
VERL.require(
    f"{_DISTILLATION}.megatron.losses:compute_forward_kl_topk", uses=["log_prob_min_clamp"]
)


def tokens_read_by(loss: Any, batch: Any) -> Tensor:
    """True where the loss reads a token's results. One that we don't know may read them all."""
    ids, function = batch["input_ids"], _function_of(loss)
    is_read = torch.ones_like(ids.values(), dtype=torch.bool)
    if function is _sft_loss and is_from("verl", function):
        is_read = batch["loss_mask"].values().roll(-1) != 0
    elif _has_responses(batch) and _reads_only_responses(loss):
        is_read = _response_rows(batch)
    return torch.nested.nested_tensor_from_jagged(is_read, ids.offsets())


def without_masked_outliers(ids: Any, batch: Any, vocab_size: int) -> Tensor:
    """The unshifted labels, with -1 for those beyond the head that `loss_mask` leaves out."""
    mask, counts = batch["loss_mask"], torch.zeros_like(ids.values())
    if mask.is_nested and mask.values().shape == counts.shape:
        counts = mask.values()
    elif _has_responses(batch):  # the mask covers only those
        counts = _response_rows(batch, mask.to_padded_tensor(0) if mask.is_nested else mask).roll(1)
    labels = drop_masked_outliers(ids.values(), counts, vocab_size)
    return torch.nested.nested_tensor_from_jagged(labels, ids.offsets())


def _response_rows(batch: Any, mask: Tensor | None = None) -> Tensor:
    """True where a row predicts a response token that the padded `mask` keeps."""
    ids = batch["input_ids"].values()
    # verl's own slicing shows what it takes. It pads with 0, so the places count from 1.
    places = torch.arange(1, len(ids) + 1, device=ids.device)
    taken = _slice_responses(places, batch)
    if mask is not None:
        taken = taken[:, : mask.shape[1]] * (mask[:, : taken.shape[1]] != 0)
    return torch.isin(places, taken)


def _has_responses(batch: Any) -> bool:
    return "prompts" in batch and "responses" in batch


def _reads_only_responses(loss: Any) -> bool:
    function = _function_of(loss)
    if function is _distillation_loss:  # a mode that the user has registered gets every token
        config = getattr(loss, "keywords", {}).get("distillation_config")
        if config is None or not is_from("verl", _mode_named(config.distillation_loss.loss_mode)):
            return False
    return function in (_ppo_loss, _distillation_loss) and is_from("verl", function)


def is_verls_distillation(loss: Any) -> bool:
    """Recipes replace the loss, or the function in it that takes the logits."""
    return (
        _function_of(loss) is _distillation_loss
        and "distillation_config" in getattr(loss, "keywords", ())
        and _top_k_losses.compute_forward_kl_topk.__globals__ is vars(_top_k_losses)
    )


def _function_of(loss: Any) -> Any:
    return loss.func if isinstance(loss, functools.partial) else loss
