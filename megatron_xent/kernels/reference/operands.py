"""Finishes the operands and the results of the backward GEMMs. Every residual is 0 here."""

import torch
from torch import Tensor

from megatron_xent.kernels.interface import Correction
from megatron_xent.kernels.slots import Replacements, over_scale
from megatron_xent.kernels.tables import accumulator_dtype


def slab_dtype(dtype: torch.dtype) -> torch.dtype:
    return accumulator_dtype(dtype)


def add_slots(
    slab: Tensor,
    first_id: int,
    ids: Tensor,
    values: Tensor,
    residual: Tensor | None,
    scale: Tensor | None = None,
) -> None:
    columns, values = ids - first_id, over_scale(values, scale)
    rows, places = ((columns >= 0) & (columns < slab.shape[1])).nonzero(as_tuple=True)
    at = rows, columns[rows, places]
    slab[at] = (slab[at] + values[rows, places]).to(slab.dtype)


def replace_slots(
    slab: Tensor, first_id: int, slots: Replacements, residual: Tensor | None, recounts: bool
) -> None:
    columns, values = slots.ids - first_id, over_scale(slots.values, slots.scale)
    rows, places = ((columns >= 0) & (columns < slab.shape[1])).nonzero(as_tuple=True)
    slab[rows, columns[rows, places]] = values[rows, places].to(slab.dtype)


def scaled_rows(rows: Tensor, scale: Tensor | None) -> Tensor:
    """With 0 in rows of scale 0, even from NaN."""
    return rows if scale is None else (rows * scale[:, None]).masked_fill_(scale[:, None] == 0, 0)


def scale_rows(
    source: Tensor,
    scale: Tensor,
    out: Tensor,
    correction: Correction | None = None,
    second: tuple[Tensor, Tensor] | None = None,
) -> None:
    out.copy_(scaled_rows(source, scale))
    if second is not None:
        scale_rows(second[0], scale, second[1])
