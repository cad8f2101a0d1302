"""The fused head in slime:

--custom-megatron-before-log-prob-hook-path megatron_xent.frameworks.slime.hook
--custom-megatron-before-train-step-hook-path megatron_xent.frameworks.slime.hook
"""

import os
import pkgutil
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from megatron_xent import Support
from megatron_xent.frameworks._hooks import Framework
from megatron_xent.frameworks._slime_responses import Responses
from megatron_xent.frameworks._slime_switch import Switch

__all__ = ["hook"]

_LOSS = "slime.backends.megatron_utils.loss"
_LENGTHS = ("total_lengths", "response_lengths")
_ALIGNMENT = "MEGATRON_USE_SGLANG_FUSED_RESIDUAL_RMS"
_UNRECORDED = -1

_Lists = Sequence[Tensor | Sequence[int]]  # one for each sample


def hook(args: Namespace, *_: object) -> None:
    """Fuse the LM head in the log-prob passes and in the loss, from now on.

    It serves both flags, and `--custom-megatron-init-path`. MEGATRON_XENT_BUDGET_MB sets the memory
    budget, and MEGATRON_XENT_STRICT=1 makes it an error for the head to stay stock.
    """
    _SWITCH.turn_on(args)


def _log_probs_and_entropy(
    logits: Tensor,
    *,
    args: Namespace,
    unconcat_tokens: list[Tensor],
    total_lengths: list[int],
    response_lengths: list[int],
    with_entropy: bool = False,
    non_loss_data: bool = True,
    top_p_token_ids: _Lists | None = None,
    top_p_token_offsets: _Lists | None = None,
) -> tuple[Tensor, dict[str, list[Tensor]]]:
    loss = pkgutil.resolve_name(_LOSS)
    lengths = {"total_lengths": total_lengths, "response_lengths": response_lengths}
    get_responses = partial(loss.get_responses, args=args, apply_temperature=False, **lengths)
    responses = Responses.locate(logits, unconcat_tokens, get_responses)
    support = None
    if top_p_token_ids is not None and top_p_token_offsets is not None:
        support = _nuclei(responses, top_p_token_ids, top_p_token_offsets, **lengths)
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


def _nuclei(
    responses: Responses,
    ids: _Lists,
    offsets: _Lists,
    total_lengths: list[int],
    response_lengths: list[int],
) -> Support:
    """The sampler's top-p sets, row by row. As in slime each also holds its label, so an empty one
    leaves the label alone. Only a token beyond its sample's record is unrestricted."""
    # Each token's span among all the samples' ids. The last is for the rows without a label.
    spans = torch.full((sum(total_lengths) + 1, 2), _UNRECORDED)
    token_count = id_count = 0
    for own_ids, own_offsets, total, response in zip(
        ids, offsets, total_lengths, response_lengths, strict=True
    ):
        bounds = torch.as_tensor(own_offsets, dtype=torch.long, device="cpu")[: response + 1]
        recorded = spans[token_count + total - response :][: len(bounds[1:])]
        recorded[:, 0], recorded[:, 1] = id_count + bounds[:-1], bounds.diff()
        token_count, id_count = token_count + total, id_count + len(own_ids)

    labels, device = responses.labels.flatten(), responses.labels.device
    sampled = torch.cat([torch.as_tensor(own, dtype=torch.int32) for own in ids]).to(device)
    starts, sizes = spans.to(device)[responses.places].unbind(1)
    starts = starts.where(sizes != 0, id_count + torch.arange(len(labels), device=device))
    sizes = sizes.masked_fill(sizes == 0, 1).masked_fill(sizes == _UNRECORDED, 0)

    row_offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    shifts = (starts - row_offsets[:-1]).repeat_interleave(sizes)
    picked = torch.cat([sampled, labels.int()])[shifts + torch.arange(len(shifts), device=device)]
    return Support(picked, row_offsets, include_label=True)


def _obstacle(args: Namespace) -> str | None:
    if os.environ.get(_ALIGNMENT) == "1":
        return f"{_ALIGNMENT} asks for the sampler's own rounding"
    return None


_SWITCH = Switch(
    Framework("slime", "0.3.1, at commit 624b824a89"),
    scorer_module=_LOSS,
    losses_module=_LOSS,
    fused_scorer=_log_probs_and_entropy,
    helpers={
        f"{_LOSS}:get_responses": ("args", "unconcat_tokens", "apply_temperature", *_LENGTHS),
        f"{_LOSS}:_allgather_cp_redistribute": ("logits_local_len", *_LENGTHS),
    },
    obstacle=_obstacle,
)
