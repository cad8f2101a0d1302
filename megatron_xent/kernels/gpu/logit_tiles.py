"""What kernels do to a tile of raw logits before any loss: load it and mask it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Values

_WIDEST_MMA = tl.constexpr(256)  # columns


class Stored(NamedTuple):
    """Raw logits in memory, as a kernel takes them."""

    raw: Any
    row_stride: Any
    column_stride: Any
    softcap: Any


def stored_arguments(block: Values) -> tuple[Stored, Tensor | None, Tensor]:
    """A kernel's `stored`, `order` and `scales`."""
    row_stride, column_stride = block.values.stride()
    return Stored(block.values, row_stride, column_stride, block.softcap), block.order, block.scale


def with_words(bits: Tensor | None) -> tuple[Tensor | None, int]:
    """A kernel's `bits` and `words`."""
    return bits, 0 if bits is None else bits.shape[1]


@triton.jit
def row_and_start(V: tl.tensor, BN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, and its first column, in a flat grid of [1, BN] tiles."""
    tiles = tl.cdiv(V, BN)
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BN


@triton.jit
def load_values(
    stored: Stored, order: tl.tensor, row: tl.tensor, columns: tl.tensor, V: tl.tensor,
    PROBABILITIES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Raw logits in fp32, 0 past the last column."""
    if order is not None:
        row = tl.load(order + row)
    at = stored.raw + row * stored.row_stride + columns.to(tl.int64) * stored.column_stride
    raw = tl.load(at, columns < V, other=1.0 if PROBABILITIES else 0.0).to(tl.float32)
    if PROBABILITIES:
        raw = tl.log(raw)
    return raw


@triton.jit
def allowed_columns(
    bits: tl.tensor, words: tl.tensor, rows: tl.tensor, N: tl.tensor, start: tl.tensor,
    BN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, BN] of a mask's bits."""
    places = start // 32 + tl.arange(0, BN // 32)
    inside = (rows < N)[:, None] & (places < words)[None, :]
    packed = tl.load(bits + rows.to(tl.int64)[:, None] * words + places[None, :], inside, other=0)
    flags = packed[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
    return flags.reshape(rows.shape[0], BN) != 0


@triton.jit
def beyond(places: tl.tensor, column: tl.tensor) -> tl.tensor:
    """places - column, for the `places` 0, 1, ... of a tile's columns.

    In Hopper's MMA result, bits 1 and 2 of a place come from the thread, and the rest are constant.
    Apart they need one register. Together, the compiler keeps all 64 places alive across tiles.
    A piece of a stored row is laid out otherwise, and parting its places would cost registers.
    """
    FROM_THREAD: tl.constexpr = 0b110 if places.shape[1] <= _WIDEST_MMA else 0
    return (places & ~FROM_THREAD) - (column - (places & FROM_THREAD))


@triton.jit
def label_columns(
    labels: tl.tensor, rows: tl.tensor, N: tl.tensor, first_id: tl.tensor, V: tl.tensor
) -> tl.tensor:
    """Each row's label as a column of this block, or -1 if it is elsewhere."""
    columns = tl.load(labels + rows, rows < N, other=-1) - first_id
    return tl.where((columns >= 0) & (columns < V), columns, -1).to(tl.int32)
