"""The fused head in miles:

--custom-megatron-init-path megatron_xent.frameworks.miles.hook
"""

import pkgutil
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from megatron_xent.frameworks._hooks import Framework
from megatron_xent.frameworks._slime_nuclei import Lists, nuclei
from megatron_xent.frameworks._slime_responses import Responses
from megatron_xent.frameworks._slime_switch import Switch

__all__ = ["hook"]

_PROCESSORS = "miles.backends.training_utils.loss_hub.logit_processors"
_LAYOUT = ("args", "total_lengths", "response_lengths", "max_seq_lens")


def hook(args: Namespace, *_: object) -> None:
    """Fuse the LM head in the log-prob passes and in the loss, from now on.

    It also serves as the hook before a log-prob pass or a training step. MEGATRON_XENT_BUDGET_MB
    sets the memory budget, and MEGATRON_XENT_STRICT=1 makes a stock head an error.
    """
    _SWITCH.turn_on(args)


def _log_probs_and_entropy(
    logits: Tensor,
    full_loss_masks: Tensor | None,
    *,
    args: Namespace,
    unconcat_tokens: list[Tensor],
    total_lengths: list[int],
    response_lengths: list[int],
    with_entropy: bool = False,
    entropy_requires_grad: bool = True,
    non_loss_data: bool = True,
    max_seq_lens: list[int] | None = None,
    # Versions that replay top-p pass either a record for each sample, or the two lists.
    rollout_sampling_mask: Sequence[Any] | None = None,
    rollout_sampling_mask_ids: Lists | None = None,
    rollout_sampling_mask_offsets: Lists | None = None,
) -> dict[str, list[Tensor]]:
    processors = pkgutil.resolve_name(_PROCESSORS)
    layout = {
        "args": args,
        "total_lengths": total_lengths,
        "response_lengths": response_lengths,
        "max_seq_lens": max_seq_lens,
    }
    get_responses = partial(processors.get_responses, **layout)
    responses = Responses.locate(
        logits, unconcat_tokens, get_responses, full_loss_masks, args.tensor_model_parallel_size
    )
    ids, offsets, support = rollout_sampling_mask_ids, rollout_sampling_mask_offsets, None
    if rollout_sampling_mask is not None:
        ids, offsets = zip(*map(_ids_and_offsets, rollout_sampling_mask), strict=True)
    if ids is not None or offsets is not None:
        if ids is None or offsets is None or [len(x) - 1 for x in offsets] != [*response_lengths]:
            raise ValueError("a sampling mask needs a set of ids for each response token")
        support = nuclei(
            responses, ids, offsets, total_lengths, response_lengths, include_label=False
        )
    results = responses.score(
        logits,
        # miles leaves the logits of a greedy rollout unscaled.
        temperature=args.rollout_temperature if args.rollout_temperature > 0 else 1.0,
        entropy=with_entropy,
        trains_entropy=entropy_requires_grad,
        support=support,
    )
    if args.allgather_cp:
        processors.allgather_cp_redistribute(results, logits=logits, **layout)
    return results


def _ids_and_offsets(mask: Any) -> tuple[Tensor, Tensor]:
    return mask._as_tensors() if hasattr(mask, "_as_tensors") else (mask.ids, mask.offsets)


def _obstacle(args: Namespace) -> str | None:
    if args.true_on_policy_mode or getattr(args, "true_on_policy_contract", None):
        return "--true-on-policy-mode asks for the sampler's own rounding"
    return None


_SWITCH = Switch(
    Framework("miles", "0.1.0, at commits 31f1ca961a, 20884edbd and c602bcd8c"),
    scorer_module=_PROCESSORS,
    losses_module="miles.backends.training_utils.loss_hub.losses",
    fused_scorer=_log_probs_and_entropy,
    helpers={
        f"{_PROCESSORS}:get_responses": ("unconcat_tokens", *_LAYOUT),
        f"{_PROCESSORS}:allgather_cp_redistribute": ("logits", *_LAYOUT),
    },
    obstacle=_obstacle,
)
