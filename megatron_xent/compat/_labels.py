"""Tokens whose label can't be scored, in callers that read their other results all the same."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from megatron_xent import TokenStats


def score_around(
    is_unlabelled: Tensor, labels: Tensor, score: Callable[[Tensor], TokenStats]
) -> TokenStats:
    """`score(labels)`, with a log-prob of 0 for unlabelled tokens.

    Ignoring them instead would also zero their entropy, which does not depend on the label.
    """
    stats = score(labels.masked_fill(is_unlabelled, 0))
    assert stats.log_prob is not None
    return dataclasses.replace(stats, log_prob=stats.log_prob.masked_fill(is_unlabelled, 0))


def is_beyond(labels: Tensor, vocab_size: int) -> Tensor:
    return labels.long() >= vocab_size
