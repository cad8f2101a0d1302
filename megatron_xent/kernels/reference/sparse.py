"""The two products of a sparse G."""

import torch
from torch import Tensor

from megatron_xent.kernels.reference.listed import ENTRIES, places_within
from megatron_xent.kernels.reference.operands import scaled_rows
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.sparse import NO_ID, Entries


def sparse_hidden_product(
    out: Tensor,
    entries: Entries,
    weight: Tensor,
    add: bool,
    rank_one: tuple[Tensor, Tensor] | None = None,
) -> None:
    ids, values, first_id, scale, _ = entries
    total = values.new_zeros(out.shape) if rank_one is None else torch.outer(*rank_one)
    for rows, places, columns in places_within(ids, first_id, len(weight)):
        total.index_put_((rows,), weight[columns] * values[rows, places, None], accumulate=True)
    total = scaled_rows(total, scale)
    out.copy_(out + total if add else total)


def sparse_weight_product(
    out: Tensor | None,
    bias_out: Tensor | None,
    entries: Entries,
    hidden: Tensor,
    add: bool,
    shared_row: Tensor | None = None,
) -> None:
    values, first_id = scaled_rows(entries.values, entries.scale), entries.first_id
    is_idle = values == 0 if entries.scale is None else entries.scale[:, None] == 0
    ids = entries.ids.masked_fill(is_idle, NO_ID)  # such a token's hidden state may be NaN
    if bias_out is not None:
        for rows, places, columns in places_within(ids, first_id, len(bias_out)):
            bias_out.index_put_((columns,), values[rows, places], accumulate=True)
    if out is None:
        return
    for span in spans(len(out), ENTRIES):
        target = out[span]
        total = torch.zeros_like(target, dtype=values.dtype)
        for rows, places, columns in places_within(ids, first_id + span.start, len(target)):
            total.index_put_((columns,), hidden[rows] * values[rows, places, None], accumulate=True)
        if shared_row is not None:
            total += shared_row
        target.copy_(target + total if add else total)
