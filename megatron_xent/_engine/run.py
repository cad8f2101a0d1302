"""Chooses how a call's terms run: on which tokens, and whether streamed."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_xent._backward.linear import probe_offset
from megatron_xent._call.checks import ValueChecks, is_capturing
from megatron_xent._call.head import Head
from megatron_xent._call.plan import Plan, StreamPlan, faster_stream
from megatron_xent._call.tokens import Tokens
from megatron_xent._engine.autograd import Run, differentiate
from megatron_xent._engine.picked import Picked
from megatron_xent._engine.skip import run_on_counted_tokens
from megatron_xent._engine.stream import Forecast, Stream
from megatron_xent._terms import GemmTerm, Outputs, Term
from megatron_xent.kernels.blocks import IGNORED, Block

_LARGEST_INT32 = 2**31 - 1


def evaluate(
    head: Head,
    tokens: Tokens,
    checks: ValueChecks,
    terms: Sequence[GemmTerm],
    forecast: Forecast | None = None,
    *,
    as_they_are: Sequence[Term] = (),
    may_skip: bool = True,
) -> list[Outputs]:
    """Each term's results, the differentiable ones first. A `forecast` is of the only term."""
    needed = head.needed
    if needed[0] and head.weight is not None:
        head = replace(head, has_large_offset=checks.ask(probe_offset(head)))
    skips = may_skip and bool(terms) and head.weight is not None and not is_capturing(head.source)
    count = checks.ask(tokens.count) if skips else None
    _require_the_same_plan(tokens, terms, checks)
    checks.send(head.source)
    if forecast is not None and not (needed[1] or needed[2]):
        forecast = Forecast(forecast.loss_of)  # dX alone needs no weights

    def scheduled(term: GemmTerm, rows: Tensor | None) -> Term:
        if rows is not None:
            term = term.pick(rows, term.plan.for_rows(len(rows)))
        chosen: Term = term
        if forecast is not None:
            plan = plan_stream(head, term.plan, needed, forecast.weights is not None)
            if plan is not None:
                labels = tokens.labels if rows is None else tokens.labels[rows]
                chosen = Stream(term, plan, forecast, needed, labels == IGNORED, rows)
        return chosen if rows is None else Picked(chosen, rows)

    def run_terms(block: Block) -> list[Run]:
        def run(rows: Tensor | None) -> list[Run]:
            chosen = [*as_they_are, *(scheduled(term, rows) for term in terms)]
            return [(term, *term.forward(head, block)) for term in chosen]

        return run(None) if count is None else run_on_counted_tokens(head, tokens, count, run)

    results = differentiate(head, run_terms, checks)
    if not any(needed):
        checks.raise_if_flagged()
    return results


def _require_the_same_plan(tokens: Tokens, terms: Sequence[GemmTerm], checks: ValueChecks) -> None:
    """Chunks hold collectives, so ranks that cut them differently would hang."""
    checks.require_agreement(
        tokens.count,
        "labels and loss_mask must be the same on every rank of group, "
        "but they leave {} tokens that are not ignored",
    )
    for term in terms:
        budget = term.plan.demand.budget
        complaint = f"memory_budget must be the same on every rank of group, got {budget} here"
        checks.require_agreement(budget % _LARGEST_INT32, complaint)


def plan_stream(
    head: Head, plan: Plan, needed: tuple[bool, ...], knows_weights: bool
) -> StreamPlan | None:
    if head.weight is None or (not knows_weights and (needed[1] or needed[2])):
        return None
    if head.source.dtype == torch.float16:  # it needs the loss scale, which only backward knows
        return None
    sum_bytes = head.scale.itemsize * head.shard.most_columns * head.weight.shape[1]
    return faster_stream(plan, sum_bytes if needed[1] else 0)
