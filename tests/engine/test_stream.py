"""The stream schedule: three GEMMs in a budget that can't keep, and right for any gradient."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import megatron_xent as mx
from megatron_xent._engine import run
from megatron_xent._engine.stream import Guess
from megatron_xent._inputs.tokens import count_tokens
from megatron_xent._losses.cross_entropy import run_cross_entropy
from megatron_xent._plan.head import make_head
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.tables import Wanted
from tests.support import reference
from tests.support.reference import (
    assert_gradients,
    assert_values,
    make_problem,
    relative_error,
    uneven,
)
from tests.support.schedules import count_logits_computed, schedule_of, streaming

pytestmark = pytest.mark.usefixtures("cheap_streaming")
TOKENS, HIDDEN_SIZE, VOCAB = 300, 16, 700


def problem_and_budget(device, *, tokens_that_fit=160, **options):
    problem = make_problem((TOKENS,), HIDDEN_SIZE, VOCAB, torch.bfloat16, device, **options)
    itemsize = kernels_for(problem.hidden).slab_dtype(torch.bfloat16).itemsize
    return problem, (4 * HIDDEN_SIZE + tokens_that_fit * itemsize) * VOCAB


@pytest.fixture
def streams():
    with streaming():
        yield


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("into_main_grad", [False, True])
@pytest.mark.slow_if("triton-False", "triton-True-sum")
def test_a_reduced_loss(streams, device, monkeypatch, reduction, into_main_grad):
    problem, budget = problem_and_budget(device, bias=True, vocab_size=690)
    exact, weight, mask = problem.exact(), problem.weight, uneven(problem.labels).abs()
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    terms = {"z_loss": 0.01, "label_smoothing": 0.1}
    options = {"bias": problem.bias, "vocab_size": 690, "accumulate_into_main_grad": into_main_grad}
    logits = mx.LinearLogits(*problem.inputs[:2], memory_budget=budget, **options)
    computed = count_logits_computed(monkeypatch, weight)

    loss = mx.cross_entropy(logits, problem.labels, loss_mask=mask, reduction=reduction, **terms)
    assert not weight.main_grad.any()
    (-3 * loss).backward()
    assert computed() == TOKENS * 690
    losses = reference.cross_entropy(exact.logits(vocab_size=690), problem.labels, **terms)
    expected = (losses * mask).sum() / (mask.sum() if reduction == "mean" else 1)
    (-3 * expected).backward()
    assert_values(loss, expected, torch.bfloat16)
    weight.grad = (weight.grad + weight.main_grad).bfloat16()
    assert_gradients(problem.inputs, exact.inputs)
    assert not weight.grad[690:].any()


def test_many_chunks_are_summed_in_fp32(streams, monkeypatch):
    """Equal tokens in 300 chunks, where a bf16 running sum would stall."""
    problem, budget = problem_and_budget("cuda" if torch.cuda.is_available() else "cpu")
    problem.hidden.data[:], problem.labels[:] = problem.hidden[0].detach().clone(), 5
    exact, choose = problem.exact(), run.faster_stream
    monkeypatch.setattr(run, "faster_stream", lambda *it: replace(choose(*it), chunk_rows=1))
    mx.linear_cross_entropy(*problem.inputs, problem.labels, memory_budget=budget).backward()
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    # Equal tokens round alike, so allow each of three roundings its worst case.
    assert_gradients(problem.inputs, exact.inputs, 1.5 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.slow_if("triton")
def test_a_second_backward_and_checkpointing(streams, device):
    problem, budget = problem_and_budget(device)
    exact = problem.exact()
    loss = torch.utils.checkpoint.checkpoint(
        mx.linear_cross_entropy,
        *problem.inputs,
        problem.labels,
        memory_budget=budget,
        use_reentrant=False,
    )
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    for factor in (1, 5, 0.5):
        gradients = torch.autograd.grad(factor * loss, problem.inputs, retain_graph=True)
        for ours, leaf in zip(gradients, exact.inputs, strict=True):
            assert relative_error(ours, factor * leaf.grad) < 4e-3


@pytest.mark.parametrize("result", ["loss", "log_prob", "logsumexp"])
@pytest.mark.slow_if("triton-log")
def test_a_frozen_weight_streams_for_any_gradient(streams, device, monkeypatch, result):
    problem, budget = problem_and_budget(device)
    exact, computed = problem.exact(), count_logits_computed(monkeypatch, problem.weight)
    logits = mx.LinearLogits(problem.hidden, problem.weight.detach(), memory_budget=budget)
    z = exact.logits()
    if result == "loss":
        ours = mx.cross_entropy(logits, problem.labels, reduction="none", z_loss=0.01)
        expected = reference.cross_entropy(z, problem.labels, z_loss=0.01)
    else:
        ours = getattr(mx.token_stats(logits, problem.labels), result)
        expected = reference.log_prob(z, problem.labels) if result == "log_prob" else z.logsumexp(1)
    torch.autograd.backward([ours, expected], [uneven(ours), uneven(ours).double()])
    assert_gradients([problem.hidden], [exact.hidden])
    assert computed() == TOKENS * VOCAB * (2 if result == "logsumexp" else 1)


@pytest.mark.parametrize("form", ["dense", "top_k"])
@pytest.mark.parametrize("kind", ["jsd", "total_variation"])
@pytest.mark.slow_if("triton")
def test_distillation_with_skipped_tokens(streams, device, monkeypatch, kind, form):
    problem, budget = problem_and_budget(device, tokens_that_fit=275 if form == "dense" else 170)
    problem.labels[::25] = -100
    exact, theirs = problem.exact(), 3 * uneven(problem.logits())
    z = exact.logits()
    theirs = reference.without_near_ties(z, theirs)
    log_probs, ids = theirs.log_softmax(1).topk(5)
    if form == "dense":
        teacher, divergence = (
            mx.DenseLogits(theirs),
            reference.divergence(kind, z, theirs.double()),
        )
    else:
        teacher, divergence = (
            mx.TopK(ids, log_probs),
            reference.top_k_divergence(kind, z, ids, log_probs),
        )
    logits = mx.LinearLogits(*problem.inputs, memory_budget=budget)
    loss = mx.distillation_loss(
        logits, teacher, kind=kind, labels=problem.labels, label_weight=0.1
    ).loss
    computed = count_logits_computed(monkeypatch, problem.weight)
    expected = (0.9 * divergence + 0.1 * reference.cross_entropy(z, problem.labels))[
        problem.labels >= 0
    ].mean()
    torch.autograd.backward([2 * loss, 2 * expected])
    assert computed() == 0
    assert_values(loss, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


@pytest.mark.parametrize("gradient", ["follows the mask", "differs at one token", "overflows"])
@pytest.mark.slow_if("triton")
def test_a_guessed_mask(streams, device, gradient):
    problem, budget = problem_and_budget(device)
    exact, mask, on_miss = problem.exact(), (uneven(problem.labels) > 0).float(), Mock()
    logits = mx.LinearLogits(*problem.inputs, memory_budget=budget)
    tokens = count_tokens(logits, problem.labels, -100)
    losses, _ = run_cross_entropy(
        make_head(logits, tokens), tokens, Wanted(loss=True), "none", Guess(mask, on_miss)
    )
    upstream = mask / 37 * (torch.inf if gradient == "overflows" else 1)
    if gradient == "differs at one token":
        upstream[mask.argmin()] = 0.5
    losses.backward(upstream, retain_graph=True)
    assert on_miss.called == (gradient == "differs at one token")
    if gradient == "overflows":
        assert not problem.weight.grad.isfinite().all()
    else:
        reference.cross_entropy(exact.logits(), problem.labels).backward(upstream.double())
        assert_gradients(problem.inputs, exact.inputs)
        again = torch.autograd.grad(losses, problem.inputs, upstream)
        assert max(map(relative_error, again, (leaf.grad for leaf in exact.inputs))) < 4e-3


def test_nan_for_an_ignored_token_has_no_effect(streams, device):
    problem, budget = problem_and_budget(device)
    problem.labels[7] = -100
    exact, options = problem.exact(), {"reduction": "none", "memory_budget": budget}
    losses = mx.linear_cross_entropy(
        problem.hidden, problem.weight.detach(), problem.labels, **options
    )
    losses.backward(torch.ones_like(losses).masked_fill(problem.labels < 0, torch.nan))
    reference.cross_entropy(exact.logits(), problem.labels).sum().backward()
    assert_gradients([problem.hidden], [exact.hidden])


def test_fp16_is_never_streamed(device):
    problem, budget = problem_and_budget(device)
    logits = mx.LinearLogits(*(x.half() for x in problem.inputs), memory_budget=budget)
    assert schedule_of(lambda: mx.cross_entropy(logits, problem.labels)).startswith("recompute")


def test_streaming_changes_no_token_s_loss(streams, device):
    problem, budget = problem_and_budget(device)
    streamed, kept = (
        mx.linear_cross_entropy(
            problem.hidden,
            problem.weight.detach(),
            problem.labels,
            reduction="none",
            memory_budget=size,
        )
        for size in (budget, reference.ROOMY)
    )
    assert torch.equal(streamed, kept)


@pytest.mark.parametrize("saved", ["addmm", "everything"])
@pytest.mark.parametrize("ignored", [0, 30])
def test_selective_checkpointing(streams, saved, ignored):
    problem, budget = problem_and_budget("cuda" if torch.cuda.is_available() else "cpu")
    problem.labels[:ignored] = -100
    exact, checkpointing = problem.exact(), torch.utils.checkpoint

    def policy(context, operation, *args, **kwargs):
        return saved == "everything" or operation.overloadpacket is torch.ops.aten.addmm

    checkpointing.checkpoint(
        partial(mx.linear_cross_entropy, memory_budget=budget),
        *problem.inputs,
        problem.labels,
        use_reentrant=False,
        context_fn=partial(checkpointing.create_selective_checkpoint_contexts, policy),
    ).backward()
    reference.cross_entropy(exact.logits(), problem.labels)[ignored:].mean().backward()
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.slow
def test_a_large_offset_that_forward_did_not_wait_for(streams, triton_device, monkeypatch):
    problem = make_problem((TOKENS,), 64, 2304, torch.bfloat16, triton_device)
    problem.shift_logits(-100)
    logits = mx.LinearLogits(problem.hidden, problem.weight.detach(), memory_budget=340 * 2304)
    computed, gradients = count_logits_computed(monkeypatch, problem.weight), []
    for may_wait in (True, False):
        tokens = count_tokens(logits, problem.labels, -100)._replace(may_wait=may_wait)
        loss, _ = run_cross_entropy(make_head(logits, tokens), tokens, Wanted(loss=True), "sum")
        gradients += torch.autograd.grad(loss, problem.hidden)
    assert computed() == 3 * TOKENS * 2304
    assert torch.equal(*gradients)


@pytest.mark.gpu
def test_a_cuda_graph_streams_a_mean():
    problem, budget = problem_and_budget(torch.device("cuda"))
    exact, graph, stream = problem.exact(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        loss = mx.linear_cross_entropy(*problem.inputs, problem.labels, memory_budget=budget)
        return torch.autograd.grad(loss, problem.inputs)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with streaming(), torch.cuda.graph(graph, stream=stream):
        gradients = step()
    graph.replay()
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    assert max(map(relative_error, gradients, (leaf.grad for leaf in exact.inputs))) < 4e-3
