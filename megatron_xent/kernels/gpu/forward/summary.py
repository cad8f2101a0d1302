"""Forward in order: the anchors, the kernel that suits the block, and the merge of its tiles."""

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.forward import choice
from megatron_xent.kernels.gpu.forward.anchors import find_anchors
from megatron_xent.kernels.gpu.forward.general import summarize_product, summarize_values
from megatron_xent.kernels.gpu.forward.tile_statistics import (
    TileField,
    count_planes,
    tile_fields,
    tops_and_sums,
)
from megatron_xent.kernels.gpu.gemm import aligned_rows
from megatron_xent.kernels.gpu.merge import merge_tiles
from megatron_xent.kernels.gpu.sampling import Tiles, draw_from_tiles
from megatron_xent.kernels.gpu.softcap import caps_quickly
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.sparse import Sample
from megatron_xent.kernels.tables import Wanted, keeps_logits


def summary_bytes(weight: Tensor | None, wanted: Wanted) -> tuple[int, int]:
    tile = tile_table.SUMMARY_TILE if weight is None else tile_table.gemm_tile(weight)
    fields = tile_fields(wanted, 0 if weight is None else TileField.RESIDUAL)
    return 4 * count_planes(fields), tile.columns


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
    rows, columns = block.shape
    kept = 0
    if exponentials is not None and sample is None:
        holds_logits = keeps_logits(exponentials.dtype, block.softcap, wanted)
        kept = TileField.LOGITS if holds_logits else TileField.RESIDUAL
    fields = tile_fields(wanted, kept)
    tile = tile_table.gemm_tile(block.weight) if isinstance(block, Product) else None
    width = (tile or tile_table.SUMMARY_TILE).columns
    tiles = ceil_div(columns, width)
    table = block.scale.new_empty(2 + count_planes(fields) * tiles, rows)
    # (census, whether to obey it). Without one, any int64 pointer stands in: passing None would
    # compile each kernel a second time.
    gate = (labels, 0) if census is None else (census, 1)
    if isinstance(block, Values):
        summarize_values(block, labels, bits, table, fields)
    else:
        assert tile is not None
        if (hidden := aligned_rows(block.hidden)) is not block.hidden:
            block = block._replace(hidden=hidden)
        # Each launch has its own counter, so other streams and graphs can't disturb it.
        claims = labels.new_empty(1, dtype=torch.int32)
        find_anchors(block, labels, bits, table, claims, gate)
        quick_cap = caps_quickly(block) and not wanted.exact_cap
        shared = exponentials, values, table, claims, fields, gate, quick_cap
        suits_hopper = bits is None and not choice.why_not_hopper(block.weight)
        if not (suits_hopper and choice.launched_on_hopper(block, tile, labels, *shared)):
            summarize_product(block, tile, labels, bits, *shared)
    merge_tiles(block, labels, table, fields, width, out, exponentials, gate)
    if sample is not None:
        assert isinstance(block, Product) and exponentials is not None
        draw_from_tiles(
            block, labels, exponentials, sample, Tiles(*tops_and_sums(table, tiles)), gate
        )
