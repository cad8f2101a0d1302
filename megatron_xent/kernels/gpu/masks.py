"""Builds the bits that restrict a softmax."""

import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import row_and_start
from megatron_xent.kernels.sizes import ceil_div

_PACKED_COLUMNS, _MARKED_IDS, _FILLED_WORDS = 4096, 256, tl.constexpr(1024)


@kernel("allowed", "strides", "V")
def _pack_bits(
    allowed: tl.tensor,
    strides: tl.tuple,
    order: tl.tensor,
    unrestricted: tl.tensor,
    out: tl.tensor,
    words: tl.tensor,
    V: tl.tensor,
    BN: tl.constexpr,
) -> None:
    row, start = row_and_start(V, BN)
    places, shifts = start // 32 + tl.arange(0, BN // 32), tl.arange(0, 32)[None, :]
    columns = places[:, None] * 32 + shifts
    source_row = row if order is None else tl.load(order + row)
    at = allowed + source_row * strides[0] + columns.to(tl.int64) * strides[1]
    flags = tl.load(at, columns < V, other=False).to(tl.int32)
    packed = tl.where(tl.load(unrestricted + row), -1, tl.sum(flags << shifts, 1))
    tl.store(out + row * words + places, packed, places < words)


def pack_bits(allowed: Tensor, order: Tensor | None, unrestricted: Tensor, out: Tensor) -> None:
    rows, columns = len(out), allowed.shape[1]
    _pack_bits(
        rows * ceil_div(columns, _PACKED_COLUMNS), allowed, allowed.stride(), order, unrestricted,
        out, out.shape[1], columns, _PACKED_COLUMNS,
    )  # fmt: skip


@kernel("out", "words")
def _mark_bits(
    ids: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    K: tl.tensor,
    first_id: tl.tensor,
    out: tl.tensor,
    words: tl.tensor,
    V: tl.tensor,
    BK: tl.constexpr,
) -> None:
    """Without `starts`, each row lists K ids, and the bits are those of all others."""
    row = tl.program_id(0).to(tl.int64)
    out += row * words
    for word in range(0, words, _FILLED_WORDS):
        along = word + tl.arange(0, _FILLED_WORDS)
        tl.store(out + along, -1 if starts is None else 0, along < words)
    tl.debug_barrier()  # other threads change these words
    if starts is None:
        first, stop = row * K, row * K + K
    else:
        first, stop = tl.load(starts + row), tl.load(stops + row)
    # Setting a bit commutes, so the atomics give one result in any order.
    for start in range(first, stop, BK):
        places = start + tl.arange(0, BK)
        columns = (tl.load(ids + places, places < stop, other=-1) - first_id).to(tl.int32)
        inside = (columns >= 0) & (columns < V)
        at, bit = out + columns // 32, 1 << (columns & 31)
        if starts is None:
            tl.atomic_and(at, bit ^ -1, inside, sem="relaxed")
        else:
            tl.atomic_or(at, bit, inside, sem="relaxed")


def mark_bits(
    ids: Tensor, starts: Tensor, stops: Tensor, first_id: int, columns: int, out: Tensor
) -> None:
    rows, words = out.shape
    _mark_bits(rows, ids, starts, stops, 0, first_id, out, words, columns, _MARKED_IDS)


def mark_unlisted(ids: Tensor, first_id: int, columns: int, out: Tensor) -> None:
    rows, words = out.shape
    _mark_bits(rows, ids, None, None, ids.shape[1], first_id, out, words, columns, _MARKED_IDS)
