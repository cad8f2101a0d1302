"""A softmax that also gives log-probabilities at listed ids, and at its likeliest ones.

The softmax runs as it would alone, so its own results keep their bits. The listed ids' gradients
join its G, and so go through the same two GEMMs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector, Last
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._terms.listed import raw_logits_at
from megatron_xent._terms.ranking import ranking_scratch, summarize_and_rank
from megatron_xent._terms.slabs import Replacements
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax, state_of
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.listed import CONFIDENT, Listed, Merged
from megatron_xent.kernels.sizes import spans
from megatron_xent.kernels.tables import LOG2E, Results, Softmax, Wanted

_ENTRIES = 1 << 21  # at a time, which bounds the fp64 temporaries


class LogProbsTerm(NamedTuple):
    """Its `listed` result holds the log-probabilities at `ids`, then those of the `top_k`."""

    softmax: SoftmaxTerm
    ids: Tensor | None
    top_k: int

    @classmethod
    def of(
        cls, head: Head, labels: Tensor, wanted: Wanted, ids: Tensor | None, top_k: int, passes: int
    ) -> "LogProbsTerm":
        wanted = wanted._replace(argmax=True, below_top=True)
        more = ranking_scratch(head, top_k) if top_k else None
        plan = plan_softmax(head, wanted, passes=passes, more=more)
        return cls(SoftmaxTerm(plan, labels, wanted), ids, top_k)

    @property
    def plan(self) -> Plan:
        return self.softmax.plan

    def pick(self, rows: Rows, plan: Plan) -> "LogProbsTerm":
        ids = None if self.ids is None else self.ids[rows]
        return LogProbsTerm(self.softmax.pick(rows, plan), ids, self.top_k)

    def forward(self, head: Head, block: Block) -> tuple[Results, tuple]:
        term, parts = self.softmax, []
        if self.ids is not None:
            parts.append((raw_logits_at(head, block, self.ids, like_gemm=True), self.ids))
        if self.top_k:
            summary, kept, ranked = summarize_and_rank(term, head, block, self.top_k)
            parts.append(ranked)
        else:
            summary, kept = term.summarize(head, block)
        summaries = head.shard.stack(summary)
        softmax, results = head.kernels.combine(summaries, term.labels, block.scale, term.wanted)
        assert results.argmax is not None and results.log_prob is not None

        raw, ids = parts[0]
        if len(parts) > 1:
            raw, ids = (torch.cat(pieces, 1) for pieces in zip(*parts, strict=True))
        merged = Merged(summaries, term.labels, softmax, results.log_prob, results.argmax)
        log_probs, ids, listed = head.kernels.listed_log_probs(
            block, raw, ids, merged, top_k=self.top_k, trains=any(head.needed)
        )
        top_ids = None
        if self.top_k:
            top_ids = ids if self.ids is None else ids[:, -self.top_k :]
            if listed is not None:  # the caller may write to its results
                top_ids = top_ids.clone()
        state = state_of(head, summary, softmax, kept), listed
        return results._replace(listed=log_probs, top_ids=top_ids), state

    def backward(
        self,
        state: tuple[SoftmaxRows, Listed],
        upstream: Results,
        into: Collector,
        fresh: bool,
        last: Last,
    ) -> None:
        (tables, listed), term = state, self.softmax
        if upstream.listed is None or not upstream.listed.numel():
            return term.backward(tables, upstream, into, fresh, last)
        pieces = [
            _gradients(
                into.head.pick(rows), tables.softmax[:, rows], term.labels[rows], listed.rows(rows),
                upstream.pick(rows),
            )
            for rows in _pieces(listed.ids)
        ]  # fmt: skip
        of_log_prob, of_logsumexp, *slots = (
            xs[0] if len(xs) == 1 else torch.cat(xs) for xs in zip(*pieces, strict=True)
        )
        del pieces
        upstream = upstream._replace(log_prob=of_log_prob, logsumexp=of_logsumexp)
        term.backward(tables, upstream, into, fresh, last, Replacements(*slots))


def _pieces(ids: Tensor) -> list[slice]:
    return spans(len(ids), max(_ENTRIES // max(ids.shape[1], 1), 1))


def _gradients(
    head: Head, softmax: Tensor, labels: Tensor, listed: Listed, upstream: Results
) -> tuple[Tensor, ...]:
    """What reaches `log_prob` and `logsumexp` in all, and then the fields of `Replacements`."""
    assert upstream.listed is not None
    # Each log-probability is its logit less the logsumexp. The label has a slot already.
    given = upstream.listed.double().where(listed.ids >= 0, 0)
    is_label = listed.ids == labels[:, None]
    of_log_prob = _plus(given.where(is_label, 0).sum(1), upstream.log_prob)
    of_logsumexp = _plus(-given.masked_fill_(is_label, 0).sum(1), upstream.logsumexp)
    upstream = upstream._replace(log_prob=of_log_prob, logsumexp=of_logsumexp)
    listed = listed._replace(ids=listed.ids.masked_fill(is_label, -1))
    listed, given = _without_repeats(listed, given)
    return of_log_prob, of_logsumexp, *_replacements(head, softmax, labels, listed, given, upstream)


def _plus(gradient: Tensor, other: Tensor | None) -> Tensor:
    return gradient if other is None else gradient + other


def _without_repeats(listed: Listed, given: Tensor) -> tuple[Listed, Tensor]:
    """Sorted by id. A repeated id's last entry takes all of its gradient, and the others get -1."""
    ids, order = listed.ids.sort(dim=1, stable=True)
    running = torch.nn.functional.pad(given.gather(1, order).cumsum(1), (1, 0))
    sums = running[:, 1:] - running.gather(1, torch.searchsorted(ids, ids))
    ids[:, :-1].masked_fill_(ids[:, :-1] == ids[:, 1:], -1)
    return listed._replace(ids=ids, logits=listed.logits.gather(1, order)), sums.where(ids >= 0, 0)


def _replacements(
    head: Head, softmax: Tensor, labels: Tensor, listed: Listed, given: Tensor, upstream: Results
) -> Replacements:
    """In fp64, since `given` may cancel against p: a confident token, or a close teacher."""
    assert upstream.log_prob is not None and upstream.logsumexp is not None
    top, on_p = softmax[Softmax.TOP, :, None], (upstream.logsumexp - upstream.log_prob)[:, None]
    p = listed.log_probs(softmax).exp()
    through_p = p * on_p
    if upstream.entropy is not None:
        surprise = listed.logits - top + softmax[Softmax.GAP, :, None]
        through_p -= upstream.entropy[:, None] * times(p, surprise)
    factor = head.scale[:, None].double()
    if head.softcap is not None:
        factor = factor * (1 - (listed.logits / (factor * head.softcap)).square()).clamp(min=0)
    values = (given + through_p) * factor
    restarts = (listed.ids == listed.top_id) & (listed.top_log_prob > -CONFIDENT)
    changes = values.where(restarts, times(given, factor))
    largest = labels.where((labels >= 0) & (upstream.log_prob != 0), listed.top_id[:, 0])
    dtype = head.scale.dtype
    moments = _moments(head, listed, p, top) if head.samples else p[:, :0].clone()
    entries = listed.ids, values.to(dtype), changes.to(dtype)
    return Replacements(*entries, restarts.any(1), largest, moments)


def _moments(head: Head, listed: Listed, p: Tensor, top: Tensor) -> Tensor:
    columns = listed.ids - head.shard.first_id
    own = p.where((columns >= 0) & (columns < head.shard.columns), 0)
    return torch.stack([own.sum(1), times(own, top - listed.logits).sum(1) * LOG2E], 1)
