"""The ends of each range: greedy temperatures, upstream gradients, masks, and flat logits."""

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
from tests.support.schedules import count_logits_computed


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
@pytest.mark.parametrize("kind", ["reverse_kl", "jsd", "total_variation"])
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


@pytest.mark.parametrize("row", [[0.0, 45.0], [0.0, 55.0], [0.0, -1.0]])
@pytest.mark.parametrize("upstream", [1e-36, 1e-30, 1e-28, 1e-18, 1e24, 1e30, 1e36])
def test_an_upstream_gradient_of_any_size(device, row, upstream):
    logits, weight = logits_from([row], "linear", device)
    loss = mx.cross_entropy(logits, torch.tensor([0], device=device))
    loss.backward(torch.tensor(upstream, device=device))
    size = upstream / (1 + math.exp(-row[1]))
    assert weight.grad[:, 0].tolist() == pytest.approx([-size, size], rel=8e-3, abs=0)


def smoothed(logits, z, labels):
    ours = mx.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
    return ours, reference.cross_entropy(z, labels, label_smoothing=0.1)


def with_entropy(logits, z, labels):
    stats = mx.token_stats(logits, labels, entropy=True)
    return stats.log_prob + stats.entropy, reference.log_prob(z, labels) + reference.entropy(z)


def at_other_ids(logits, z, labels):
    ids = torch.stack([labels.roll(1), labels.roll(2)], 1)
    ours = mx.token_stats(logits, labels, log_probs_at=ids).log_probs_at
    return ours.sum(1), reference.log_probs_at(z, ids).sum(1)


def plain(logits, z, labels):
    return mx.token_stats(logits, labels).log_prob, reference.log_prob(z, labels)


@pytest.mark.parametrize("loss", [plain, smoothed, with_entropy, at_other_ids])
@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("size", [1e-30, 1e32])
@pytest.mark.slow_if("triton-1e+32-True", "triton-1e-30-True-smoothed")
def test_every_loss_takes_them_with_labels_far_under_the_top(device, loss, tight, size):
    problem = make_problem((12,), 32, 600, torch.bfloat16, device, bias=True)
    with torch.no_grad():
        problem.bias[problem.labels[::2]] = -36  # about 45 nats under the top
    exact, budget = problem.exact(), tight_budget(problem) if tight else ROOMY
    logits = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, memory_budget=budget)
    ours, theirs = loss(logits, exact.logits(), problem.labels)
    upstream = uneven(ours) * size
    ours.backward(upstream), theirs.backward(upstream.double())
    assert_gradients(problem.inputs, exact.inputs)


def test_tokens_of_one_call_may_be_at_both_ends(device):
    problem = make_problem((130,), 16, 300, torch.bfloat16, device)
    problem.weight.requires_grad_(False)
    exact = problem.exact()
    ours, theirs = plain(mx.LinearLogits(*problem.inputs), exact.logits(), problem.labels)
    sizes = torch.tensor([1e-34, 1.0, 1e34], device=device).repeat(44)[:130]
    ours.backward(sizes), theirs.backward(sizes.double())
    per_size = [x.hidden.grad.double() / sizes[:, None] for x in (problem, exact)]
    assert relative_error(*per_size) < reference.GRADIENT_ERROR[torch.bfloat16]


@pytest.mark.parametrize("form", ["linear", "dense"])
@pytest.mark.parametrize("low", [-1e9, -1e30])
def test_a_label_that_a_bias_masks_has_its_finite_loss(device, form, low):
    values = torch.tensor([low, 0.0, 0.0] + [low] * 600, device=device).requires_grad_()
    zeros = torch.zeros(603, 8, device=device, dtype=torch.bfloat16)
    logits = mx.DenseLogits(values[None])
    if form == "linear":
        logits = mx.LinearLogits(zeros[:1], zeros, bias=values)
    loss = mx.cross_entropy(logits, torch.tensor([0], device=device))
    loss.backward()
    assert loss.item() == pytest.approx(-low, rel=1e-6)
    assert values.grad.tolist() == pytest.approx([-1, 0.5, 0.5] + [0] * 600, abs=4e-3)


