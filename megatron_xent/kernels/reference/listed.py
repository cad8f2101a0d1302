"""Logits at [N, K] listed ids. Ids outside the block are skipped."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Values, within
from megatron_xent.kernels.listed import Faults
from megatron_xent.kernels.reference.tiles import capped_logits
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.tables import BAD, IGNORED

ENTRIES = 4096  # bounds the gathered rows


def faults_of(shape: torch.Size, *kinds: Tensor) -> Faults:
    entries = torch.stack([bad.to(torch.int8) << bit for bit, bad in enumerate(kinds)])
    return Faults(entries.sum(0, dtype=torch.int8).reshape(shape), entries.flatten(1).any(1).long())


def read_ids(ids: Tensor, labels: Tensor, vocab_size: int) -> tuple[Tensor, Tensor, Faults]:
    flat = ids.long().reshape(len(labels), ids.shape[-1])
    flat = flat.masked_fill((labels == IGNORED)[:, None], -1).contiguous()
    bad = (flat < -1) | (flat >= vocab_size)
    return flat.masked_fill_(bad, 0), labels.masked_fill(bad.any(1), BAD), faults_of(ids.shape, bad)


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
