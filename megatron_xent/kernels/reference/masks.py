"""Builds and reads the bits that restrict a softmax."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import within
from megatron_xent.kernels.reference.tiles import tiles
from megatron_xent.kernels.sizes import ceil_div, round_up


def pack_bits(allowed: Tensor, order: Tensor | None, unrestricted: Tensor, out: Tensor) -> None:
    for rows, columns in tiles(len(out), allowed.shape[1]):
        tile = allowed[within(order, rows), columns] | unrestricted[rows, None]
        tile = torch.nn.functional.pad(tile, (0, round_up(tile.shape[1], 32) - tile.shape[1]))
        words = (tile.unflatten(1, (-1, 32)).long() << _places(out)).sum(2)
        out[rows, _words(columns)] = words.int()


def mark_bits(
    ids: Tensor, starts: Tensor, stops: Tensor, first_id: int, columns: int, out: Tensor
) -> None:
    lengths = stops - starts
    rows = torch.repeat_interleave(lengths)
    places = torch.arange(len(rows), device=ids.device) + (stops - lengths.cumsum(0))[rows]
    local = ids[places] - first_id
    inside = (local >= 0) & (local < columns)
    keys = (rows * (32 * out.shape[1]) + local)[inside].unique()
    bits = (torch.ones_like(keys) << keys % 32).int()
    out.zero_().view(-1).index_add_(0, keys // 32, bits)


def mark_unlisted(ids: Tensor, first_id: int, columns: int, out: Tensor) -> None:
    starts = torch.arange(len(ids), device=ids.device) * ids.shape[1]
    mark_bits(ids.flatten(), starts, starts + ids.shape[1], first_id, columns, out)
    out.bitwise_not_()


def unpack_bits(bits: Tensor, rows: slice, columns: slice) -> Tensor:
    unpacked = (bits[rows, _words(columns), None] >> _places(bits)) & 1
    return unpacked.flatten(1)[:, : columns.stop - columns.start].bool()


def _words(columns: slice) -> slice:
    return slice(columns.start // 32, ceil_div(columns.stop, 32))


def _places(like: Tensor) -> Tensor:
    return torch.arange(32, device=like.device)