@pytest.mark.parametrize("form", ["linear", "dense"])
def test_logits_that_are_all_masked_alike_are_uniform(device, form):
    logits, _ = logits_from([[-(2.0**30)] * 300], form, device)
    stats = mx.token_stats(logits, torch.tensor([7], device=device), entropy=True)
    assert (-stats.log_prob.item(), stats.entropy.item()) == pytest.approx([math.log(300)] * 2)


def entropy_gradient_errors(problem, **options):
    exact = problem.exact()
    logits = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, **options)
    ours, theirs = mx.token_stats(logits, problem.labels, entropy=True).entropy, exact.logits()
    ours.backward(uneven(ours)), reference.entropy(theirs).backward(uneven(ours).double())
    pairs = problem.hidden.grad, exact.hidden.grad
    worst_token = max(map(relative_error, *pairs))
    return worst_token, relative_error(problem.weight.grad, exact.weight.grad)


def flat_problem(device, spread, tokens=16, vocab=2000):
    problem = make_problem((tokens,), 64, vocab, torch.bfloat16, device)
    with torch.no_grad():
        problem.hidden.copy_(uneven(problem.hidden, seed=5) - 0.5)
        problem.weight *= spread / 3
    return problem


@pytest.mark.parametrize("spread", [0.002, 0.02, 0.15, 0.3])
@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.slow_if("triton-True-0.02", "triton-True-0.15", "triton-True-0.3")
def test_the_entropy_s_gradient_under_a_fresh_head(device, spread, tight):
    problem = flat_problem(device, spread)
    errors = entropy_gradient_errors(
        problem, memory_budget=tight_budget(problem) if tight else ROOMY
    )
    assert max(errors) < (5e-3 if spread < 0.2 else 2e-2)


@pytest.mark.parametrize("kind", ["one flat token", "one id stands out", "few ids are allowed"])
def test_and_on_other_kinds_of_flat_row(device, kind):
    problem = flat_problem(device, 3.0 if kind == "one flat token" else 0.002)
    bias = torch.zeros(2000, device=device)
    if kind == "one flat token":
        problem.hidden.data[5] /= 1024
    elif kind == "one id stands out":  # as a token's own does under a tied head
        bias[17] = 1.25
    else:
        bias[4:] = -1e4
    problem.bias = bias
    assert max(entropy_gradient_errors(problem)) < 2e-2


@pytest.mark.parametrize("kind", ["peaked", "a few ties", "zero states", "a small bonus"])
def test_other_rows_cost_no_fourth_gemm(triton_device, monkeypatch, kind):
    problem = flat_problem(triton_device, 0.02 if kind == "a small bonus" else 3.0, vocab=300)
    with torch.no_grad():
        if kind == "a few ties":
            problem.weight[1] = problem.weight[0] * (1 + 2**-7)
            problem.hidden[0] = 3 * problem.weight[0]
        problem.hidden[:8] *= kind != "zero states"
    computed = count_logits_computed(monkeypatch, problem.weight)
    stats = mx.token_stats(mx.LinearLogits(*problem.inputs), problem.labels, entropy=True)
    bonus = stats.log_prob + 0.01 * stats.entropy
    (bonus if kind == "a small bonus" else stats.entropy).sum().backward()
    assert computed() == 16 * 300


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.002, 0.02, 0.19, 0.25])
@pytest.mark.parametrize("budget", [ROOMY, 32 << 20])
def test_a_fresh_head_of_a_real_size(spread, budget):
    problem = flat_problem("cuda", spread, tokens=256, vocab=128256)
    assert max(entropy_gradient_errors(problem, memory_budget=budget)) < 2e-2


@pytest.mark.gpu
def test_a_cuda_graph_that_was_captured_on_peaked_rows_is_right_on_flat_ones():
    from megatron_xent.kernels.gpu.gradient import _product_gradient

    problem, graph, stream = flat_problem("cuda", 3.0), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        entropy = mx.token_stats(mx.LinearLogits(*problem.inputs), entropy=True).entropy
        return torch.autograd.grad(entropy.sum(), problem.inputs)

    # As in a fresh process, whose warm-up never recomputes.
    _product_gradient._variants.clear(), _product_gradient.function.device_caches.clear()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        gradients = step()
    problem.weight.data /= 1024
    graph.replay()
    exact = problem.exact()
    expected = torch.autograd.grad(reference.entropy(exact.logits()).sum(), exact.inputs)
    assert max(map(relative_error, gradients, expected)) < 5e-3
