"""A block's softmax statistics and their gradient."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.reference.masks import unpack_bits
from megatron_xent.kernels.reference.operands import add_slots
from megatron_xent.kernels.reference.sampling import draw
from megatron_xent.kernels.reference.tiles import (
    TILE_COLUMNS,
    TILE_ROWS,
    capped_logits,
    is_label,
    raw_logits,
    tiles,
)
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.sparse import NO_ID, Sample
from megatron_xent.kernels.tables import (
    LOG2E,
    TOP_TOLERANCE,
    Census,
    Coefficient,
    Summary,
    Wanted,
    keeps_logits,
)


def summary_bytes(weight: Tensor | None, wanted: Wanted) -> tuple[int, int]:
    return 8, TILE_COLUMNS


def describe_forward(weight: Tensor) -> str:
    return "plain torch"


def summarize(
    block: Block,
    labels: Tensor,
    bits: Tensor | None,
    wanted: Wanted,
    out: Tensor,
    exponentials: Tensor | None = None,
    values: Tensor | None = None,
    census: Tensor | None = None,
    sample: Sample | None = None,
) -> None:
    if census is not None and census[Census.SKIPS]:
        return
    for rows in spans(block.shape[0], TILE_ROWS):
        table = out[:, rows].zero_()
        table[[Summary.REST, Summary.LABEL, Summary.TOP]] = -torch.inf
        table[Summary.BELOW_TOP :] = -torch.inf
        tops = []
        for columns in spans(block.shape[1], TILE_COLUMNS):
            raw = raw_logits(block, rows, columns)
            if values is not None:
                values[rows, columns] = raw
            logits, slope = capped_logits(block, rows, raw)
            if wanted.total:
                table[Summary.TOTAL] += logits.sum(1, dtype=torch.float64)
            if bits is not None:
                logits = logits.where(unpack_bits(bits, rows, columns), -torch.inf)
            at_label = is_label(labels[rows], block.first_id, columns)
            label = logits.where(at_label, -torch.inf).amax(1)
            table[Summary.LABEL] = table[Summary.LABEL].maximum(label)
            rest = logits.masked_fill_(at_label, -torch.inf)
            powers, top = _merge_tile(table, rest, block.first_id + columns.start, wanted)
            if exponentials is not None and columns.start < exponentials.shape[1]:
                kept = exponentials[rows, columns]
                if sample is None and keeps_logits(kept.dtype, block.softcap, wanted):
                    assert block.softcap is not None  # no slab is in fp16 here
                    capped = torch.tanh(raw / block.softcap) * block.softcap
                    kept.copy_(capped.where(rest != -torch.inf, -torch.inf)[:, : kept.shape[1]])
                else:
                    kept.copy_((powers * slope if sample is None else powers)[:, : kept.shape[1]])
                    tops.append((kept, top))

        top, is_finite = table[Summary.TOP], table[Summary.REST].isfinite()
        table[Summary.BASE] = top.where(is_finite, 0)
        for kept, tile_top in tops:
            factor = (tile_top - table[Summary.BASE]).exp().to(kept.dtype)
            kept.mul_(factor[:, None]).masked_fill_(~is_finite[:, None], 0)
    if sample is not None:
        assert isinstance(block, Product) and exponentials is not None
        draw(block, labels, exponentials, sample)
        # E is 0 in a row that is not finite, which needs some id for its NaN to reach dW.
        balancing, is_spoiled = sample.ids[:, 0], ~(out[Summary.REST] < torch.inf)
        balancing.masked_fill_(is_spoiled & (balancing == NO_ID), block.first_id)


def _merge_tile(
    table: Tensor, rest: Tensor, first_id: int, wanted: Wanted
) -> tuple[Tensor, Tensor]:
    """Merge a tile into its rows' summary. Returns exp(z - top), and the tile's top."""
    top, column = rest.max(1) if wanted.argmax else (rest.amax(1), None)
    below = rest - top.masked_fill(top == -torch.inf, 0)[:, None]
    powers = below.exp()
    total, top = powers.sum(1, dtype=torch.float64), top.double()
    old_rest, old_top, tile_rest = table[Summary.REST], table[Summary.TOP], top + total.log()
    new_rest, new_top = torch.logaddexp(old_rest, tile_rest), old_top.maximum(top)
    if wanted.entropy:
        gap = -times(powers, below).sum(1, dtype=torch.float64) / total
        old = times((old_rest - new_rest).exp(), table[Summary.GAP] + (new_top - old_top))
        new = times((tile_rest - new_rest).exp(), gap + (new_top - top))
        table[Summary.GAP] = (old + new).masked_fill(new_rest == -torch.inf, 0)
    if wanted.below_top:
        under = top + powers.masked_fill(below == 0, 0).sum(1, dtype=torch.float64).log()
        table[Summary.BELOW_TOP] = torch.logaddexp(
            table[Summary.BELOW_TOP].where(old_top == new_top, old_rest),
            under.where(top == new_top, tile_rest),
        )
    if column is not None:
        table[Summary.ARGMAX] = table[Summary.ARGMAX].where(top <= old_top, column + first_id)
    table[Summary.REST], table[Summary.TOP] = new_rest, new_top
    return powers, top


def softmax_gradient(
    block: Block,
    labels: Tensor,
    bits: Tensor | None,
    coefficients: Tensor,
    is_plain: bool,
    out: Tensor,
    add: bool,
    residual: Tensor | None,
    whole_sums: bool,
) -> None:
    for rows, columns in tiles(*block.shape):
        logits, slope = capped_logits(block, rows, raw_logits(block, rows, columns))
        table = coefficients[:, rows, None]
        exponents = (logits - table[Coefficient.BASE]) * LOG2E
        skipped = is_label(labels[rows], block.first_id, columns)
        if bits is not None:
            skipped |= ~unpack_bits(bits, rows, columns)
        gradient = _gradient(exponents.exp2(), None if is_plain else exponents, table) * slope
        gradient.masked_fill_(skipped | (table[Coefficient.SCALE] == 0), 0)
        out[rows, columns] = out[rows, columns] + gradient if add else gradient
    if residual is not None:
        residual.zero_()


def gradient_from_kept(
    kept: Values,
    labels: Tensor,
    coefficients: Tensor,
    residual: Tensor,
    *,
    holds_e: bool,
    is_plain: bool,
    fills_slot: bool,
    summed_columns: int,
) -> None:
    for rows, columns in tiles(*kept.shape):
        stored, table = kept.values[rows, columns], coefficients[:, rows, None]
        if holds_e:
            gradient = _gradient(stored, stored.log2(), table)
        else:
            exponents = (stored * kept.scale[rows, None] - table[Coefficient.BASE]) * LOG2E
            gradient = _gradient(exponents.exp2(), None if is_plain else exponents, table)
            if kept.softcap is not None:
                gradient *= (1 - (stored / kept.softcap).square()).clamp(min=0)
        skipped = is_label(labels[rows], kept.first_id, columns) | (table[Coefficient.SCALE] == 0)
        stored.copy_(gradient.masked_fill_(skipped, 0))
    if fills_slot:
        slots = coefficients[Coefficient.SLOT, :, None]
        add_slots(kept.values, kept.first_id, labels[:, None], slots, None)
    residual.zero_()


def _gradient(powers: Tensor, exponents: Tensor | None, table: Tensor) -> Tensor:
    if exponents is None:
        return powers * table[Coefficient.LINEAR]
    below = exponents - table[Coefficient.TOP]
    # A confident row's gradient is smaller than the rounding error of its top exponent.
    below.masked_fill_((below > -TOP_TOLERANCE[powers.dtype]) | (powers == 0), 0)
    factor = table[Coefficient.LINEAR] + table[Coefficient.LOG] * below
    return powers * factor + table[Coefficient.CONSTANT]
