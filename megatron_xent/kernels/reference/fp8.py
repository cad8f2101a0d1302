"""The FP8 backward's primitives. They round as the kernels do, but a tail stays in its slab's
dtype and layout."""

import torch
from torch import Tensor

from megatron_xent.kernels.fp8 import (
    LEAST_TOP,
    MOST_HEAVY,
    NO_COLUMN,
    OPERAND_LIMIT,
    TAIL_LIMIT,
    Operand,
    SplitSlab,
)
from megatron_xent.kernels.matmul import matmul_into
from megatron_xent.kernels.reference.operands import scaled_rows
from megatron_xent.kernels.reference.tiles import TILE_ROWS
from megatron_xent.kernels.sizes import spans


def why_not_fp8(weight: Tensor) -> str | None:
    return None


def split_slab(slab: Tensor, thresholds: Tensor) -> SplitSlab:
    pieces = [_split_rows(slab[rows], thresholds[rows]) for rows in spans(len(slab), TILE_ROWS)]
    return SplitSlab(slab, *map(torch.cat, zip(*pieces, strict=True)))


def _split_rows(slab: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    """Rounds in place, and returns the other fields of `SplitSlab`."""
    unit = thresholds / TAIL_LIMIT
    scaled = slab * unit.reciprocal()[:, None]
    is_heavy = scaled.abs() >= TAIL_LIMIT
    places = is_heavy.cumsum(1) - 1
    rows, columns = (is_heavy & (places < MOST_HEAVY)).nonzero(as_tuple=True)
    heavy_values = unit.new_zeros(len(slab), MOST_HEAVY)
    heavy_columns = torch.full_like(heavy_values, NO_COLUMN, dtype=torch.int32)
    heavy_columns[rows, places[rows, columns]] = columns.int()
    heavy_values[rows, places[rows, columns]] = slab[rows, columns].float()

    slab.copy_(scaled.masked_fill_(is_heavy, 0).to(torch.float8_e5m2))
    mass, rounded_mass = scaled.abs().sum(1), slab.abs().sum(1, dtype=torch.float32)
    units = unit * (mass / rounded_mass).where(rounded_mass != 0, 1)
    units.masked_fill_(places[:, -1] >= MOST_HEAVY, torch.nan)
    return units, unit * scaled.sum(1), heavy_columns, heavy_values


def fp8_operand(matrix: Tensor, centre: Tensor | None, scale: Tensor | None) -> Operand:
    exact = scaled_rows(matrix.float() if centre is None else matrix - centre, scale)
    tops = exact.abs().amax(0).clamp_(min=LEAST_TOP)
    factors = torch.full_like(tops, OPERAND_LIMIT) / tops
    return Operand((exact * factors).T.to(torch.float8_e4m3fn), tops)


def add_tail_hidden_product(out: Tensor, tail: Tensor, units: Tensor, weight: Operand) -> None:
    out += (tail.float() @ _widened(weight)) * units[:, None]


def tail_weight_product(out: Tensor, tail: Tensor, hidden: Operand, add: bool) -> None:
    matmul_into(out, tail.T, _widened(hidden), add=add)


def _widened(operand: Operand) -> Tensor:
    return operand.values.T.float() * (operand.tops / OPERAND_LIMIT)
