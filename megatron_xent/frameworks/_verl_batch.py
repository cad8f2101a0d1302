"""What verl's losses read of a micro-batch, as nested tensors shaped like its `input_ids`."""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_xent.frameworks._verl_version import VERL

_DISTILLATION = "verl.trainer.distillation"
_slice_responses = VERL.require("verl.workers.utils.padding:no_padding_2_padding")
_ppo_loss = VERL.require("verl.workers.utils.losses:ppo_loss", uses=["no_padding_2_padding"])
_sft_loss = VERL.require("verl.workers.utils.losses:sft_loss", uses=["roll", "masked_sum"])
_distillation_loss = VERL.require(
    f"{_DISTILLATION}.losses:distillation_ppo_loss",
    takes=["distillation_config"],
    uses=["compute_topk_loss"],
)
_top_k_losses = VERL.require(f"{_DISTILLATION}.megatron.losses")
VERL.require(
    f"{_DISTILLATION}.megatron.losses:compute_forward_kl_topk", uses=["log_prob_min_clamp"]
)


def tokens_read_by(loss: Any, batch: Any) -> Tensor:
    """True where the loss reads a token's results. One that we don't know may read them all."""
    ids, function = batch["input_ids"], _function_of(loss)
    is_read = torch.ones_like(ids.values(), dtype=torch.bool)
    has_responses = "prompts" in batch and "responses" in batch
    if function is _sft_loss:
        is_read = batch["loss_mask"].values().roll(-1) != 0
    elif has_responses and function in (None, _ppo_loss, _distillation_loss):  # None: log-probs
        # verl's own slicing shows what it takes. It pads with 0, so the places count from 1.
        places = torch.arange(1, len(is_read) + 1, device=ids.device)
        is_read = torch.isin(places, _slice_responses(places, batch))
    return torch.nested.nested_tensor_from_jagged(is_read, ids.offsets())


def is_verls_distillation(loss: Any) -> bool:
    """Recipes replace the loss, or the function in it that takes the logits."""
    return (
        _function_of(loss) is _distillation_loss
        and "distillation_config" in getattr(loss, "keywords", ())
        and _top_k_losses.compute_forward_kl_topk.__globals__ is vars(_top_k_losses)
    )


def _function_of(loss: Any) -> Any:
    return loss.func if isinstance(loss, functools.partial) else loss
