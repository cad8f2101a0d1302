"""Statistics of a softmax over the vocabulary: the keep and recompute schedules, or a sample."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last, LogitGradient, new_slab, unpadded
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._plan.budget import ROW_ALIGNMENT, Demand, Plan, Scratch, Sizes, make_plan
from megatron_xent._plan.fp8_cost import Fp8Offer
from megatron_xent._plan.head import Head
from megatron_xent._terms.masks import MASK_BYTES, Mask
from megatron_xent._terms.sampled import SampledSoftmax
from megatron_xent._terms.slabs import GradientSlabs
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.sizes import MIB
from megatron_xent.kernels.slots import Replacements, Slots
from megatron_xent.kernels.sparse import Sample
from megatron_xent.kernels.tables import (
    NO_LABEL,
    Coefficient,
    Results,
    Softmax,
    Summary,
    Wanted,
    keeps_logits,
)

# Dense logits gain nothing from large chunks, and their callers are short of memory.
_DENSE_SCRATCH = 32 * MIB
_SAMPLED_SCRATCH = 768 * MIB  # over 2048 tokens of a large vocabulary, which fills the GPU
SUMMARY_FIELDS = int(Summary.BELOW_TOP)

Kept = Tensor | Sample | None  # a slab with its padding, or the draws


def plan_softmax(
    head: Head,
    wanted: Wanted,
    mask: Mask | None = None,
    rows: int | None = None,
    passes: int = 1,
    more: Scratch | None = None,
    fp8: Fp8Offer | None = None,
) -> Plan:
    """`more` is what the caller needs for each chunk besides."""
    demand = softmax_sizes(head, wanted, mask is not None, more).demand
    return make_plan(
        demand._replace(rows=head.tokens if rows is None else rows, passes=passes, fp8=fp8)
    )


def softmax_sizes(
    head: Head,
    wanted: Wanted,
    is_masked: bool = False,
    more: Scratch | None = None,
) -> Sizes:
    key = wanted.entropy, wanted.argmax, wanted.total, wanted.below_top, is_masked, more
    if (sizes := head.plan.softmaxes.get(key)) is None:
        sizes = head.plan.softmaxes[key] = Sizes.of(_demand(head, wanted, is_masked, more))
    return sizes


def _demand(head: Head, wanted: Wanted, is_masked: bool, more: Scratch | None) -> Demand:
    tiles = head.kernels.summary_bytes(head.weight, wanted)
    parts: tuple[tuple[int, int], ...] = (tiles, MASK_BYTES) if is_masked else (tiles,)
    scratch = Scratch(parts, _DENSE_SCRATCH) if head.weight is None else Scratch(parts)
    if head.samples:  # a chunk's E lives only until it has been drawn from
        assert head.weight is not None
        exponentials = head.precision.slab.itemsize * ROW_ALIGNMENT, ROW_ALIGNMENT
        parts += exponentials, head.kernels.draw_bytes(head.weight)
        scratch = Scratch(parts, _SAMPLED_SCRATCH, share=1)
    if more is not None:
        most = _DENSE_SCRATCH if head.weight is None else more.most
        scratch = Scratch(parts + more.parts, most, more.share)
    # G's constant term needs the softcap's slope at every logit, however far under the top.
    can_keep = head.weight is not None and not (head.softcap and wanted.total)
    return Demand(
        rows=0,
        columns=head.shard.most_columns,
        budget=head.plan.budget,
        scratch=scratch,
        slab_itemsize=head.slab_itemsize,
        can_keep=can_keep,
        samples=head.samples,
        has_tops=head.slab_itemsize == 2
        and keeps_logits(head.precision.slab, head.softcap, wanted),
    )


def new_summary(block: Block, below_top: bool = False) -> Tensor:
    """A table to be filled, or the finished one of a block that has no columns."""
    rows, columns = block.shape
    summary = block.scale.new_empty(SUMMARY_FIELDS + below_top, rows, dtype=torch.float64)
    if not columns:
        summary.zero_()
        for field in (Summary.REST, Summary.LABEL, Summary.TOP, slice(Summary.BELOW_TOP, None)):
            summary[field] = -torch.inf
    return summary


def combine_ranks(
    head: Head,
    summary: Tensor,
    labels: Tensor,
    wanted: Wanted,
) -> tuple[Tensor, Results]:
    """The `Softmax` table and the results, from every rank's `Summary`."""
    shard = head.shard
    summaries = summary if shard.ranks == 1 else shard.stack(summary)
    softmax, results = head.kernels.combine(summaries, labels, head.scale, wanted, shard.vocab_size)
    if not wanted.shard_max:
        return softmax, results
    own, best = head.kernels.combine(summary, labels.clamp(min=NO_LABEL), head.scale, wanted)
    assert best.argmax is not None
    top, column = own[Softmax.TOP].to(head.scale.dtype), best.argmax - shard.first_id
    return softmax, results._replace(shard_max=top, shard_argmax=column)


def state_of(head: Head, summary: Tensor, softmax: Tensor, kept: Kept) -> SoftmaxRows:
    """What backward needs, once all ranks' statistics are merged."""
    if isinstance(kept, Sample):
        kept = settled(head, summary, softmax, kept)
    return SoftmaxRows(summary, softmax, kept)


def settled(head: Head, summary: Tensor, softmax: Tensor, sample: Sample) -> Sample:
    """Each rank has drawn K against its own mass, and keeps its share of them."""
    is_split = head.shard.ranks > 1
    shares = (summary[Summary.REST] - softmax[Softmax.REST]).exp_() if is_split else None
    return head.kernels.settle(sample, shares)


