"""Puts the schedule that runs into words, for the start-up line and the log."""

import functools
import logging
from collections.abc import Sequence

from megatron_xent._engine.picked import Picked
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent._plan.streaming import StreamPlan
from megatron_xent._terms import Term
from megatron_xent._terms.softmax import SoftmaxTerm
from megatron_xent.kernels.sizes import MIB


def announce(head: Head, tokens: Tokens, plan: Plan | StreamPlan) -> None:
    if backward := _backward_in_words(head, plan):
        _log_once(backward)
    if tokens.on_plan is not None:
        tokens.on_plan(_in_words(head, plan))


def _in_words(head: Head, plan: Plan | StreamPlan) -> str:
    text, backward = (
        f"{plan} of a {head.plan.budget / MIB:g} MiB budget",
        _backward_in_words(head, plan),
    )
    return f"{text}; {backward}" if backward and not head.samples else text


def _backward_in_words(head: Head, plan: Plan | StreamPlan) -> str | None:
    """For people who have asked for a faster one."""
    if head.plan.dx_samples:
        sampled = f"sampled dX ({head.plan.dx_samples} samples a token)"
        exact = "exact dW, since a dense teacher's needs every entry"
        if not head.needed[0]:
            return exact
        return f"{sampled}, {exact}" if any(head.needed[1:]) else sampled
    return plan.backward if head.samples or (head.plan.permits_fp8 and any(head.needed)) else None


def describe_lists(head: Head, terms: Sequence[Term]) -> str:
    """Only tokens with a long `Support` list, or an empty one, take a softmax."""
    for term in terms:
        if isinstance(term, Picked) and isinstance(term.inner, SoftmaxTerm):
            return _in_words(head, term.inner.plan)
    text = "no pass over the vocabulary"
    return f"{text}, so no sampled backward" if head.samples else text


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("megatron_xent").info(message)
