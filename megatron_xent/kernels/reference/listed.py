"""Logits at [N, K] listed ids, and their gradients. Ids outside the block are skipped."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Values, within
from megatron_xent.kernels.reference.tiles import capped_logits
from megatron_xent.kernels.sizes import spans

_ENTRIES = 4096  # bounds the gathered rows


def listed_logits(block: Block, ids: Tensor, like_gemm: bool = False) -> Tensor:
    out = block.scale.new_zeros(ids.shape)
    for rows, places, columns in _entries(ids, block.first_id, block.shape[1]):
        if isinstance(block, Values):
            out[rows, places] = block.values[within(block.order, rows), columns].to(out.dtype)
            continue
        raw = (block.hidden[rows].to(out.dtype) * block.weight[columns]).contiguous().sum(1)
        out[rows, places] = raw if block.bias is None else raw + block.bias[columns]
    return out


def finished_logits(block: Block, raw: Tensor) -> Tensor:
    return capped_logits(block, slice(None), raw)[0].double()


def listed_hidden_gradient(weight: Tensor, first_id: int, ids: Tensor, values: Tensor) -> Tensor:
    out = values.new_zeros(len(ids), weight.shape[1])
    for rows, places, columns in _entries(ids, first_id, len(weight)):
        out.index_put_((rows,), weight[columns] * values[rows, places, None], accumulate=True)
    return out


def listed_weight_gradient(
    hidden: Tensor, first_id: int, ids: Tensor, values: Tensor, weight_grad: Tensor | None,
    bias_grad: Tensor | None, add: bool,
) -> None:  # fmt: skip
    ids = ids.masked_fill(values == 0, -1)  # such a token's hidden state may be NaN
    if bias_grad is not None:
        for rows, places, columns in _entries(ids, first_id, len(bias_grad)):
            bias_grad.index_put_((columns,), values[rows, places], accumulate=True)
    if weight_grad is None:
        return
    for span in spans(len(weight_grad), _ENTRIES):
        target = weight_grad[span]
        total = torch.zeros_like(target, dtype=values.dtype)
        for rows, places, columns in _entries(ids, first_id + span.start, len(target)):
            total.index_put_((columns,), hidden[rows] * values[rows, places, None], accumulate=True)
        target.copy_(target + total if add else total)


def _entries(ids: Tensor, first_id: int, columns: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    local = ids - first_id
    rows, places = ((local >= 0) & (local < columns)).nonzero(as_tuple=True)
    for span in spans(len(rows), _ENTRIES):
        yield rows[span], places[span], local[rows[span], places[span]]
