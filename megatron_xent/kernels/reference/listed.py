"""Logits at [N, K] listed ids. Ids outside the block are skipped."""

from collections.abc import Iterator

from torch import Tensor

from megatron_xent.kernels.blocks import Block, Values, within
from megatron_xent.kernels.reference.tiles import capped_logits
from megatron_xent.kernels.sizes import spans

ENTRIES = 4096  # bounds the gathered rows


def listed_logits(block: Block, ids: Tensor, like_gemm: bool = False) -> Tensor:
    out = block.scale.new_zeros(ids.shape)
    for rows, places, columns in places_within(ids, block.first_id, block.shape[1]):
        if isinstance(block, Values):
            out[rows, places] = block.values[within(block.order, rows), columns].to(out.dtype)
            continue
        raw = (block.hidden[rows].to(out.dtype) * block.weight[columns]).contiguous().sum(1)
        out[rows, places] = raw if block.bias is None else raw + block.bias[columns]
    return out


def finished_logits(block: Block, raw: Tensor) -> Tensor:
    return capped_logits(block, slice(None), raw)[0].double()


def places_within(
    ids: Tensor, first_id: int, columns: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    local = ids - first_id
    rows, places = ((local >= 0) & (local < columns)).nonzero(as_tuple=True)
    for span in spans(len(rows), ENTRIES):
        yield rows[span], places[span], local[rows[span], places[span]]
