"""The fused head in miles:

--custom-megatron-init-path megatron_xent.frameworks.miles.hook
"""

import pkgutil
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from megatron_xent import LazyLogits
from megatron_xent.frameworks._hosts import MILES
from megatron_xent.frameworks.slime._responses import Responses
from megatron_xent.frameworks.slime._switch import Switch

__all__ = ["hook"]

_PROCESSORS = "miles.backends.training_utils.loss_hub.logit_processors"
_LAYOUT = ("args", "total_lengths", "response_lengths", "max_seq_lens")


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
    entropy_requires_grad: bool = True,
    non_loss_data: bool = True,
    max_seq_lens: list[int] | None = None,
    rollout_sampling_mask: Sequence[Any] | None = None,  # a RolloutSamplingMask for each sample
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
    support = None
    if rollout_sampling_mask is not None:
        if not all(hasattr(mask, "_as_tensors") for mask in rollout_sampling_mask):
            MILES.refuse("each rollout_sampling_mask to have _as_tensors")
        ids, offsets = zip(*(mask._as_tensors() for mask in rollout_sampling_mask), strict=True)
        if [len(own) - 1 for own in offsets] != [*response_lengths]:
            raise ValueError("a sampling mask needs a set of ids for each response token")
        support = responses.top_p_sets(
            ids, offsets, total_lengths, response_lengths, include_label=False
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


def _obstacle(args: Namespace) -> str | None:
    if args.true_on_policy_mode or getattr(args, "true_on_policy_contract", None):
        return "--true-on-policy-mode asks for the sampler's own rounding"
    return None


_SWITCH = Switch(
    MILES,
    scorer_module=_PROCESSORS,
    losses_module="miles.backends.training_utils.loss_hub.losses",
    fused_scorer=_log_probs_and_entropy,
    helpers={
        f"{_PROCESSORS}:get_responses": ("unconcat_tokens", *_LAYOUT),
        f"{_PROCESSORS}:allgather_cp_redistribute": ("logits", *_LAYOUT),
    },
    obstacle=_obstacle,
)
