"""What autograd doesn't notice between forward and backward: storage that has been freed, and
writes to tensors that were made in `inference_mode`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron_xent._engine.masked import WithMasked
from megatron_xent._engine.stream import streams
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._inputs.stamp import differs
from megatron_xent._inputs.tensor_kinds import freed, is_freed
from megatron_xent._plan.head import Head
from megatron_xent._terms import Term
from megatron_xent._terms.divergence import DivergenceTerm
from megatron_xent._terms.teacher import Teacher
from megatron_xent.kernels.tables import Census


def check_still_there(
    head: Head,
    terms: Sequence[Term],
    saved: Sequence[Tensor | None],
    samples: dict[int, Tensor],
    is_first_backward: bool,
) -> None:
    """`samples` has one of each inference tensor, by its place in `saved`."""
    source, weight = head.source, head.weight
    # Some offloaders assign to `.data` instead.
    if weight is not None and (weight.shape, weight.device) != (
        (head.shard.width, source.shape[-1]),
        source.device,
    ):
        raise freed("weight")
    for index, tensor in enumerate(saved):
        if tensor is None or not (index in samples or is_freed(tensor)):
            continue
        name = "a tensor that the loss was given"
        if tensor is source:
            name = "values" if weight is None else "hidden"
        elif tensor is weight or tensor is head.bias:
            name = "weight" if tensor is weight else "bias"
        elif (
            terms and (term := _divergence(terms[0])) and (field := _field_of(term.teacher, tensor))
        ):
            if is_first_backward and not _rereads_teacher(head, terms[0], term):
                continue
            name = f"teacher.{field}"
        if is_freed(tensor):
            raise freed(name)
        if not is_capturing(tensor) and differs(tensor, samples[index]):
            raise RuntimeError(f"megatron_xent: {name} has been overwritten since forward")


def _divergence(term: Any) -> DivergenceTerm | None:
    while hasattr(term, "inner"):
        term = term.inner
    return term if isinstance(term, DivergenceTerm) else None


def _field_of(teacher: Teacher, tensor: Tensor) -> str | None:
    head = teacher.head
    if tensor is head.source or (teacher.borrowed is not None and tensor is teacher.borrowed[0]):
        return "values" if head.weight is None else "hidden"
    return "weight" if tensor is head.weight else "bias" if tensor is head.bias else None


def _rereads_teacher(head: Head, scheduled: Any, term: DivergenceTerm) -> bool:
    """A teacher may be offloaded after forward if that has left the whole gradient."""
    if isinstance(scheduled, WithMasked):
        return True
    if streams(scheduled):
        censuses = [] if head.census is None else head.census.by_rank()
        return any(numbers[Census.LARGE_OFFSET] for numbers in censuses)
    return term.plan.kept_columns < term.plan.demand.columns
