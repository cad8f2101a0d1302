"""Walks a block in tiles of a fixed size, which bounds every temporary."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Values, within
from megatron_xent.kernels.sizes import spans

TILE_ROWS, TILE_COLUMNS = 128, 2048
_LEAST_COLUMNS = 32  # BLAS sums a sliver in another order, so recomputing it would give other bits


def tiles(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    for row_span in spans(rows, TILE_ROWS):
        for column_span in spans(columns, TILE_COLUMNS):
            yield row_span, column_span


def raw_logits(block: Block, rows: slice, columns: slice) -> Tensor:
    """Before softcap and temperature. It may be a view of the caller's tensor."""
    dtype = block.scale.dtype
    if isinstance(block, Values):
        values = block.values[within(block.order, rows), columns].to(dtype).contiguous()
        return values.log() if block.are_probabilities else values
    # BLAS orders its sums by shape, so every token gets a GEMM of the same one.
    hidden = block.scale.new_zeros(TILE_ROWS, block.hidden.shape[1])
    count = rows.stop - rows.start
    hidden[:count] = block.hidden[rows]
    weight = block.weight[columns].to(dtype).contiguous()
    if (width := len(weight)) < _LEAST_COLUMNS:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, _LEAST_COLUMNS - width))
    raw = (hidden @ weight.T)[:count, :width].contiguous()
    return raw if block.bias is None else raw + block.bias[columns]


def capped_logits(block: Block, rows: slice, raw: Tensor) -> tuple[Tensor, Tensor | float]:
    """The logits, and the softcap's slope at them."""
    return finish(raw, block.scale[rows], block.softcap)


def finish(raw: Tensor, scale: Tensor, softcap: float | None) -> tuple[Tensor, Tensor | float]:
    if softcap is None:
        return raw * scale[:, None], 1.0
    tanh = torch.tanh(raw / softcap)
    return tanh * softcap * scale[:, None], 1 - tanh.square()


def is_label(labels: Tensor, first_id: int, columns: slice) -> Tensor:
    ids = torch.arange(first_id + columns.start, first_id + columns.stop, device=labels.device)
    return labels[:, None] == ids
