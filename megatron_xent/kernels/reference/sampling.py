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
    return 0, 1


def draw(block: Product, labels: Tensor, slab: Tensor, sample: Sample) -> None:
    count, columns = slab.shape
    for rows in spans(count, max(min(_ENTRIES // columns, TILE_ROWS), 1)):
        _draw_rows(block.rows(rows), labels[rows], slab[rows], sample.rows(rows))


def _draw_rows(block: Product, labels: Tensor, slab: Tensor, sample: Sample) -> None:
    count, draws, first_id = sample.ids.shape[1] - 1, sample.draws, block.first_id
    ends = slab.abs().cumsum(1, dtype=torch.float64)
    mass = ends[:, -1]
    seeds = _seeds(block, labels, mass)
    for field in (Draw.OFFSET, Draw.BALANCE, Draw.THINNING):
        draws[field] = _mix(seeds + (field + 1) * HASH_STRIDE).double() / 2**32
    draws[Draw.STEP], draws[Draw.SUM] = mass / count, slab.sum(1, dtype=torch.float64)

    steps = torch.arange(count, device=slab.device) + draws[Draw.OFFSET, :, None]
    points = torch.cat([draws[Draw.BALANCE, :, None] * count, steps], 1) * draws[Draw.STEP, :, None]
    columns = torch.searchsorted(ends, points, right=True).clamp_(max=slab.shape[1] - 1)
    values = slab.gather(1, columns)
    ids = (columns + first_id).where(values.abs() > 0, NO_ID)
    has_label = (labels >= first_id) & (labels < first_id + slab.shape[1])
    ids[:, 0] = labels.where(has_label, ids[:, 0].where(mass.isfinite(), first_id))
    sample.ids.copy_(ids)
    sample.values.copy_(values)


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
    is_kept = (drawn != NO_ID) & (drawn != ids[:, :-1]) & (drawn != ids[:, :1])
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
