"""The fused head in slime:

--custom-megatron-init-path megatron_xent.frameworks.slime.hook
"""

import os
import pkgutil
from argparse import Namespace
from functools import partial

import torch
from torch import Tensor

from megatron_xent import LazyLogits
from megatron_xent.frameworks._hosts import SLIME
from megatron_xent.frameworks.slime._responses import Lists, Responses
from megatron_xent.frameworks.slime._switch import Switch

__all__ = ["hook"]

_LOSS = "slime.backends.megatron_utils.loss"
_LENGTHS = ("total_lengths", "response_lengths")
_ALIGNMENT = "MEGATRON_USE_SGLANG_FUSED_RESIDUAL_RMS"


def hook(args: Namespace, *_: object) -> None:
    """Fuse the LM head in the log-prob passes and in the loss, from now on.

    It also serves as the hook before a log-prob pass or a training step. MEGATRON_XENT_BUDGET_MB,
    _STRICT, _BACKWARD_SAMPLES and _FP8_BACKWARD set the head's options.
    """
    _SWITCH.turn_on(args)


def _log_probs_and_entropy(
    logits: LazyLogits,
    full_loss_masks: Tensor | None,
    *,
    args: Namespace,
    unconcat_tokens: list[Tensor],
    total_lengths: list[int],
    response_lengths: list[int],
    with_entropy: bool = False,
    non_loss_data: bool = True,
    top_p_token_ids: Lists | None = None,
    top_p_token_offsets: Lists | None = None,
) -> tuple[Tensor, dict[str, list[Tensor]]]:
    loss = pkgutil.resolve_name(_LOSS)
    lengths = {"total_lengths": total_lengths, "response_lengths": response_lengths}
    get_responses = partial(loss.get_responses, args=args, apply_temperature=False, **lengths)
    responses = Responses.locate(
        logits, unconcat_tokens, get_responses, full_loss_masks, args.tensor_model_parallel_size
    )
    support = None
    if top_p_token_ids is not None and top_p_token_offsets is not None:
        support = responses.top_p_sets(
            top_p_token_ids, top_p_token_offsets, **lengths, include_label=True
        )
    results = responses.score(
        logits,
        temperature=args.rollout_temperature,
        entropy=with_entropy,
        trains_entropy=args.entropy_coef != 0,
        support=support,
    )
    if args.allgather_cp:
        loss._allgather_cp_redistribute(results, logits_local_len=logits.size(1), **lengths)
    return torch.empty(0, device=logits.device), results


def _obstacle(args: Namespace) -> str | None:
    if os.environ.get(_ALIGNMENT) == "1":
        return f"{_ALIGNMENT} asks for the sampler's own rounding"
    return None


_SWITCH = Switch(
    SLIME,
    scorer_module=_LOSS,
    losses_module=_LOSS,
    fused_scorer=_log_probs_and_entropy,
    helpers={
        f"{_LOSS}:get_responses": ("args", "unconcat_tokens", "apply_temperature", *_LENGTHS),
        f"{_LOSS}:_allgather_cp_redistribute": ("logits_local_len", *_LENGTHS),
    },
    obstacle=_obstacle,
)
