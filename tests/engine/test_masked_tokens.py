"""Masked tokens get real results and any gradient, but cost only forward unless one arrives."""

import contextlib
import random

import pytest
import torch

import megatron_xent as mx
from megatron_xent._backward import linear
from megatron_xent._lazy.source import Source
from megatron_xent._lazy.tensor import lazy_logits
from megatron_xent._plan.budget import Demand, Scratch, make_plan
from megatron_xent._terms import softmax
from megatron_xent.kernels import kernels_for
from tests.support import reference
from tests.support.fp8 import in_fp8
from tests.support.masked import every, losses_with_masked, upstream_for
from tests.support.reference import ROOMY, assert_gradients, make_problem, tight_budget, uneven
from tests.support.schedules import count_logits_computed, watching_streams

ARRIVALS = pytest.mark.parametrize("arrives", ["none", "some", "all"])


def logits_of(problem, **options):
    return mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, **options)


@ARRIVALS
@pytest.mark.parametrize("schedule", ["keep", "recompute", "stream", "frozen", "fp8"])
@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.slow_if("triton-stream-all", "triton-frozen", "triton-fp8-all", "triton-recompute-all")
def test_every_schedule_is_exact(request, device, schedule, arrives):
    streams = schedule in ("stream", "frozen")
    tokens, vocab = (600, 1000) if streams else (40, 600)
    problem = make_problem((tokens,), 16, vocab, torch.bfloat16, device, bias=True)
    problem.labels[3], masked = -100, every(2, problem.labels) | (problem.labels % 7 == 0)
    budget = ROOMY if schedule in ("keep", "fp8") else tight_budget(problem)
    if streams:
        budget = 420 * vocab * softmax_itemsize(problem) // 2 + 600 * 256 * 2
    exact, upstream = problem.exact(), upstream_for(masked, arrives)
    for leaf in problem.inputs[1:]:
        leaf.requires_grad_(schedule != "frozen")
    logits = logits_of(problem, memory_budget=budget, fp8_backward=schedule == "fp8")
    if schedule == "fp8" and device.type == "cuda":
        request.getfixturevalue("fp8_kernels")
    with watching_streams() as plans, in_fp8() if schedule == "fp8" else contextlib.nullcontext():
        losses = losses_with_masked(logits, problem.labels, masked, guesses=streams)
        losses.backward(upstream)
    expected = reference.cross_entropy(exact.logits(), problem.labels)
    expected.backward(upstream.double())
    assert bool(plans) == streams
    assert torch.equal(losses, mx.cross_entropy(logits, problem.labels, reduction="none"))
    reference.assert_values(losses, expected, torch.bfloat16)
    trained = 1 if schedule == "frozen" else 3
    limit = 1e-2 if schedule == "fp8" else None
    assert_gradients(problem.inputs[:trained], exact.inputs[:trained], limit)


def softmax_itemsize(problem):
    return kernels_for(problem.weight).slab_dtype(problem.weight.dtype).itemsize


@pytest.mark.parametrize(("arrives", "reached"), [("none", 0), ("some", 4), ("all", 20)])
def test_only_those_that_get_a_gradient_enter_backward(device, monkeypatch, arrives, reached):
    problem = make_problem((40,), 16, 300, torch.bfloat16, device)
    masked, kept, multiplied = every(2, problem.labels), [], []
    new_slab, run = softmax.new_slab, linear.WeightProduct.run
    monkeypatch.setattr(softmax, "new_slab", lambda *it: kept.append(it[1]) or new_slab(*it))
    monkeypatch.setattr(
        linear.WeightProduct, "run", lambda it: multiplied.append(len(it.slab)) or run(it)
    )
    computed = count_logits_computed(monkeypatch, problem.weight)
    losses = losses_with_masked(logits_of(problem), problem.labels, masked)
    losses.backward(upstream_for(masked, arrives))
    assert kept == [20] and sum(multiplied) == 20 + reached
    assert computed() == (40 + reached) * 300


def test_a_second_backward_may_reach_other_tokens(device):
    problem = make_problem((24,), 16, 300, torch.bfloat16, device)
    problem.weight.main_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    exact, masked = problem.exact(), every(2, problem.labels)
    logits = logits_of(problem, accumulate_into_main_grad=True)
    losses = losses_with_masked(logits, problem.labels, masked, z_loss=0.01, label_smoothing=0.1)
    expected = reference.cross_entropy(
        exact.logits(), problem.labels, z_loss=0.01, label_smoothing=0.1
    )
    for upstream in (uneven(losses) * ~masked, uneven(losses) * masked):
        losses.backward(upstream, retain_graph=True)
        expected.backward(upstream.double(), retain_graph=True)
    assert_gradients([problem.hidden], [exact.hidden])
    assert reference.relative_error(problem.weight.main_grad, exact.weight.grad) < 4e-3


