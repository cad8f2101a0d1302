"""A softmax's GEMM that also yields each token's largest logits, over all ranks.

The logits of a chunk of tokens stay in fp32 until they are ranked. E would be too coarse for that.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_xent._plan.budget import Scratch
from megatron_xent._plan.head import Head
from megatron_xent._terms.softmax import Kept, SoftmaxTerm
from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.sizes import MIB, SLAB_STEP, round_up

_MOST_SCRATCH = 1280 * MIB  # 2048 tokens of a large vocabulary, which fills the GPU
_MERGE_BYTES = 48  # for each candidate of each rank: gathered, reordered and sorted


class Ranked(NamedTuple):
    logits: Tensor  # [N, K] before softcap and temperature, largest first
    ids: Tensor  # int32, and -1 after the vocabulary's last


def ranking_scratch(head: Head, count: int) -> Scratch:
    shard = head.shard
    own = min(count, shard.most_columns)
    each_token = head.kernels.ranking_bytes(shard.most_columns, own)
    each_token += _MERGE_BYTES * shard.ranks * own
    logits = 0 if head.weight is None else head.scale.itemsize * SLAB_STEP
    return Scratch(((each_token, shard.most_columns), (logits, SLAB_STEP)), _MOST_SCRATCH, share=3)


def summarize_and_rank(
    term: SoftmaxTerm, head: Head, block: Block, count: int
) -> tuple[Tensor, Kept, Ranked]:
    """What `term.summarize` gives, and the `count` largest logits."""
    (rows, columns), (summary, kept) = block.shape, term.allocate(head, block)
    pieces = []
    # Chunks hold collectives, so every rank must cut the same ones.
    for chunk in term.plan.chunks(rows, head.shard.most_columns):
        part, values = block.rows(chunk), None
        if isinstance(part, Product):
            values = part.scale.new_empty(part.shape[0], round_up(columns, SLAB_STEP))[:, :columns]
        if columns:
            term.summarize_chunk(head, part, chunk, summary, kept, values=values)
        if isinstance(part, Product):
            assert values is not None
            part = part.stored_as(values)
        pieces.append(_rank(head, part, count))
        del part, values  # the budget has room for one chunk
    if len(pieces) == 1:
        return summary, kept, pieces[0]
    joined = zip(_unranked(head, 0, count), *pieces, strict=True)  # there may be no chunk
    return summary, kept, Ranked(*map(torch.cat, joined))


def _rank(head: Head, block: Values, count: int) -> Ranked:
    (rows, columns), shard = block.shape, head.shard
    each = min(count, shard.most_columns)
    own = head.kernels.largest_logits(block, min(count, columns)) if columns else None
    logits, ids = _unranked(head, rows, each) if own is None else _padded(Ranked(*own), each)
    if shard.ranks > 1:
        # In rank order, equal logits have rising ids and only the last ranks have blanks.
        logits, ids = (shard.stack(part).transpose(0, 1).flatten(1) for part in (logits, ids))
    logits, order = logits.sort(dim=1, descending=True, stable=True)
    if order.shape[1] > count:
        logits, order = logits[:, :count].contiguous(), order[:, :count]
    return _padded(Ranked(logits, ids.gather(1, order)), count)


def _padded(ranked: Ranked, count: int) -> Ranked:
    if not (blanks := count - ranked.ids.shape[1]):
        return ranked
    logits = pad(ranked.logits, (0, blanks), value=-torch.inf)
    return Ranked(logits, pad(ranked.ids, (0, blanks), value=-1))


def _unranked(head: Head, rows: int, count: int) -> Ranked:
    logits = head.scale.new_empty(rows, 0)
    return _padded(Ranked(logits, logits.int()), count)
