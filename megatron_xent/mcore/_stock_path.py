"""The head's options on real logits, so that none is lost where the head is not fused."""

from typing import Any

import torch
from megatron.core.utils import get_pg_rank
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent import DenseLogits
from megatron_xent.mcore._options import HeadOptions

# Finite even after a model has scaled it, since backward multiplies logits by gradients of 0.
_NO_PROBABILITY = -1e30


def sharding_group(logits: Tensor, padded_size: int, group: Any) -> ProcessGroup | None:
    """The group over which these logits are split. Gathered ones have none."""
    return None if logits.shape[-1] == padded_size else group


def cap_and_mask(logits: Tensor, options: HeadOptions, group: ProcessGroup | None) -> Tensor:
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.vocab_size is not None:
        logits = mask_padding(logits, options.vocab_size, group)
    return logits


def mask_padding(logits: Tensor, vocab_size: int, group: ProcessGroup | None) -> Tensor:
    width = logits.shape[-1]
    ids = torch.arange(width, device=logits.device) + get_pg_rank(group) * width
    return logits.masked_fill(
        ids >= vocab_size, max(_NO_PROBABILITY, torch.finfo(logits.dtype).min)
    )


def dense_logits(
    logits: Tensor,
    options: HeadOptions,
    group: ProcessGroup | None,
    temperature: float | Tensor = 1.0,
) -> DenseLogits:
    """Describe logits that have been through `cap_and_mask`."""
    return DenseLogits(logits, temperature=temperature, vocab_size=options.vocab_size, group=group)
