"""Watches which schedule a call takes, and how much it computes."""

import contextlib
from unittest import mock

from megatron_xent._engine.stream import Stream
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.tables import Census


@contextlib.contextmanager
def watching_streams():
    """Yields a list that gets each stream's plan. Unlike a mock, it holds no tensor."""
    plans, forward = [], Stream.forward
    with mock.patch.object(Stream, "forward", lambda *it: plans.append(it[0].plan) or forward(*it)):
        yield plans


@contextlib.contextmanager
def streaming():
    with watching_streams() as plans:
        yield
    assert plans, "nothing streamed"


def schedule_of(call):
    """Runs `call`, and describes the plan of its first softmax."""
    plans = []
    with mock.patch("megatron_xent._inputs.tokens.listener_of", lambda logits: plans.append):
        call()
    return plans[0].partition(" of a ")[0]


def count_logits_computed(monkeypatch, like):
    """Returns a function that says how many logits the GEMMs have made so far."""
    kernels, sizes = kernels_for(like), []
    summarize, gradient = kernels.summarize, kernels.softmax_gradient

    def counting_summarize(
        block, labels, bits, wanted, out, kept=None, values=None, census=None, sample=None
    ):
        if census is None or not census[Census.SKIPS]:
            sizes.append(block.shape)
        summarize(block, labels, bits, wanted, out, kept, values, census, sample)

    def counting_gradient(block, **others):
        sizes.append(block.shape)
        gradient(block, **others)

    monkeypatch.setattr(kernels, "summarize", counting_summarize)
    monkeypatch.setattr(kernels, "softmax_gradient", counting_gradient)
    return lambda: sum(rows * columns for rows, columns in sizes)
