"""A call from its counted tokens on: pick the rows, schedule each term, and run under autograd."""

from collections.abc import Sequence

from megatron_xent._engine.announcing import announce, describe_lists
from megatron_xent._engine.autograd import differentiate
from megatron_xent._engine.masked import WithMasked
from megatron_xent._engine.picked import Picked
from megatron_xent._engine.skip import Selection, select_rows, skips
from megatron_xent._engine.stream import Forecast, Stream, sums_over_ranks
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._plan.streaming import StreamPlan, Traffic, faster_stream
from megatron_xent._terms import GemmTerm, Term
from megatron_xent._terms.softmax import SoftmaxTerm
from megatron_xent.kernels.tables import IGNORED, Results


def run(
    head: Head,
    tokens: Tokens,
    terms: Sequence[GemmTerm],
    forecast: Forecast | None = None,
    unscheduled: Sequence[Term] = (),
) -> list[Results]:
    """The results of `unscheduled`, which run as they are, and then those of `terms`.

    A `forecast` lets the only term stream.
    """
    tokens.send_checks()
    selection = select_rows(tokens) if skips(head, tokens) and terms else None
    scheduled = [_schedule(head, tokens, term, selection, forecast) for term in terms]
    if tokens.on_plan is not None and not terms:
        tokens.on_plan(describe_lists(head, unscheduled))
    results = differentiate(head, (*unscheduled, *scheduled), tokens.checks)
    if not any(head.needed):
        tokens.raise_without_backward()
    return results


def _schedule(
    head: Head,
    tokens: Tokens,
    whole: GemmTerm,
    selection: Selection | None,
    forecast: Forecast | None,
) -> Term:
    term, rows, masked = whole, None, None
    if selection is not None:
        rows, masked = selection
        term = whole.pick(rows, selection.plan_from(whole.plan))
    chosen: Term = term
    outcome: Plan | StreamPlan = term.plan
    # A softmax gathers its statistics. The others also sum listed logits or a divergence.
    collectives = 1 if type(term) is SoftmaxTerm else 2
    if forecast is not None and (plan := _plan_stream(head, term.plan, forecast, collectives)):
        if not any(head.needed[1:]):
            forecast = Forecast(forecast.field)  # dX alone needs no weights
        labels = tokens.labels if rows is None else tokens.labels[rows]
        chosen = Stream(term, plan, forecast, labels == IGNORED, rows)
        outcome = plan
    announce(head, tokens, outcome)
    if rows is None:
        return chosen
    if masked is None:
        return Picked(chosen, rows)
    held = outcome.sum_bytes if isinstance(outcome, StreamPlan) else outcome.slab_bytes
    others = whole.pick(masked, whole.plan.keeping_nothing(len(masked)))
    return WithMasked(Picked(chosen, rows), others, masked, held)


def _plan_stream(head: Head, plan: Plan, forecast: Forecast, collectives: int) -> StreamPlan | None:
    _, needs_weight, needs_bias = head.needed
    sums_tokens = needs_weight or needs_bias
    if not (plan.recomputes and head.precision.can_stream) or head.weight is None:
        return None
    if sums_tokens and forecast.weights is None:
        return None
    hidden_size = head.weight.shape[1]
    sum_bytes = head.scale.itemsize * head.shard.most_columns * hidden_size
    is_guess = sums_tokens and forecast.on_miss is not None
    traffic = _traffic(head, collectives, hidden_size) if head.shard.ranks > 1 else None
    return faster_stream(plan, sum_bytes if needs_weight else 0, is_guess, traffic)


def _traffic(head: Head, collectives: int, hidden_size: int) -> Traffic:
    """A reduce-scatter sends every slice but a rank's own, and an all-reduce twice as much."""
    ranks, passes = head.shard.ranks, 1 if head.sequence_parallel else 2
    whole = head.scale.itemsize * head.tokens * hidden_size if sums_over_ranks(head) else 0
    return Traffic(collectives, passes * whole * (ranks - 1) // ranks, hidden_size)
