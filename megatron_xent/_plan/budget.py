"""Shape and budget in, schedule out. Pure, so that every rank gets the same answer."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_xent._plan.fp8_cost import Fp8Offer
from megatron_xent.kernels.fp8 import BLOCK
from megatron_xent.kernels.sizes import MIB, SLAB_STEP, ceil_div, round_up, spans, with_tops

ROW_STEP = 128  # the height of a GEMM tile
ROW_ALIGNMENT = 64  # columns; keeps every row of a slab on a 128-byte boundary
LARGEST_RECOMPUTED_SLAB = 1024 * MIB  # wider slabs are no faster
_LARGEST_FP8_OPERAND = 256 * MIB  # likewise
_USEFUL_ROWS, _USEFUL_COLUMNS = 1024, 8192  # chunks and slabs this large fill the GPU
_MASKED_SHARE = 16  # masked tokens rarely get a gradient, so they hold back 1 / 16 of the budget


class Scratch(NamedTuple):
    """Working memory that lives for one chunk of tokens."""

    parts: tuple[tuple[int, int], ...]  # each takes so many bytes a token, for so many columns
    most: int = 96 * MIB  # larger chunks are no faster
    share: int = 8  # when the budget is short, scratch gets 1 / share of it

    def row_bytes(self, columns: int) -> int:
        return sum([size * ceil_div(columns, width) for size, width in self.parts])


class Demand(NamedTuple):
    rows: int
    columns: int
    budget: int
    scratch: Scratch
    slab_itemsize: int  # 0 where backward needs no slab
    can_keep: bool
    passes: int = 1  # how many passes over the vocabulary share the budget
    borrowed: int = 0  # bytes of the budget that hold other ranks' parts of a teacher
    fp8: Fp8Offer | None = None
    samples: int = 0  # drawn from each token's row, for a backward without slabs
    has_tops: bool = False  # whether a kept slab's rows end in their tiles' tops

    def kept_width(self, columns: int) -> int:
        """The columns to allocate, to keep so many."""
        return with_tops(columns) if self.has_tops and self.can_keep else columns


@dataclass(frozen=True)
class Plan:
    """How a call is cut up.

    Forward takes chunks of tokens over the whole vocabulary, and keeps the first columns.
    Backward takes slabs of the vocabulary over all tokens. The kept columns are its first slab,
    and it recomputes the others into the same memory.
    """

    demand: Demand
    kept_columns: int
    slab_columns: int
    slab_bytes: int
    scratch_bytes: int
    operand_columns: int = 0  # of W that are in FP8 at a time, in place of scratch. 0 for no FP8
    fp8_gain: float = 0.0  # in GEMMs
    why_not_fp8: str = "it serves only cross-entropy, and log-probs with entropy"

    @property
    def is_fp8(self) -> bool:
        return self.operand_columns > 0

    @property
    def held_bytes(self) -> int:
        column_bytes = 0 if self.demand.fp8 is None else self.demand.fp8.column_bytes
        return self.slab_bytes + max(self.scratch_bytes, self.operand_columns * column_bytes)

    @property
    def backward(self) -> str:
        """For people who have asked for samples, or permitted FP8."""
        if self.demand.samples:
            return f"sampled backward ({self.demand.samples} samples a token)"
        return "FP8 backward" if self.is_fp8 else f"no FP8 backward, since {self.why_not_fp8}"

    @property
    def recomputes(self) -> bool:
        """Whether the budget, and nothing else, stops it from keeping every column."""
        return 0 < self.kept_columns < self.demand.columns

    def chunks(self, rows: int, columns: int) -> list[slice]:
        """A block's rows in chunks of near-equal size, of whole tiles where one fits."""
        if not (rows and columns):
            return []
        most = self.scratch_bytes // self.demand.scratch.row_bytes(columns)
        if most >= rows:
            return [slice(0, rows)]
        return spans(rows, even_chunks(rows, most, ROW_STEP if most >= ROW_STEP else 1))

    def for_rows(self, rows: int) -> "Plan":
        return make_plan(self.demand._replace(rows=rows))

    def beside_masked(self, rows: int, masked: int) -> "Plan":
        """For `rows` tokens, with room left in which the `masked` ones can recompute their logits.

        That needs one slab of the narrowest width, and gets a little more to be of a useful speed.
        """
        demand = self.demand
        narrowest, useful = (
            demand.slab_itemsize * min(slab_stride(demand.columns), columns)
            for columns in (SLAB_STEP, _USEFUL_COLUMNS)
        )
        least = narrowest * (rows + masked) + least_scratch(demand, None)
        spare = (demand.budget - demand.borrowed - least) // _MASKED_SHARE
        room = min(narrowest * masked + spare, useful * masked)
        return make_plan(demand._replace(rows=rows, budget=demand.budget - room))

    def keeping_nothing(self, rows: int, held_bytes: int = 0) -> "Plan":
        """For `rows` tokens, while other tokens hold so much of the budget."""
        budget = self.demand.budget - held_bytes
        return make_plan(self.demand._replace(rows=rows, budget=budget, can_keep=False))

    def __str__(self) -> str:
        if self.demand.samples:
            name = self.backward
        elif self.kept_columns == self.demand.columns:
            name = "keep schedule"
        else:
            name = f"recompute schedule ({self.kept_columns / self.demand.columns:.0%} kept)"
        return f"{name}, {ceil_div(self.held_bytes, MIB)} MiB"


