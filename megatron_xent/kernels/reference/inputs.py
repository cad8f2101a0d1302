"""Sorts out the labels, and counts them."""

import torch
from torch import Tensor

from megatron_xent.kernels.interface import Labels
from megatron_xent.kernels.tables import (
    BAD,
    DIGEST_BITS,
    DIGEST_FACTOR,
    IGNORED,
    SKIP_ONE_IN,
    Census,
)


def read_labels(
    labels: Tensor, weights: Tensor | None, masked: Tensor | None, ignore_index: int,
    vocab_size: int, dtype: torch.dtype, weight: Tensor | None,
) -> Labels:  # fmt: skip
    labels = labels.long()
    counted = labels != ignore_index
    weights = counted.to(dtype) if weights is None else weights.where(counted, 0)
    ids = labels.masked_fill((labels < 0) | (labels >= vocab_size), BAD)
    ids.masked_fill_(weights == 0, IGNORED)
    total, ignored = weights.sum(), (ids == IGNORED).sum()
    masked = torch.zeros_like(counted) if masked is None else masked & (ids != IGNORED)
    places = torch.arange(len(ids), device=ids.device) * DIGEST_FACTOR & DIGEST_BITS
    # LARGE_OFFSET stays 0: it harms only tensor cores, which truncate as they accumulate.
    census = ids.new_zeros(len(Census))
    census[Census.SKIPS] = (ignored + masked.sum()) * SKIP_ONE_IN >= max(len(ids), 1)
    census[Census.MASKED] = masked.sum()
    census[Census.DIGEST] = ((2 * ids + masked) * (places + 1)).sum()
    census[Census.COUNT], census[Census.ANY_BAD] = len(ids) - ignored, (ids == BAD).any()
    mean_factor = total.reciprocal().masked_fill(total == 0, 0)
    return Labels(ids, torch.ones_like(weights), mean_factor, census)
