"""Temperatures that samplers write for greedy decoding, and the range of upstream gradients."""

import math

import pytest
import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.reference import (
    ROOMY,
    assert_gradients,
    exact_leaf,
    make_problem,
    relative_error,
    tight_budget,
    uneven,
)


def logits_from(rows, form, device, dtype=torch.bfloat16, **options):
    """Logits that hold exactly these rows, and the leaf that holds them."""
    values = torch.tensor(rows, device=device, dtype=dtype)
    if form == "dense":
        return mx.DenseLogits(values.requires_grad_(), **options), values
    weight = values.T.contiguous().requires_grad_()
    return mx.LinearLogits(
        torch.eye(len(rows), device=device, dtype=dtype), weight, **options
    ), weight


@pytest.mark.parametrize("form", ["linear", "dense"])
@pytest.mark.parametrize("shift", [0.0, 9.0, 40.0])
def test_a_temperature_of_1e_minus_8(device, form, shift):
    row = [logit + shift for logit in (-10.0, -9.0, -8.0, -7.0)]
    logits, leaf = logits_from([row, row], form, device, temperature=1e-8)
    stats = mx.token_stats(logits, torch.tensor([3, 2], device=device), entropy=True, top_k=2)
    assert stats.log_prob.tolist() == [0, pytest.approx(-1e8)] and not stats.entropy.any()
    assert stats.top_k.log_probs.tolist() == [[0, pytest.approx(-1e8)]] * 2
    (stats.log_prob + stats.entropy).sum().backward()
    gradient = leaf.grad if form == "dense" else leaf.grad.T
    expected = torch.tensor([[0, 0, 0, 0], [0, 0, 1e8, -1e8]], device=device).double()
    assert not gradient[0].any() and relative_error(gradient, expected) < 4e-3


@pytest.mark.parametrize("form", ["linear", "dense"])
def test_a_cold_token_keeps_its_ties_and_its_small_differences(device, form):
    rows = [[-7.0, -9.0, -7.0, -7.0], [0.0, 2.0**-27, -1.0, -1e9]]
    logits, leaf = logits_from(rows, form, device, temperature=1e-8)
    labels, exact = torch.tensor([0, 0], device=device), exact_leaf(leaf)
    ours = mx.token_stats(logits, labels).log_prob
    theirs = reference.log_prob((exact if form == "dense" else exact.T) / 1e-8, labels)
    reference.assert_values(ours, theirs, torch.bfloat16)
    ours.sum().backward(), theirs.sum().backward()
    assert_gradients([leaf], [exact])


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("temperature", [1e-4, 1e-6, 1e-8, 1e-12])
@pytest.mark.slow_if("triton-0.0001", "triton-1e-06", "triton-1e-12")
def test_greedy_tokens_among_sampled_ones(device, tight, temperature):
    problem = make_problem((16,), 48, 700, torch.bfloat16, device)
    exact, is_greedy = problem.exact(), torch.arange(16, device=device) % 4 < 2
    problem.labels[is_greedy] = exact.logits().argmax(1)[is_greedy]
    temperatures = torch.where(is_greedy, temperature, 0.8)
    budget = tight_budget(problem) if tight else ROOMY
    logits = mx.LinearLogits(*problem.inputs, temperature=temperatures, memory_budget=budget)
    for labels in (None, problem.labels):
        stats = mx.token_stats(logits, labels, entropy=True, log_probs_at=problem.labels[:, None])
        z = exact.logits(temperature=temperatures)
        ours = stats.log_probs_at[:, 0] + stats.entropy
        theirs = reference.log_prob(z, problem.labels) + reference.entropy(z)
        reference.assert_values(ours, theirs, torch.bfloat16)
        ours.backward(uneven(ours)), theirs.backward(uneven(ours).double())
        assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("temperature", [1e-8, 1e-12])
def test_a_greedy_teacher_is_a_label(device, temperature):
    student, teacher = (
        make_problem((8,), 32, 300, torch.bfloat16, device, seed=it) for it in (0, 1)
    )
    exact, labels = student.exact(), teacher.exact().logits().argmax(1)
    theirs = mx.LinearLogits(*teacher.inputs, temperature=temperature)
    loss = mx.distillation_loss(mx.LinearLogits(*student.inputs), theirs, reduction="none").loss
    expected = -reference.log_prob(exact.logits(), labels)
    reference.assert_values(loss, expected, torch.bfloat16)
    loss.sum().backward(), expected.sum().backward()
    assert_gradients(student.inputs, exact.inputs)


@pytest.mark.parametrize("form", ["linear", "dense"])
def test_support_lists_when_greedy(device, form):
    logits, leaf = logits_from([[-10.0, -9.0, -8.0, -7.0]] * 2, form, device, temperature=1e-8)
    ids, offsets, labels = (
        torch.tensor(x, device=device) for x in ([1, 2, 3] * 2, [0, 3, 6], [3, 1])
    )
    log_prob = mx.token_stats(logits, labels, support=mx.Support(ids, offsets)).log_prob
    log_prob.sum().backward()
    expected = torch.tensor([[0, 0, 0, 0], [0, 1e8, 0, -1e8]], device=device).double()
    assert log_prob.tolist() == [0, pytest.approx(-2e8)]
    assert relative_error(leaf.grad if form == "dense" else leaf.grad.T, expected) < 4e-3


@pytest.mark.parametrize("temperature", [1e-5, 1e-8])
@pytest.mark.parametrize("kind", ["reverse_kl", "jsd"])
def test_a_greedy_student_has_no_gradient_from_a_centred_divergence(device, kind, temperature):
    ours, theirs = (3 * uneven(torch.empty(16, 50, device=device), seed) for seed in (0, 1))
    pair = (mx.DenseLogits(x, temperature=temperature) for x in (ours.requires_grad_(), theirs))
    mx.distillation_loss(*pair, kind=kind, reduction="sum").loss.backward()
    assert not ours.grad.any()


@pytest.mark.parametrize("temperature", [1e-5, 1e-8])
def test_a_greedy_student_with_ties_under_a_top_k_teacher(device, temperature):
    logits, leaf = logits_from([[21.0, 19.0, 21.0, 21.0]], "dense", device, temperature=temperature)
    teacher = mx.TopK(*(torch.tensor([[x]], device=device) for x in (0, math.log(0.5))))
    loss = mx.distillation_loss(logits, teacher).loss
    loss.backward()
    assert loss.item() == pytest.approx(0.5 * math.log(9 / 8), abs=1e-5)
    assert leaf.grad[0, 0].item() * temperature == pytest.approx(-1 / 6, rel=4e-3)


@pytest.mark.parametrize("row", [[0.0, 50.0], [0.0, 55.0], [0.0, -1.0]])
@pytest.mark.parametrize("upstream", [1e-18, 1e24])
def test_the_documented_range_of_upstream_gradients(device, row, upstream):
    logits, weight = logits_from([row], "linear", device)
    loss = mx.cross_entropy(logits, torch.tensor([0], device=device))
    loss.backward(torch.tensor(upstream, device=device))
    size = upstream / (1 + math.exp(-row[1]))
    assert weight.grad[:, 0].tolist() == pytest.approx([-size, size], rel=8e-3, abs=0)
