"""The line on rank 0 that says the head is fused."""

from typing import Any

import torch
from megatron.core.utils import get_pg_size
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent._losses import describe_schedule
from megatron_xent.mcore._patched_head import PatchedHead


def announce(head: PatchedHead, subject: LinearLogits | Tensor) -> None:
    """Print the schedule for these logits, or for an earlier pipeline stage's hidden states."""
    if isinstance(subject, LinearLogits):
        where, logits = "", subject
    elif obstacle := head.obstacle():
        head.warn(obstacle)
        return
    else:
        where, logits = " on the last pipeline stage", _expected_logits(head, subject)
    schedule = describe_schedule(
        logits, label_smoothing=head.options.label_smoothing, knows_weights=head.expects_mask
    )
    print(f"megatron_xent: the LM head{where} is fused: {schedule}", flush=True)


def _expected_logits(head: PatchedHead, hidden: Tensor) -> LinearLogits:
    config, group = head.model.config, head.model.pg_collection.tp

    def placeholder(*shape: Any) -> Tensor:
        element = torch.empty((), dtype=config.params_dtype, device=hidden.device)
        return element.requires_grad_().expand(*shape, config.hidden_size)

    return LinearLogits(
        placeholder(*hidden.shape[:2]),
        placeholder(head.model.vocab_size // get_pg_size(group)),
        softcap=head.options.softcap,
        group=group,
        sequence_parallel=config.sequence_parallel,
        accumulate_into_main_grad=False,
        memory_budget=head.options.memory_budget,
    )