def test_an_overflowed_loss_scale_reaches_the_gradient_through_them(device):
    problem = make_problem((8,), 16, 300, torch.bfloat16, device)
    masked = torch.ones_like(problem.labels, dtype=torch.bool)
    losses = losses_with_masked(logits_of(problem), problem.labels, masked)
    ((losses * ~masked).sum() * torch.inf).backward()
    assert not problem.weight.grad.isfinite().all()


@ARRIVALS
def test_a_divergence(device, arrives):
    problem, teacher = (
        make_problem((20,), h, 300, torch.bfloat16, device, seed=h) for h in (16, 8)
    )
    exact, masked = problem.exact(), every(2, problem.labels)
    student = lazy_logits(Source(logits_of(problem), masked=masked))
    upstream, options = upstream_for(masked, arrives), {"kind": "reverse_kl", "reduction": "none"}
    losses = mx.distillation_loss(student, logits_of(teacher), **options).loss
    expected = reference.divergence("reverse_kl", exact.logits(), teacher.exact().logits())
    losses.backward(upstream), expected.backward(upstream.double())
    reference.assert_values(losses, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)  # as for any teacher


@ARRIVALS
@pytest.mark.slow_if("triton-none", "triton-all")
def test_a_top_k_teacher(device, arrives):
    problem, teacher = (
        make_problem((20,), h, 300, torch.bfloat16, device, seed=h) for h in (16, 8)
    )
    exact, masked = problem.exact(), every(2, problem.labels)
    student = lazy_logits(Source(logits_of(problem), masked=masked))
    log_probs, ids = teacher.exact().logits().detach().log_softmax(1).topk(5)
    upstream = upstream_for(masked, arrives)
    losses = mx.distillation_loss(student, mx.TopK(ids, log_probs), reduction="none").loss
    expected = reference.top_k_divergence("forward_kl", exact.logits(), ids, log_probs)
    losses.backward(upstream), expected.backward(upstream.double())
    reference.assert_values(losses, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("seed", range(40))
def test_any_mask_budget_and_gradient(seed):
    draw, device = random.Random(seed), "cuda" if torch.cuda.is_available() else "cpu"
    tokens, vocab = draw.choice([1, 7, 64, 333, 900]), draw.choice([5, 257, 1300])
    dtype = draw.choice(reference.DTYPES[::2] + [torch.float64])
    problem = make_problem((tokens,), 24, vocab, dtype, device, seed=seed, bias=seed % 2 == 0)

    def some():
        share = draw.choice([0, 0.01, 0.1, 0.5, 0.97, 1])
        return torch.tensor([draw.random() < share for _ in range(tokens)], device=device)

    problem.labels[some() & some()] = -100
    exact, masked, softcap = problem.exact(), some(), draw.choice([None, 8.0])
    budget = draw.choice([ROOMY, tight_budget(problem), 2 * tight_budget(problem)])
    logits = logits_of(problem, memory_budget=budget, softcap=softcap)
    losses = losses_with_masked(logits, problem.labels, masked, guesses=draw.random() < 0.5)
    upstream = (uneven(losses) * some()).where(masked | some(), 1.0).to(losses.dtype)
    expected = reference.cross_entropy(exact.logits(softcap=softcap), problem.labels)
    losses.backward(upstream), expected.backward(upstream.double())
    reference.assert_values(losses, expected, dtype)
    assert_gradients(problem.inputs, exact.inputs, 6e-3 if dtype == torch.bfloat16 else None)


@pytest.mark.parametrize("seed", range(200))
def test_both_kinds_of_token_fit_any_budget_that_all_tokens_fit(seed):
    draw = random.Random(seed)
    rows, columns = draw.randint(2, 200_000), draw.choice([100, 3000, 16128, 151936])
    scratch, masked = Scratch(((12, 256),)), draw.randint(1, rows)
    least = 2 * rows * min(256, -(-columns // 64) * 64) + scratch.row_bytes(columns)
    budget = int(least * draw.choice([1, 1.01, 2, 30, 1000]))
    whole = make_plan(Demand(rows, columns, budget, scratch, 2, True))
    others = whole.beside_masked(rows - masked, masked)
    again = whole.keeping_nothing(masked, others.slab_bytes)
    assert not again.kept_columns and others.slab_bytes + again.held_bytes <= budget
    assert whole.recomputes or not others.recomputes