class SoftmaxTerm(NamedTuple):
    """Gives log_prob or loss, logsumexp, and what else is wanted."""

    plan: Plan
    labels: Tensor
    wanted: Wanted = Wanted()
    mask: Mask | None = None

    def pick(self, rows: Rows, plan: Plan) -> "SoftmaxTerm":
        mask = None if self.mask is None else self.mask.pick(rows)
        return SoftmaxTerm(plan, self.labels[rows], self.wanted, mask)

    def allocate(self, head: Head, block: Block) -> tuple[Tensor, Kept]:
        """The `Summary` table, and what stays of E."""
        rows, columns = block.shape
        kept: Kept = None
        if head.samples and columns:
            kept = Sample.allocate(block.scale, head.samples)
        elif kept_columns := min(self.plan.kept_columns, columns):
            kept = new_slab(head, rows, kept_columns, self.plan.is_fp8, self.plan.demand.has_tops)
        return new_summary(block, self.wanted.below_top), kept

    def summarize(
        self,
        head: Head,
        block: Block,
        census: Tensor | None = None,
    ) -> tuple[Tensor, Kept]:
        """The part of forward that needs no other rank. It fills what `allocate` gives.

        With a `census`, it computes nothing if that says that the call skips tokens.
        """
        summary, kept = self.allocate(head, block)
        for chunk in self.plan.chunks(*block.shape):
            self.summarize_chunk(head, block.rows(chunk), chunk, summary, kept, census=census)
        return summary, kept

    def summarize_chunk(
        self,
        head: Head,
        part: Block,
        chunk: slice,
        summary: Tensor,
        kept: Kept,
        *,
        values: Tensor | None = None,
        census: Tensor | None = None,
    ) -> None:
        (rows, columns), labels, sample = part.shape, self.labels, None
        is_all = rows == labels.shape[0]  # views cost the host about as much as launches
        if not is_all:
            labels, summary = labels[chunk], summary[:, chunk]
        if isinstance(kept, Sample):
            sample, kept = kept.rows(chunk), unpadded(new_slab(head, rows, columns), rows, columns)
        elif kept is not None:
            kept_columns = min(self.plan.kept_columns, columns)
            kept = unpadded(kept if is_all else kept[chunk], rows, kept_columns)
        bits = None if self.mask is None else self.mask.bits(head.kernels, chunk, part)
        head.kernels.summarize(
            part, labels, bits, self.wanted, summary, kept, values, census=census, sample=sample
        )

    def forward(self, head: Head, block: Block) -> tuple[Results, SoftmaxRows]:
        summary, kept = self.summarize(head, block)
        softmax, results = combine_ranks(head, summary, self.labels, self.wanted)
        return results, state_of(head, summary, softmax, kept)

    def backward(
        self,
        state: SoftmaxRows,
        upstream: Results,
        into: Collector,
        fresh: bool,
        last: Last,
        slots: Slots | Replacements | None = None,
        factor: Tensor | None = None,
    ) -> None:
        head = into.head
        if head.samples and not head.shard.columns:
            return
        # Without these two, the gradient is E itself but for one factor and one entry a row.
        is_plain = upstream.entropy is None and not self.wanted.total
        # `data`, so that overwriting it doesn't make autograd refuse a second backward.
        memory = state.kept.data if isinstance(state.kept, Tensor) else None
        kept = None
        holds_e = not keeps_logits(head.precision.slab, head.softcap, self.wanted)
        may_be_flat = holds_e and upstream.entropy is not None and head.slab_itemsize == 2
        # A CUDA graph can't wait to see if the rows are flat.
        if fresh and memory is not None and not (may_be_flat and is_capturing(memory)):
            kept = unpadded(memory, head.tokens, min(self.plan.kept_columns, head.shard.columns))
        coefficients = head.kernels.coefficients(
            rows=SoftmaxRows(state.summary, state.softmax, kept if is_plain and holds_e else None),
            labels=self.labels,
            scale=head.scale,
            softcap=head.softcap,
            first_id=head.shard.first_id,
            vocab_size=head.shard.vocab_size,
            wanted=self.wanted,
            upstream=upstream,
            largest_slot=None if slots is None else slots.bound,
            defers_scale=head.precision.defers_scale,
            factor=factor,
        )
        scale = coefficients.select(0, Coefficient.SCALE)
        if slots is not None:
            slots = slots._replace(scale=scale)
        if isinstance(state.kept, Sample):
            sampled = SampledSoftmax(
                into, state, state.kept, self.labels, self.wanted, coefficients
            )
            return into.add_sparse(sampled.gradient(upstream, slots), last)
        # G from a 16-bit E is rounded twice. Only the row's exact sum shows the first rounding.
        whole_sums = kept is not None and holds_e and not is_plain and kept.itemsize == 2
        slabs = GradientSlabs(
            plan=self.plan,
            labels=self.labels,
            mask=self.mask,
            state=state,
            into=into,
            coefficients=coefficients,
            slots=slots,
            is_plain=is_plain,
            whole_sums=whole_sums,
        )
        residual = None if kept is None else slabs.finish_kept(kept, holds_e, upstream)
        if whole_sums and residual is None:  # recompute the logits instead
            slabs = slabs._replace(whole_sums=False)
        largest = slots.largest if isinstance(slots, Replacements) else self.labels
        mass = slabs.mass() if self.plan.is_fp8 else None
        fields = self.plan, scale, largest, slabs.compute, memory, residual
        into.add(LogitGradient(*fields, mass=mass), last)
