"""Finds each row's largest logits, by sorting one tile at a time into the best so far."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Values
from megatron_xent.kernels.reference.tiles import TILE_COLUMNS, TILE_ROWS, raw_logits
from megatron_xent.kernels.sizes import spans


def ranking_bytes(columns: int, count: int) -> int:
    return 0  # the temporaries are those of one tile


def largest_logits(block: Values, count: int) -> tuple[Tensor, Tensor]:
    logits = block.scale.new_empty(block.shape[0], count)
    ids = torch.empty_like(logits, dtype=torch.int32)
    for rows in spans(block.shape[0], TILE_ROWS):
        best, best_ids = logits[rows, :0], ids[rows, :0]
        for columns in spans(block.shape[1], TILE_COLUMNS):
            own = torch.arange(columns.start, columns.stop, dtype=ids.dtype, device=ids.device)
            candidates = torch.cat([best_ids, (own + block.first_id).expand(len(best), -1)], 1)
            joined = torch.cat([best, raw_logits(block, rows, columns)], 1)
            order = joined.argsort(dim=1, descending=True, stable=True)[:, :count]
            best, best_ids = joined.gather(1, order), candidates.gather(1, order)
        logits[rows], ids[rows] = best, best_ids
    return logits, ids
