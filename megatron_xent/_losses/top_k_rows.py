"""Reads a teacher's top-k rows as samplers and savers write them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.arguments import FLOATS, INTEGERS, check_tensor
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._targets import TopK
from megatron_xent.kernels.divergences import LOG_OF_ZERO

_LEAST_REST = 1e-6  # rounded log-probabilities often sum to 1 or more
_MASKED = -5000.0  # a log-probability that only a mask gives: callers write -1e4 or less
_LARGEST_LOG_PROB = 1e-3  # rounding may lift a certain token's above 0; logits are far above
_BF16_ROUNDING = 2**-8  # two copies of a log-probability may differ by so much of it
_LARGEST_SUM = 1.05  # rounding the logs lifts the sum by at most the entropy times _BF16_ROUNDING
_MOST_ON_PADDING = 1e-3  # a teacher's padding rows get next to nothing; another tokenizer's do not


class TopKRows(NamedTuple):
    ids: Tensor  # [N, K] int64: distinct real ids, or -1
    buckets: Tensor  # [N, K + 1] normalised log-probabilities in fp64, with the rest's last
    bad: Tensor  # [N]


def read_top_k(teacher: TopK, tokens: Tokens) -> TopKRows:
    """Drop fillers and second copies, and flag what is contradictory in `tokens.checks`."""
    vocab_size, device = tokens.shard.vocab_size, tokens.labels.device
    shape = (*tokens.shape, teacher.ids.shape[-1])
    check_tensor("teacher.ids", teacher.ids, INTEGERS, shape=shape, device=device)
    check_tensor("teacher.log_probs", teacher.log_probs, FLOATS, device=device)
    ids, log_probs = teacher.ids.long(), teacher.log_probs.detach().double()
    is_filler = (ids == -1) | (log_probs <= LOG_OF_ZERO) | ~tokens.counted.view(*tokens.shape, 1)
    ids, log_probs = ids.masked_fill(is_filler, -1), log_probs.masked_fill(is_filler, -torch.inf)

    is_copy, differs = _copies(ids, log_probs)
    probabilities = log_probs.exp().masked_fill_(is_copy, 0)
    listed = probabilities.sum(-1, keepdim=True)
    is_beyond = ids >= vocab_size
    on_padding = probabilities.where(is_beyond, 0).sum(-1, keepdim=True)

    not_a_log = ~(log_probs <= _LARGEST_LOG_PROB)
    out_of_range = (ids < -1) | (is_beyond & (on_padding > _MOST_ON_PADDING))
    contradicts = is_copy & (differs | (listed > _LARGEST_SUM) | _is_placeholder(ids, log_probs))
    checks, padding = tokens.checks, f"padding has id -1, or a log-prob of {LOG_OF_ZERO:g} or less"
    checks.add("teacher.log_probs", "must be log-probabilities, at most 0", log_probs, not_a_log)
    checks.add("teacher.ids", f"must be in [0, {vocab_size}) ({padding})", ids, out_of_range)
    demand = f"must not be repeated with different log-probs, or as a filler ({padding})"
    checks.add("teacher.ids", demand, ids, contradicts)

    bad = (not_a_log | out_of_range | contradicts).any(-1, keepdim=True)
    is_dropped = is_copy | is_beyond
    ids, log_probs = ids.masked_fill(is_dropped | bad, -1), log_probs.where(~is_dropped, -torch.inf)
    # What the teacher gave to its padding is in no bucket, as if `vocab_size` had cut it off.
    rest = (1 - listed).clamp(min=_LEAST_REST).log()
    rest.masked_fill_((ids >= 0).sum(-1, keepdim=True) == vocab_size, -torch.inf)
    buckets = torch.cat([log_probs, rest], -1).reshape(-1, shape[-1] + 1).log_softmax(1)
    return TopKRows(ids.reshape(len(buckets), shape[-1]), buckets, bad.reshape(-1))


def without_shared_mask(buckets: Tensor, student_rest: Tensor) -> Tensor:
    """Where the teacher lists all of its probability and the student has masked every other id,
    as in constrained decoding, the teacher's rest is empty and not raised."""
    is_empty = (buckets[:, -1] < math.log(2 * _LEAST_REST)) & (student_rest < _MASKED)
    rest = buckets[:, -1:].masked_fill(is_empty[:, None], -torch.inf)
    return torch.cat([buckets[:, :-1], rest], 1)


def _copies(ids: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Where an id has come earlier in its row, and whether it had another log-probability."""
    ids, places = ids.sort(stable=True)
    log_probs = log_probs.gather(-1, places)
    is_copy = (ids == ids.roll(1, -1)) & (ids >= 0)
    is_copy[..., :1] = False
    differs = ~log_probs.isclose(log_probs.roll(1, -1), rtol=_BF16_ROUNDING, atol=_LEAST_REST)
    unsorted = places.argsort()
    return is_copy.gather(-1, unsorted), differs.gather(-1, unsorted)


def _is_placeholder(ids: Tensor, log_probs: Tensor) -> Tensor:
    """Rows of one id and zeros, with which verl and NeMo-RL pad sequences for a mask to hide.

    A row of two may be real: the sampled token, then a top 1 that is certain.
    """
    is_uniform = ((ids == ids[..., :1]) & (log_probs == 0)).all(-1, keepdim=True)
    return is_uniform & (ids.shape[-1] > 2)
