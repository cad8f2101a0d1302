"""Seeded random shapes and options against fp64. `XENT_EXAMPLES` sets how many."""

import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import megatron_xent as mx
from tests import reference
from tests.reference import DTYPES, ROOMY, assert_values, make_problem, tight_budget, uneven

seeded = settings(
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("XENT_EXAMPLES", 15)),
    suppress_health_check=list(HealthCheck),
)


def exact_and_fused(loss, logits, z, problem, data):
    labels = problem.labels
    if loss == "cross_entropy":
        options = {
            "label_smoothing": data.draw(st.sampled_from([0.0, 0.1])),
            "z_loss": data.draw(st.sampled_from([0.0, 0.01])),
        }
        ours = mx.cross_entropy(logits, labels, reduction="none", **options)
        return reference.cross_entropy(z, labels, **options), ours
    if loss == "token_stats":
        lengths = [data.draw(st.sampled_from([0, 3, 40, 1000])) for _ in labels]
        support, allowed = reference.make_lists(labels, lengths, z.shape[1])
        stats = mx.token_stats(logits, labels, entropy=True, support=support)
        exact = reference.log_prob(z, labels, allowed) + reference.entropy(z) * (labels >= 0)
        return exact, stats.log_prob + stats.entropy
    kind = data.draw(st.sampled_from(["cross_entropy", "forward_kl", "reverse_kl", "jsd"]))
    theirs = 3 * uneven(z, 7).to(torch.promote_types(problem.weight.dtype, torch.float32))
    ours = mx.distillation_loss(
        logits, mx.DenseLogits(theirs), kind=kind, labels=labels, reduction="none"
    )
    return reference.divergence(kind, z, theirs.double()) * (labels >= 0), ours.loss


@pytest.mark.parametrize("loss", ["cross_entropy", "token_stats", "distillation"])
@seeded
@given(data=st.data())
def test_any_shape_and_options(device, loss, data):
    tokens = data.draw(st.integers(8, 140 if loss == "cross_entropy" else 12))
    hidden_size, vocab = data.draw(st.integers(8, 130)), data.draw(st.integers(16, 900))
    dtype, seed = data.draw(st.sampled_from(DTYPES)), data.draw(st.integers(0, 1000))
    options = {
        "vocab_size": vocab - data.draw(st.integers(0, 7)),
        "temperature": data.draw(st.sampled_from([1.0, 0.5, 2.0])),
        "softcap": data.draw(st.sampled_from([None, 10.0])),
    }
    problem = make_problem(
        (tokens,), hidden_size, vocab, dtype, device,
        seed=seed, bias=data.draw(st.booleans()), vocab_size=options["vocab_size"],
    )  # fmt: skip
    problem.labels[data.draw(st.integers(0, tokens)) :: 5] = -100
    exact, budget = problem.exact(), data.draw(st.sampled_from([ROOMY, 2 * tight_budget(problem)]))
    logits = mx.LinearLogits(
        *problem.inputs[:2], bias=problem.bias, memory_budget=budget, **options
    )

    expected, ours = exact_and_fused(loss, logits, exact.logits(**options), problem, data)
    assert_values(ours, expected, dtype)
    upstream = uneven(ours, seed)
    torch.autograd.backward([ours, expected], [upstream.to(ours.dtype), upstream.double()])
    # With this few tokens, roundings don't average out: allow each of three its worst case.
    limit = 1.5 * torch.finfo(dtype).eps if dtype.itemsize == 2 else None
    reference.assert_gradients(problem.inputs, exact.inputs, limit)
