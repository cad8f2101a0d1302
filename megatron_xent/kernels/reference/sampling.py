"""Draws from the rows of a slab as the kernels do, but from one cumulative sum without tiles."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.reference.tiles import TILE_ROWS
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.sparse import HASH_FACTORS, HASH_STRIDE, NO_ID, Draw, Sample

_WORD = 2**32 - 1
_ENTRIES = 1 << 20  # at a time, which bounds the fp64 temporaries


def draw_bytes(weight: Tensor) -> tuple[int, int]:
    return 0, 1  # like all temporaries here, its own are of a fixed size


def draw(block: Product, labels: Tensor, slab: Tensor, sample: Sample) -> None:
    count, columns = slab.shape
    for rows in spans(count, max(min(_ENTRIES // columns, TILE_ROWS), 1)):
        _draw_rows(block.rows(rows), labels[rows], slab[rows], sample.rows(rows))


def _draw_rows(block: Product, labels: Tensor, slab: Tensor, sample: Sample) -> None:
    count, draws, first_id = sample.ids.shape[1] - 1, sample.draws, block.first_id
    draws[Draw.SUM] = slab.sum(1, dtype=torch.float64)
    has_label = (labels >= first_id) & (labels < first_id + slab.shape[1])
    largest, column = slab.abs().max(1)
    sample.ids[:, 0] = labels.where(has_label, (column + first_id).masked_fill(largest == 0, NO_ID))
    slab = slab.scatter(1, (labels - first_id).where(has_label, column)[:, None], 0)

    ends = slab.abs().cumsum(1, dtype=torch.float64)
    seeds, draws[Draw.STEP] = _seeds(block, labels, ends[:, -1]), ends[:, -1] / count
    draws[Draw.OFFSET] = _mix(seeds).double() / 2**32
    draws[Draw.THINNING] = _mix(seeds + HASH_STRIDE).double() / 2**32
    steps = torch.arange(count, device=slab.device) + draws[Draw.OFFSET, :, None]
    columns = torch.searchsorted(ends, steps * draws[Draw.STEP, :, None], right=True)
    values = slab.gather(1, columns.clamp_(max=slab.shape[1] - 1))
    sample.ids[:, 1:] = (columns + first_id).where(values.abs() > 0, NO_ID)
    sample.values[:, 1:] = values


def _seeds(block: Product, labels: Tensor, mass: Tensor) -> Tensor:
    words = block.hidden.to(block.scale.dtype).contiguous().view(torch.int32).long()
    places = torch.arange(words.shape[1], device=words.device)
    seeds = _mix(_mix(words + places * HASH_STRIDE).sum(1) + labels)
    return _mix(_mix(seeds + block.first_id) + mass.float().view(torch.int32))


def _mix(words: Tensor) -> Tensor:
    """Of the low 32 bits, which an int64 product keeps even as it wraps."""
    words = words & _WORD
    words = (words ^ words >> 16) * HASH_FACTORS[0] & _WORD
    words = (words ^ words >> 13) * HASH_FACTORS[1] & _WORD
    return words ^ words >> 16


def settle(sample: Sample, shares: Tensor | None) -> Sample:
    ids, values, draws = sample.ids, sample.values[:, 1:], sample.draws[:, :, None]
    drawn, step = ids[:, 1:], draws[Draw.STEP]
    is_kept = (drawn != NO_ID) & (drawn != ids[:, :-1])
    sizes = values.abs().maximum(step)
    if shares is not None:
        step = step / shares[:, None]
        chances = (sizes / step).clamp(max=1).where(is_kept, 0)
        ends = chances.cumsum(1) + draws[Draw.THINNING]
        is_kept &= (chances == 1) | (ends.floor() > (ends - chances).floor())
        sizes = sizes.maximum(step)
    values = sizes.copysign(values).where(is_kept, 0).to(values.dtype)
    balance = (draws[Draw.SUM] - values.sum(1, keepdim=True, dtype=draws.dtype)).to(values.dtype)
    order = (~is_kept).sort(dim=1, stable=True).indices
    return Sample(
        torch.cat([ids[:, :1], drawn.where(is_kept, NO_ID).gather(1, order)], 1),
        torch.cat([balance, values.gather(1, order)], 1),
        sample.draws,
        1 + is_kept.sum(1, dtype=torch.int32),
    )
