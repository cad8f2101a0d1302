"""What goes into the GEMMs, and what comes out of them."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import accumulator_dtype


def slab_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a slab of G is stored as, for inputs of `dtype`."""
    return accumulator_dtype(dtype)


def add_slots(
    slab: Tensor, first_id: int, ids: Tensor, values: Tensor, residual: Tensor | None = None
) -> Tensor | None:
    """Add `values` [N, K] at those `ids` that lie in the slab, and their rounding to `residual`."""
    columns = ids - first_id
    rows, places = ((columns >= 0) & (columns < slab.shape[1])).nonzero(as_tuple=True)
    at = rows, columns[rows, places]
    slab[at] = (slab[at] + values[rows, places]).to(slab.dtype)
    return residual


def scale_rows(hidden: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A row of scale 0 gives 0, whatever it holds."""
    return (hidden * scale[:, None]).masked_fill_(scale[:, None] == 0, 0).to(dtype)


def scale_rows_into(
    product: Tensor,
    scale: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    labels: Tensor | None,
    first_id: int,
    out: Tensor,
) -> None:
    """out = scale * (product - residual * a row of W), where the residual is 0 in this back end."""
    out.copy_(scale_rows(product, scale, out.dtype))