class Sizes(NamedTuple):
    """What is known of a `Demand` whatever its number of rows."""

    demand: Demand
    most_rows: int  # that are one chunk, with room for all columns. FP8 needs more room
    kept_columns: int  # of so many rows: all or none

    @classmethod
    def of(cls, demand: Demand) -> "Sizes":
        scratch = demand.scratch.row_bytes(demand.columns)
        row = scratch + demand.slab_itemsize * slab_stride(demand.kept_width(demand.columns))
        kept = demand.columns if demand.can_keep and demand.slab_itemsize else 0
        return cls(demand, min(demand.scratch.most // scratch, demand.budget // row), kept)


def slab_stride(columns: int) -> int:
    return round_up(columns, ROW_ALIGNMENT)


def slab_shape(rows: int, columns: int, is_fp8: bool) -> tuple[int, int]:
    """With its padding."""
    if is_fp8:
        return round_up(rows, BLOCK), round_up(columns, BLOCK)
    return rows, slab_stride(columns)


@functools.lru_cache(maxsize=32)  # a few calls' plans; with varying lengths, more would not hit
def make_plan(demand: Demand) -> Plan:
    """With FP8 if that is on offer, fits and is faster."""
    plain, offer = _fit(demand, None), demand.fp8
    if offer is None:
        return plain
    if offer.obstacle or not demand.rows:
        return replace(plain, why_not_fp8=offer.obstacle or "no token counts")
    if offer.is_forced:
        return _fit(demand, offer)
    try:
        plan = _fit(demand, offer)
    except ValueError:
        return replace(plain, why_not_fp8="the budget is too small for it")
    gain = offer.gain(demand.rows, demand.columns, plan.slab_columns, plan.operand_columns)
    more_recomputing = (plain.kept_columns - plan.kept_columns) / demand.columns
    if gain <= more_recomputing:
        return replace(plain, why_not_fp8="bf16 is faster at this size")
    return replace(plan, fp8_gain=gain)


def least_scratch(demand: Demand, fp8: Fp8Offer | None) -> int:
    one_row = demand.scratch.row_bytes(demand.columns)
    return one_row if fp8 is None else max(one_row, BLOCK * fp8.column_bytes)


def _fit(demand: Demand, fp8: Fp8Offer | None) -> Plan:
    """Keep as many columns as fit."""
    rows, columns, scratch = demand.rows, demand.columns, demand.scratch
    budget = (demand.budget - demand.borrowed) // demand.passes
    height, width = slab_shape(rows, columns, fp8 is not None)
    column_bytes = height * demand.slab_itemsize
    narrowest = column_bytes * min(width, SLAB_STEP)
    whole = column_bytes * slab_shape(rows, demand.kept_width(columns), fp8 is not None)[1]
    one_row, scratch_floor = scratch.row_bytes(columns), least_scratch(demand, fp8)
    if budget < narrowest + scratch_floor:
        # The least budget would take one token a launch, so name one that is worth having.
        useful = column_bytes * slab_stride(min(columns, _USEFUL_COLUMNS))
        useful += scratch.share * max(min(rows, _USEFUL_ROWS), 1) * one_row
        least = narrowest + scratch_floor
        least, useful = (x * demand.passes + demand.borrowed for x in (least, max(useful, least)))
        raise ValueError(
            f"memory_budget={demand.budget} bytes is too small for one slab "
            f"({least}): for a useful speed, {rows} tokens and "
            f"{columns} columns need at least {useful} bytes"
        )

    scratch_bytes = min(rows * one_row, scratch.most, max(budget - whole, budget // scratch.share))
    scratch_bytes = max(min(scratch_bytes, budget - narrowest), scratch_floor)
    room = budget - scratch_bytes
    if not demand.can_keep:
        room = min(room, max(LARGEST_RECOMPUTED_SLAB, narrowest))
    slab, slab_bytes = columns, whole
    if whole > room:
        most = room // column_bytes // ROW_ALIGNMENT * ROW_ALIGNMENT
        tops = demand.kept_width(most) - most
        if not (slab := max(most - tops, 0) // SLAB_STEP * SLAB_STEP):  # no room beside the tops
            return _fit(demand._replace(can_keep=False), fp8)
        slab_bytes = column_bytes * demand.kept_width(slab)
    kept = slab if demand.can_keep and demand.slab_itemsize else 0
    operand = 0 if fp8 is None else _operand_columns(fp8, slab, budget - slab_bytes)
    return Plan(demand, kept, slab, slab_bytes, scratch_bytes, operand)


def _operand_columns(fp8: Fp8Offer, slab_columns: int, room: int) -> int:
    most = min(room, _LARGEST_FP8_OPERAND) // fp8.column_bytes if fp8.column_bytes else slab_columns
    return even_chunks(slab_columns, max(most, BLOCK), BLOCK)


def even_chunks(rows: int, most: int, step: int) -> int:
    chunks = ceil_div(rows, most // step * step)
    return round_up(ceil_div(rows, chunks), step)
