"""Calls that keep their logits in place of E: fp16, and the entropy under a softcap."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent._plan.budget import Demand, Scratch, make_plan, slab_shape
from tests.support import reference
from tests.support.reference import assert_gradients, make_problem, relative_error, uneven
from tests.support.schedules import count_logits_computed

BF16, FP16 = torch.bfloat16, torch.float16
TOKENS, VOCAB = 12, 2603  # more than one step of the pass over a row, and a ragged end


def backward(problem, of_log_prob, of_entropy, budget=reference.ROOMY, **options):
    """Runs both the call and its fp64 twin, which it returns. Either gradient may be None."""
    exact, labels = problem.exact(), problem.labels
    logits = mx.LinearLogits(
        *problem.inputs[:2], bias=problem.bias, memory_budget=budget, **options
    )
    stats, z = mx.token_stats(logits, labels, entropy=True), exact.logits(**options)
    for ours, theirs, upstream in (
        (stats.log_prob, reference.log_prob(z, labels), of_log_prob),
        (stats.entropy, reference.entropy(z), of_entropy),
    ):
        if upstream is not None:
            ours.backward(upstream, retain_graph=True)
            theirs.backward(upstream.double(), retain_graph=True)
    return exact


def like_gemma(device, dtype, top):
    """Each row's capped logits reach about `top` under a cap of 30, at several ids."""
    problem = make_problem((TOKENS,), 32, VOCAB, dtype, device)
    with torch.no_grad():
        raw, highest = problem.logits().float(), 30 * torch.tensor(top / 30).atanh()
        problem.hidden *= (highest / raw.amax(1, keepdim=True)).to(dtype)
    return problem


@pytest.mark.parametrize("temperature", [0.1, 1.0, 8.0])
@pytest.mark.parametrize("top", [0.02, 25.0, 29.0, 29.99])
@pytest.mark.slow_if("0.1-", "25.0")
def test_the_entropy_under_a_softcap_takes_three_gemms(
    triton_device, monkeypatch, top, temperature
):
    problem = like_gemma(triton_device, BF16, top)
    computed = count_logits_computed(monkeypatch, problem.hidden)
    exact = backward(problem, None, uneven(problem.labels), softcap=30.0, temperature=temperature)
    assert computed() == TOKENS * VOCAB
    assert_gradients(problem.inputs, exact.inputs)


def test_a_common_offset_does_not_leak_under_a_softcap(triton_device):
    problem = make_problem((TOKENS,), 32, VOCAB, BF16, triton_device)
    with torch.no_grad():
        problem.hidden[:, :16], problem.weight[:, :16] = 0, 32
    exact = backward(problem, None, uneven(problem.labels), softcap=1000.0)
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("budget", [reference.ROOMY, TOKENS * 2 * 1500, TOKENS * 2 * 330])
@pytest.mark.parametrize("loss_scale", [1.0, 2.0**12])
def test_fp16_computes_again_only_what_does_not_fit(triton_device, monkeypatch, loss_scale, budget):
    problem = make_problem((TOKENS,), 32, VOCAB, FP16, triton_device, bias=True)
    computed = count_logits_computed(monkeypatch, problem.hidden)
    exact = backward(problem, uneven(problem.labels) * loss_scale, None, budget)
    kept = {reference.ROOMY: VOCAB, TOKENS * 2 * 1500: 1280}.get(budget, 0)
    assert computed() == TOKENS * (2 * VOCAB - kept)
    assert_gradients(problem.inputs, exact.inputs)


def test_fp16_keeps_the_gradient_of_a_confident_token(triton_device):
    problem = make_problem((TOKENS,), 32, VOCAB, FP16, triton_device)
    with torch.no_grad():
        rows = problem.weight[problem.labels].float()
        problem.hidden.copy_(12 * rows / rows.norm(dim=1, keepdim=True))
    miss = -reference.log_prob(problem.exact().logits(), problem.labels).detach()
    assert miss.median() < 1e-4
    exact = backward(problem, miss.reciprocal().clamp(max=2.0**24).float(), None)
    assert_gradients(problem.inputs, exact.inputs)


def test_an_fp16_overflow_reaches_the_loss_scaler(triton_device):
    problem = make_problem((TOKENS,), 32, VOCAB, FP16, triton_device)
    backward(problem, torch.full_like(problem.labels, 2**24).float(), None)
    assert not any(it.grad.isfinite().all() for it in problem.inputs)


@pytest.mark.parametrize(("dtype", "softcap"), [(FP16, None), (FP16, 30.0), (BF16, 30.0)])
def test_a_second_backward_recomputes(triton_device, dtype, softcap):
    problem = make_problem((TOKENS,), 32, VOCAB, dtype, triton_device)
    logits = mx.LinearLogits(*problem.inputs, softcap=softcap)
    stats = mx.token_stats(logits, problem.labels, entropy=True)
    loss = ((stats.log_prob + stats.entropy) * 64 * uneven(problem.labels)).sum()
    first, second = (torch.autograd.grad(loss, problem.inputs, retain_graph=True) for _ in "12")
    errors = map(relative_error, first, (it.double() for it in second))
    assert max(errors) < reference.GRADIENT_ERROR[dtype]


@pytest.mark.parametrize("columns", [100, 256, 300, 8192, 8200, 50257])
def test_the_tops_are_within_the_budget(columns):
    for width in range(300, columns + 1500, 37):
        budget = 2000 * width
        demand = Demand(1000, columns, budget, Scratch(((12, 256),)), 2, True, has_tops=True)
        plan = make_plan(demand)
        allocated = plan.demand.kept_width(plan.kept_columns) if plan.kept_columns else 256
        assert 0 < plan.slab_columns <= columns and plan.held_bytes <= budget
        if plan.kept_columns:
            assert allocated >= plan.kept_columns * (1 + 2 / 128)
            assert 2000 * slab_shape(1000, allocated, False)[1] == plan.slab_bytes
