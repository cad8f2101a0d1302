"""A sparse G, and the draws that make one. Both back ends share these formats."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

NO_ID = -1
# A row's seed is a 32-bit hash. These are the multipliers of MurmurHash3's last step, and the
# golden ratio's fraction, which sets apart equal words in different places.
HASH_FACTORS, HASH_STRIDE = (0x85EBCA6B, 0xC2B2AE35), 0x9E3779B9


class Entries(NamedTuple):
    """Row i of G holds scale[i] * values[i] at ids[i], and 0 elsewhere.

    An id may repeat. One that this rank does not hold is skipped. So is a row of scale 0, or
    without a scale a value of 0, even where X is NaN.
    """

    ids: Tensor  # [N, K]
    values: Tensor  # [N, K]
    first_id: int  # that of the weight's row 0
    scale: Tensor | None = None  # [N]
    lengths: Tensor | None = None  # [N] int32: a row has no id from this place on


class Draw(IntEnum):
    """What goes with a row's sample, in fp64. The two offsets are random, from 0 to 1 step."""

    OFFSET = 0  # of the first point
    THINNING = 1  # the offset with which ranks thin their draws to a common step
    STEP = 2  # between two points: 1 / K of the row's magnitudes beside its balancing entry
    SUM = 3  # of the whole row, with its signs


class Sample(NamedTuple):
    """K entries drawn from each row of a slab, after a balancing one. See docs/design.md."""

    ids: Tensor  # [N, 1 + K] int32: global ids, or NO_ID
    values: Tensor  # [N, 1 + K]
    draws: Tensor  # the `Draw` table
    lengths: Tensor | None = None  # as in `Entries`, once the sample is settled

    @classmethod
    def allocate(cls, like: Tensor, count: int) -> "Sample":
        """For `count` points in each of the rows that `like` has one number for."""
        shape = like.shape[0], 1 + count
        draws = like.new_empty(len(Draw), shape[0], dtype=torch.float64)
        return cls(like.new_empty(*shape, dtype=torch.int32), like.new_empty(*shape), draws)

    def rows(self, rows: slice) -> "Sample":
        if rows.stop - rows.start == self.ids.shape[0]:
            return self
        return Sample(self.ids[rows], self.values[rows], self.draws[:, rows])
