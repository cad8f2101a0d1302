"""The table in which forward leaves each tile's statistics, and the steps both epilogues share.

It is [2 + fields * tiles, N] in fp32: each row's anchor, its label's logit, and then one plane of
[tiles, N] for each field that is wanted. Logits in it are capped, but not scaled.
"""

import functools
from enum import IntEnum

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.constants import CENSUS, INF, fields
from megatron_xent.kernels.gpu.exponents import factor_near
from megatron_xent.kernels.gpu.logit_tiles import beyond
from megatron_xent.kernels.tables import Wanted

# A row's anchor is floor(one of its logits) + LIFT, in log2. A tile whose maximum exceeds the
# anchor by HEADROOM takes a base of its own. The two centre the usual E in bf16's range, and leave
# room for the gradient's factors.
LIFT, HEADROOM = tl.constexpr(32.0), tl.constexpr(48.0)


class TileField(IntEnum):
    """Bits of a kernel's FIELDS."""

    TOP = 1
    SUM = 2  # of E, against the tile's own base
    RESIDUAL = 4  # for an E that stays until backward, and so has the softcap's slope folded in
    GAP = 8  # the sum of E * (TOP - z)
    ARGMAX = 16
    TOTAL = 32
    BELOW_TOP = 64  # the sum of E where z < TOP
    LOGITS = 128  # has no plane. It says that the slab receives the logits, and not E


TILE = fields(TileField)


@functools.lru_cache(maxsize=64)
def tile_fields(wanted: Wanted, kept: int) -> int:
    """`kept` is RESIDUAL for an E that stays until backward, LOGITS, or 0."""
    optional = kept + TileField.GAP * wanted.entropy
    optional += TileField.ARGMAX * wanted.argmax + TileField.TOTAL * wanted.total
    return TileField.TOP + TileField.SUM + optional + TileField.BELOW_TOP * wanted.below_top


@functools.cache
def count_planes(fields: int) -> int:
    return (fields % TileField.LOGITS).bit_count()


def tops_and_sums(table: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """The first two planes."""
    return table[2 : 2 + tiles], table[2 + tiles : 2 + 2 * tiles]


@triton.jit
def plane(
    table: tl.tensor, FIELDS: tl.constexpr, FIELD: tl.constexpr, tiles: tl.tensor, N: tl.tensor
) -> tl.tensor:
    """Where a field starts: after those of lower bits."""
    LOW: tl.constexpr = FIELDS & (FIELD - 1)
    # The number of bits that are set in LOW.
    PLACE: tl.constexpr = LOW - LOW // 2 - LOW // 4 - LOW // 8 - LOW // 16 - LOW // 32
    return table + (2 + PLACE * tiles).to(tl.int64) * N


@triton.jit
def base_of(top: tl.tensor, to_log2: tl.tensor, anchor: tl.tensor) -> tl.tensor:
    """The base for logits whose maximum is `top`. An integer, so rescaling is exact."""
    exponent = top * factor_near(top * to_log2, to_log2)
    base = tl.where(exponent > anchor + HEADROOM, tl.floor(exponent), anchor)
    return tl.where(base > -INF, base, 0.0)


@triton.jit
def sum_below_top(z: tl.tensor, top: tl.tensor, factor: tl.tensor, base: tl.tensor) -> tl.tensor:
    """With exponentials of its own: registers can't hold E and a copy without its top."""
    lesser = tl.where(z < top[:, None], z, -INF)
    return tl.sum(tl.exp2(tl.fma(lesser, factor[:, None], -base[:, None])), 1)


@triton.jit
def ceiling_of(top: tl.tensor) -> tl.tensor:
    """What a tile's logits are subtracted from: their top, unless all of them are -inf."""
    return tl.where(top > -INF, top, 0.0)


@triton.jit
def rows_to_compute(N: tl.tensor, census: tl.tensor, obeys: tl.tensor) -> tl.tensor:
    """N, or 0 if the call is going to skip tokens, and so will launch again on fewer rows."""
    return tl.where(tl.load(census + CENSUS.SKIPS) * obeys != 0, 0, N)


@triton.jit
def without_label(
    z: tl.tensor, places: tl.tensor, label: tl.tensor, end: tl.tensor, label_logits: tl.tensor
) -> tl.tensor:
    """Store the labels' logits, and put -inf there and from `end` on. Columns are the tile's own.

    With the label out of the sums, 1 - p is a sum and not a difference.
    """
    at_label = beyond(places, label[:, None]) == 0
    has_label = (label >= 0) & (label < z.shape[1])
    # Blackwell adds floats in pairs of registers, so a GEMM's tile would spill. A stored row takes
    # fewer registers with floats.
    SUMMED_AS: tl.constexpr = tl.int32 if z.shape[0] > 1 else tl.float32
    picked = tl.sum(tl.where(at_label, z.to(SUMMED_AS, bitcast=True), 0), 1)
    tl.store(label_logits, picked.to(tl.float32, bitcast=True), has_label)
    z = tl.where(at_label, -INF, z)
    if end < z.shape[1]:
        z = tl.where(beyond(places, end) >= 0, -INF, z)
    return z
