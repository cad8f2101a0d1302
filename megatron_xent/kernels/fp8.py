"""The FP8 backward's formats, which both back ends share. docs/design.md has the method."""

from typing import NamedTuple

from torch import Tensor

BLOCK = 128  # a slab is converted in squares of so many rows and columns, so it is padded to them

# An entry is heavy from 1 / HEAVY_SHARE of its row's mass. Its list also has room for the label,
# and for entries that rounding lifts over that threshold.
HEAVY_SHARE, MOST_HEAVY = 120, 128
NO_COLUMN = 2**31 - 1  # fills a list, and sorts last

# The tail is in e5m2, scaled so that its row's threshold would be this. e4m3 would lose the
# entries of rare tokens, which Adam then notices.
TAIL_LIMIT = 2.0**15
OPERAND_LIMIT = 448.0  # e4m3's largest number
LEAST_TOP = 2.0**-100  # the least number that is scaled up to either limit, so the factor is finite


class SplitSlab(NamedTuple):
    """G is its heavy entries plus units[:, None] * tail, up to the tail's rounding."""

    tail: Tensor  # the slab. Its memory now holds e5m2, in the back end's own layout
    units: Tensor  # [N], such that rounding leaves each row's sum of magnitudes as it was
    sums: Tensor  # [N], of the tail before rounding
    heavy_columns: Tensor  # [N, MOST_HEAVY] int32: rising, and then NO_COLUMN
    heavy_values: Tensor  # [N, MOST_HEAVY], and 0 where there is none


class Operand(NamedTuple):
    """A [K, H] matrix is values[:, :K].T * tops / OPERAND_LIMIT, up to rounding."""

    values: Tensor  # e4m3. Hopper's FP8 MMAs need both operands contiguous along K
    tops: Tensor  # [H], each channel's largest magnitude
