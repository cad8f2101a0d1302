"""Reads a teacher's top-k rows as samplers and savers write them."""

import torch
from torch import Tensor

from megatron_xent.kernels.divergences import LOG_OF_ZERO
from megatron_xent.kernels.listed import (
    BF16_ROUNDING,
    LARGEST_LOG_PROB,
    LARGEST_SUM,
    LEAST_REST,
    MOST_ON_PADDING,
    Faults,
    TopKRows,
)
from megatron_xent.kernels.reference.listed import faults_of
from megatron_xent.kernels.tables import BAD, IGNORED, NO_LABEL


def read_top_k(
    ids: Tensor, log_probs: Tensor, labels: Tensor, vocab_size: int
) -> tuple[TopKRows, Faults]:
    shape, flat = ids.shape, (len(labels), ids.shape[-1])
    ids, log_probs = ids.long().reshape(flat), log_probs.double().reshape(flat)
    is_filler = (ids == -1) | (log_probs <= LOG_OF_ZERO) | (labels == IGNORED)[:, None]
    ids, log_probs = ids.masked_fill(is_filler, -1), log_probs.masked_fill(is_filler, -torch.inf)

    is_copy, differs = _copies(ids, log_probs)
    probabilities = log_probs.exp().masked_fill_(is_copy, 0)
    listed = probabilities.sum(1, keepdim=True)
    is_beyond = ids >= vocab_size
    on_padding = probabilities.where(is_beyond, 0).sum(1, keepdim=True)

    out_of_range = (ids < -1) | (is_beyond & (on_padding > MOST_ON_PADDING))
    not_a_log = ~(log_probs <= LARGEST_LOG_PROB)
    contradicts = is_copy & (differs | (listed > LARGEST_SUM) | _is_placeholder(ids, log_probs))
    bad = (out_of_range | not_a_log | contradicts).any(1, keepdim=True)

    is_dropped = is_copy | is_beyond
    ids, log_probs = ids.masked_fill(is_dropped | bad, -1), log_probs.where(~is_dropped, -torch.inf)
    # What the teacher gave to its padding is in no bucket, as if `vocab_size` had cut it off.
    rest = (1 - listed).clamp(min=LEAST_REST).log()
    rest.masked_fill_((ids >= 0).sum(1, keepdim=True) == vocab_size, -torch.inf)
    buckets = torch.cat([log_probs, rest], 1).log_softmax(1)

    spoiled = labels[:, None].masked_fill(bad, BAD)
    last = spoiled.masked_fill((ids == spoiled).any(1, keepdim=True) | (spoiled < 0), -1)
    rows = TopKRows(torch.cat([ids, last], 1), buckets, labels, spoiled[:, 0].clamp(max=NO_LABEL))
    return rows, faults_of(shape, not_a_log, out_of_range, contradicts)


def _copies(ids: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Where an id has come earlier in its row, and whether it had another log-probability."""
    ids, places = ids.sort(stable=True)
    log_probs = log_probs.gather(1, places)
    is_copy = (ids == ids.roll(1, 1)) & (ids >= 0)
    is_copy[:, :1] = False
    differs = ~log_probs.isclose(log_probs.roll(1, 1), rtol=BF16_ROUNDING, atol=LEAST_REST)
    unsorted = places.argsort()
    return is_copy.gather(1, unsorted), differs.gather(1, unsorted)


def _is_placeholder(ids: Tensor, log_probs: Tensor) -> Tensor:
    """Rows of one id and zeros, with which verl and NeMo-RL pad sequences for a mask to hide.

    A row of two may be real: the sampled token, then a top 1 that is certain.
    """
    is_uniform = ((ids == ids[:, :1]) & (log_probs == 0)).all(1, keepdim=True)
    return is_uniform & (ids.shape[1] > 2)
