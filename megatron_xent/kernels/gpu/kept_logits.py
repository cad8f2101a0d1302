"""How a slab holds capped logits from forward to backward.

In 16 bits, an entry is its depth under its tile's top, as an exponent of 2. That is a float with
no sign, 4 bits of exponent and 12 of mantissa. So the likely ids are the most precise, and so are
those of a flat row, or next to a softcap. The tops follow the row's columns in fp32.
An fp32 slab holds the logits themselves.
"""

import triton
import triton.language as tl

from megatron_xent.kernels.gpu.instructions import high_halves, saturated_difference
from megatron_xent.kernels.sizes import TOPS_ALIGNMENT

_TOPS_ALIGNMENT = tl.constexpr(TOPS_ALIGNMENT)
_DEEPEST = tl.constexpr(256.0)  # from here on E is 0 in fp32, whatever the top
# The float is depth / DEEPEST + LEAST. In fp32, its sign and the first four bits of its exponent
# are always those of LEAST, so an entry is the next 16 bits.
_LEAST, _LEAST_BITS = tl.constexpr(2.0**-15), tl.constexpr((127 - 15) << 23)
_COMMON_BITS = tl.constexpr(5)


@triton.jit
def packed_logits(
    z: tl.tensor, ceiling: tl.tensor, to_log2: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """A tile's entries for a slab of DTYPE."""
    if tl.float32 != DTYPE:
        # With ceiling - z, the compiler would keep that alive for the entropy, and spill.
        share = saturated_difference(_LEAST, z - ceiling, to_log2 * (1 / _DEEPEST))
        bits = (share.to(tl.int32, bitcast=True) << _COMMON_BITS) + 0x8000  # to the nearest
        z = high_halves(bits).to(DTYPE, bitcast=True)
    return z


@triton.jit
def _tops_of(row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Where the tops are, from the start of a 16-bit row that keeps so many columns."""
    start = tl.cdiv(columns, _TOPS_ALIGNMENT) * _TOPS_ALIGNMENT
    return row.to(tl.pointer_type(tl.float32)) + start // 2


@triton.jit
def store_tops(
    row: tl.tensor, columns: tl.tensor, tiles: tl.tensor, tops: tl.tensor, is_kept: tl.tensor
) -> None:
    if row.dtype.element_ty != tl.float32:
        tl.store(_tops_of(row, columns) + tiles, tops, is_kept)


@triton.jit
def unpacked_logits(
    entries: tl.tensor, row: tl.tensor, start: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tops and depths of a row's [1, BN] entries from `start` on, for tiles of WIDTH."""
    if entries.dtype == tl.float32:
        tops, depths = entries, tl.zeros_like(entries)
    else:
        COUNT: tl.constexpr = entries.shape[1] // WIDTH
        tiles = start // WIDTH + tl.arange(0, COUNT)[:, None]
        tops = tl.load(_tops_of(row, columns) + tiles, tiles * WIDTH < columns, other=0.0)
        tops = tops.broadcast_to(COUNT, WIDTH).reshape(entries.shape)
        bits = entries.to(tl.uint16, bitcast=True).to(tl.int32)
        bits = (bits << (16 - _COMMON_BITS)) + _LEAST_BITS
        depths = tl.fma(bits.to(tl.float32, bitcast=True), _DEEPEST, -_LEAST * _DEEPEST)
    return tops, depths
