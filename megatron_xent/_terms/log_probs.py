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
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax, state_of
from megatron_xent.kernels.blocks import Block, Rows
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.listed import Listed, Merged
from megatron_xent.kernels.tables import Results, Wanted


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
        (tables, listed), term, head = state, self.softmax, into.head
        if upstream.listed is None or not upstream.listed.numel():
            return term.backward(tables, upstream, into, fresh, last)
        of_log_prob, of_logsumexp, slots = head.kernels.listed_gradient(
            listed=listed,
            softmax=tables.softmax,
            labels=term.labels,
            scale=head.scale,
            softcap=head.softcap,
            upstream=upstream,
            sampled_ids=head.shard.ids_of(head.shard.rank) if head.samples else None,
            may_repeat=self.ids is not None,
        )
        upstream = upstream._replace(log_prob=of_log_prob, logsumexp=of_logsumexp)
        term.backward(tables, upstream, into, fresh, last, slots)
