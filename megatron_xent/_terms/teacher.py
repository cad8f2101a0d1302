"""A teacher's logits at the ids that the student has on this rank.

Models that are padded differently cut the vocabulary at different ids. Each rank then borrows
what it lacks of the teacher, once, so that no schedule needs a further collective.
"""

from typing import NamedTuple

from torch import Tensor

from megatron_xent._inputs.shard import Shard
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.sizes import spans


class Teacher(NamedTuple):
    head: Head
    borrowed: Block | None = None  # given on all ranks or none, and may have no columns

    def blocks(self, student: Shard) -> list[Block]:
        """Together they have each of the student's real ids once."""
        own = self.head.block()
        if self.borrowed is None:
            return [own]
        return [own.columns(columns_at(own, student.ids_of(student.rank))), self.borrowed]


def columns_at(block: Block, ids: range) -> slice:
    """The block's columns that have these ids."""
    shared = _shared(ids_in(block), ids)
    if not shared:
        return slice(0, 0)
    return slice(shared.start - block.first_id, shared.stop - block.first_id)


def ids_in(block: Block) -> range:
    return range(block.first_id, block.first_id + block.shape[1])


def borrowed_bytes(student: Shard, teacher: Head) -> int:
    """The most that any rank will hold, so that all of them make the same plan."""
    if teacher.weight is None:
        column = teacher.tokens * teacher.source.itemsize
    else:
        column = teacher.weight.shape[1] * teacher.weight.itemsize
        column += 0 if teacher.bias is None else teacher.scale.itemsize
    return column * _most_missing(student, teacher.shard)


def align(student: Shard, teacher: Head, spare_bytes: int) -> Teacher:
    """Borrow from the other ranks, through buffers of at most `spare_bytes`."""
    theirs = teacher.shard
    if not borrowed_bytes(student, teacher):
        return Teacher(teacher)
    # All that a rank lends lies on one side of what it keeps, and so does all that it borrows.
    own, lent = teacher.block(), _missing(theirs, student, student.rank)
    part, wanted = own.columns(columns_at(own, lent)), _missing(student, theirs, student.rank)
    sent = [len(_shared(lent, student.ids_of(rank))) for rank in range(student.ranks)]
    received = [len(_shared(wanted, theirs.ids_of(rank))) for rank in range(student.ranks)]
    in_flight = _most_missing(theirs, student) + _most_missing(student, theirs)

    def fill(out: Tensor, source: Tensor, order: Tensor | None = None) -> None:
        """Both have a row for each id. Every rank cuts the other dimension alike."""
        for piece in spans(out.shape[1], max(spare_bytes // (in_flight * out.itemsize), 1)):
            outgoing = source[:, piece] if order is None else source.index_select(1, order[piece])
            out[:, piece] = student.exchange(outgoing, sent, received)
            del outgoing  # the budget has room for one piece

    if isinstance(part, Values):
        values = part.values.new_empty(teacher.tokens, len(wanted))
        fill(values.T, part.values.T, part.order)
        return Teacher(teacher, part._replace(values=values, order=None, first_id=wanted.start))
    weight, bias = part.weight.new_empty(len(wanted), part.weight.shape[1]), None
    fill(weight, part.weight)
    if part.bias is not None:
        bias = part.bias.new_empty(len(wanted))
        fill(bias[:, None], part.bias[:, None])
    borrowed = Product(part.hidden, weight, bias, part.scale, part.softcap, wanted.start)
    return Teacher(teacher, borrowed)


def _shared(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _missing(one: Shard, other: Shard, rank: int) -> range:
    """The ids that `rank` has in `one` and not in `other`."""
    ids, others = one.ids_of(rank), other.ids_of(rank)
    if one.width < other.width:
        return range(ids.start, min(ids.stop, others.start))
    return range(max(ids.start, others.stop), ids.stop)


def _most_missing(one: Shard, other: Shard) -> int:
    if one.width == other.width:
        return 0
    return max(len(_missing(one, other, rank)) for rank in range(one.ranks))
