"""Finds each row's K largest logits exactly, in one pass over them.

Cut a row into groups of neighbours. Its K largest lie in the K groups whose maxima are largest,
wherever they cluster. So one selection picks those groups, and a second picks among their members.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Values
from megatron_xent.kernels.gpu.jit import kernel
from megatron_xent.kernels.gpu.logit_tiles import (
    Stored,
    load_values,
    row_and_start,
    stored_arguments,
)
from megatron_xent.kernels.sizes import ceil_div

_LEAST, _MOST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
_READ_COLUMNS = 4096
_FEWEST_HELD, _MOST_HELD, _KEYS_A_WARP = 2048, 16384, 1024
_WIDE_GROUP, _NARROW_GROUP = 32, 8  # in fp32, a cache line and a sector


@triton.jit
def _keys(raw: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do. -0 is 0, NaN the largest, and absent the least."""
    bits = raw.to(tl.int32, bitcast=True)
    keys = tl.where(raw != raw, _MOST, tl.where(bits < 0, -(bits & _MOST), bits))
    return tl.where(present, keys, _LEAST)


@kernel("stored", "V")
def _group_maxima(
    stored: Stored,
    order: tl.tensor,
    out: tl.tensor,
    V: tl.tensor,
    BN: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, start = row_and_start(V, BN)
    groups, count = start // GROUP + tl.arange(0, BN // GROUP), tl.cdiv(V, GROUP)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    keys = _keys(load_values(stored, order, row, columns, V, False), columns < V)
    tl.store(out + row * count + groups, tl.max(keys, 1), groups < count)


@triton.jit
def _candidates(
    maxima: tl.tensor,
    stored: Stored,
    order: tl.tensor,
    groups: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    V: tl.tensor,
    BL: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A piece of a row's keys, and their names: of all groups, or of the members of `groups`."""
    places = start + tl.arange(0, BL)
    if groups is None:
        names, keys = places, tl.load(maxima + row * length + places, places < length, other=_LEAST)
    else:
        group = tl.load(groups + row * (length // GROUP) + places // GROUP, places < length)
        names = tl.where(places < length, group * GROUP + places % GROUP, V)
        keys = _keys(load_values(stored, order, row, names, V, False), names < V)
    return keys, names


@kernel("stored")
def _select(
    maxima: tl.tensor,
    stored: Stored,
    order: tl.tensor,
    groups: tl.tensor,
    length: tl.tensor,
    V: tl.tensor,
    first_id: tl.tensor,
    out: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    K: tl.tensor,
    BL: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Store the names of a row's K largest keys, in rising order. Ties go to the first."""
    row = tl.program_id(0).to(tl.int64)
    held, _ = _candidates(maxima, stored, order, groups, row, 0, length, V, BL, GROUP)

    # Bisect, until exactly K keys are at least `low`, or the K-th key is `low`.
    low, high = tl.full((), _LEAST, tl.int64), tl.full((), _MOST, tl.int64) + 1
    above = tl.full((), 0, tl.int32)  # how many keys are at least `high`
    while (high - low > 1) & (above < K):
        middle = (low + high) >> 1
        counts = (held >= middle.to(tl.int32)).to(tl.int32)
        for start in range(BL, length, BL):
            keys, _ = _candidates(maxima, stored, order, groups, row, start, length, V, BL, GROUP)
            counts += (keys >= middle.to(tl.int32)).to(tl.int32)
        count = tl.sum(counts)
        low, high = tl.where(count > K, middle, low), tl.where(count > K, high, middle)
        above = tl.where(count > K, above, count)

    edge, ties_left, taken = (high - 1).to(tl.int32), K - above, tl.full((), 0, tl.int32)
    for start in range(0, length, BL):
        keys, names = _candidates(maxima, stored, order, groups, row, start, length, V, BL, GROUP)
        is_taken = keys > edge
        if ties_left > 0:
            ties = (keys == edge).to(tl.int32)
            is_taken |= (ties != 0) & (tl.cumsum(ties) <= ties_left)
            ties_left -= tl.sum(ties)
        at = row * stride + taken + tl.cumsum(is_taken.to(tl.int32)) - 1
        tl.store(out + at, names + first_id, is_taken)
        if logits is not None:
            bits = tl.where(keys < 0, -keys | _LEAST, keys)
            tl.store(logits + at, bits.to(tl.float32, bitcast=True), is_taken)
        taken += tl.sum(is_taken.to(tl.int32))


def _group_width(columns: int, count: int) -> int:
    """Whichever leaves the two selections fewer keys."""
    return _WIDE_GROUP if count * _WIDE_GROUP * _NARROW_GROUP <= columns else _NARROW_GROUP


def _held_keys(length: int) -> int:
    """Every step of a bisection reads again the keys that registers don't hold."""
    return min(max(1 << (length - 1).bit_length(), _FEWEST_HELD), _MOST_HELD)


def ranking_bytes(columns: int, count: int) -> int:
    return 4 * (ceil_div(columns, _NARROW_GROUP) + count)


def largest_logits(block: Values, count: int) -> tuple[Tensor, Tensor]:
    rows, columns = block.shape
    logits = block.scale.new_empty(rows, count)
    ids = logits.new_empty(rows, count, dtype=torch.int32)
    (stored, order, _), width = stored_arguments(block), _group_width(columns, count)
    maxima = ids.new_empty(rows, ceil_div(columns, width))
    groups = ids.new_empty(rows, min(count, maxima.shape[1]))
    _group_maxima(
        rows * ceil_div(columns, _READ_COLUMNS), stored, order, maxima, columns, _READ_COLUMNS,
        width,
    )  # fmt: skip
    held = _held_keys(maxima.shape[1])
    _select(
        rows, maxima, None, None, None, maxima.shape[1], columns, 0, groups, None,
        groups.stride(0), groups.shape[1], held, width, num_warps=held // _KEYS_A_WARP,
    )  # fmt: skip
    held = _held_keys(groups.shape[1] * width)
    _select(
        rows, None, stored, order, groups, groups.shape[1] * width, columns, block.first_id, ids,
        logits, ids.stride(0), count, held, width, num_warps=held // _KEYS_A_WARP,
    )  # fmt: skip
    return logits, ids
