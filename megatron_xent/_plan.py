"""Shape and budget in, schedule out. Pure, so that every rank gets the same answer."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_xent._blocks import SLAB_STEP, ceil_div, round_up

MIB = 1 << 20
ROW_STEP = 128  # the height of a GEMM tile
ROW_ALIGNMENT = 64  # columns; keeps every row of a slab on a 128-byte boundary
LARGEST_RECOMPUTED_SLAB = 1024 * MIB  # wider slabs are no faster


@dataclass(frozen=True)
class Scratch:
    """Working memory that lives for one chunk of tokens."""

    row_bytes: Callable[[int], int]  # for one token and so many columns
    most: int = 96 * MIB  # larger chunks are no faster
    share: int = 8  # gets one part in so many of a budget that can't hold everything


@dataclass(frozen=True)
class Plan:
    """How a call is cut up.

    Forward takes chunks of tokens over the whole vocabulary, and keeps the first columns.
    Backward takes slabs of the vocabulary over all tokens. The kept columns are its first slab,
    and it recomputes the others into the same memory.
    """

    columns: int
    kept_columns: int
    slab_columns: int
    slab_bytes: int
    scratch_bytes: int

    def chunk_rows(self, rows: int, row_bytes: int) -> int:
        """Chunks of near-equal size, in whole tiles where one fits."""
        most = max(self.scratch_bytes // max(row_bytes, 1), 1)
        if most >= rows:
            return max(rows, 1)
        step = ROW_STEP if most >= ROW_STEP else 1
        chunks = ceil_div(rows, most // step * step)
        return round_up(ceil_div(rows, chunks), step)

    def __str__(self) -> str:
        if self.kept_columns == self.columns:
            name = "keep schedule"
        else:
            name = f"recompute schedule ({self.kept_columns / self.columns:.0%} kept)"
        return f"{name}, {ceil_div(self.slab_bytes + self.scratch_bytes, MIB)} MiB"


def slab_stride(columns: int) -> int:
    return round_up(columns, ROW_ALIGNMENT)


def make_plan(
    rows: int,
    columns: int,
    budget: int,
    scratch: Scratch,
    *,
    slab_itemsize: int,
    can_keep: bool,
    passes: int = 1,
) -> Plan:
    """Keep as many columns as fit. `slab_itemsize` is 0 where backward needs no slab.

    `passes` is how many passes over the vocabulary share `budget`.
    """
    column_bytes = rows * slab_itemsize
    whole = column_bytes * slab_stride(columns)
    narrowest = min(whole, column_bytes * SLAB_STEP)
    one_row = scratch.row_bytes(columns)
    if budget // passes < narrowest + one_row:
        raise ValueError(
            f"memory_budget={budget} bytes is too small for one slab: {rows} tokens and "
            f"{columns} columns need at least {(narrowest + one_row) * passes} bytes"
        )
    budget //= passes

    scratch_bytes = min(rows * one_row, scratch.most, max(budget - whole, budget // scratch.share))
    scratch_bytes = max(min(scratch_bytes, budget - narrowest), one_row)
    room = budget - scratch_bytes
    if not can_keep:
        room = min(room, max(LARGEST_RECOMPUTED_SLAB, narrowest))
    slab = columns if whole <= room else room // column_bytes // SLAB_STEP * SLAB_STEP
    kept = slab if can_keep and slab_itemsize else 0
    return Plan(columns, kept, slab, column_bytes * slab_stride(slab), scratch_bytes)
