"""A first look at the labels and the weight."""

from torch import Tensor

from megatron_xent.kernels.blocks import BAD, IGNORED


def read_labels(
    labels: Tensor, weights: Tensor | None, ignore_index: int, vocab_size: int, like: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Labels as terms take them, whether any is BAD, how many count, and 1 over their weight."""
    labels = labels.long()
    counted = labels != ignore_index
    weights = counted.to(like.dtype) if weights is None else weights.where(counted, 0)
    ids = labels.masked_fill((labels < 0) | (labels >= vocab_size), BAD)
    ids.masked_fill_(weights == 0, IGNORED)
    total = weights.sum()
    return (
        ids,
        (ids == BAD).any(),
        (ids != IGNORED).sum(),
        total.reciprocal().masked_fill(total == 0, 0),
    )


def has_large_offset(weight: Tensor) -> Tensor | int:
    """Whether the rows share a part far larger than their differences. 0 where that is harmless.

    It harms only matrix units, which truncate as they sum.
    """
    return 0
