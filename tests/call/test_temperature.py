"""Temperatures as samplers record them: one a sequence, in any dtype, and 0 on padding."""

import math

import pytest
import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.reference import assert_gradients, assert_values, make_problem, uneven

VOCAB = 40


def log_probs(problem, temperature):
    logits = mx.LinearLogits(problem.hidden, problem.weight, temperature=temperature)
    return mx.token_stats(logits, problem.labels).log_prob


@pytest.mark.parametrize("shape", [(3, 1), (1, 3), (1, 1), ()])
def test_it_broadcasts(device, shape):
    problem = make_problem((3, 3), 16, VOCAB, torch.float32, device)
    temperature = 0.5 + torch.arange(math.prod(shape), device=device).view(shape) / 2
    exact = problem.exact()
    actual = log_probs(problem, temperature)
    expected = reference.log_prob(exact.logits(temperature=temperature), problem.labels)
    torch.autograd.backward([actual, expected], [uneven(actual), uneven(actual).double()])
    assert_values(actual, expected, torch.float32)
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("shape", [(3,), (1,), (3, 3, 1), (2, 1)])
def test_no_dimension_is_added(shape):
    with pytest.raises(ValueError, match=r"temperature has shape .* expected \(3, 3\)"):
        mx.DenseLogits(torch.zeros(3, 3, VOCAB), temperature=torch.ones(shape))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.uint16, torch.uint64]
)
def test_any_real_dtype(dtype):
    problem = make_problem((2, 3), 16, VOCAB, torch.float32, "cpu")
    temperature = torch.tensor([[3.0], [7.0]])
    assert torch.equal(log_probs(problem, temperature.to(dtype)), log_probs(problem, temperature))


def test_one_graph_broadcasts_for_any_length():
    def losses(values, temperature, labels):
        return mx.cross_entropy(mx.DenseLogits(values, temperature=temperature), labels)

    torch.compiler.reset()
    compiled = torch.compile(losses, backend="eager", fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (7, "fail_on_recompile")):
        problem = make_problem((2, length), 16, VOCAB, torch.float32, "cpu")
        inputs = problem.logits().detach(), torch.tensor([[0.5], [2.0]]), problem.labels
        with torch.compiler.set_stance(stance):
            assert compiled(*inputs) == losses(*inputs)


def smoothed(student, teacher, labels, mask):
    options = {"label_smoothing": 0.1, "z_loss": 1e-2, "reduction": "none"}
    return [mx.cross_entropy(student, labels, loss_mask=mask, **options)]


def stats(student, teacher, labels, mask):
    labels = labels if mask is None else labels.where(mask, -100)
    lists, _ = reference.make_lists(labels, [4] * len(labels), VOCAB)
    result = mx.token_stats(student, labels, entropy=True, support=lists)
    return [result.log_prob, result.logsumexp, result.entropy]


def distilled(student, teacher, labels, mask):
    options = {"kind": "jsd", "labels": labels, "label_weight": 0.3, "loss_mask": mask}
    return [mx.distillation_loss(student, teacher, **options).loss]


@pytest.mark.parametrize("loss", [smoothed, stats, distilled])
@pytest.mark.parametrize("by", ["label", "mask"])
@pytest.mark.parametrize("how", ["skipped", "computed", "dense"])
@pytest.mark.slow_if(
    "mask-stats",
    "triton-computed",
    "triton-dense",
    "triton-skipped-label",
    "triton-skipped-mask-distilled",
)
def test_an_ignored_tokens_may_be_anything(device, loss, by, how):
    junk = torch.tensor([0, -1, math.nan, math.inf, 1e-38], device=device)
    tokens = 20 if how != "computed" else 32 * len(junk) + 1  # under 1 in 32, none is skipped
    problem = make_problem((tokens,), 16, VOCAB, torch.bfloat16, device, bias=True)
    counted = torch.ones(tokens, dtype=torch.bool, device=device)
    counted[2 : 2 + len(junk)] = False
    labels = problem.labels.where(counted, -100) if by == "label" else problem.labels

    def outcome(temperature):
        hidden, weight, bias = problem.inputs
        if how == "dense":
            student = mx.DenseLogits(problem.logits(), temperature=temperature)
        else:
            student = mx.LinearLogits(hidden, weight, bias=bias, temperature=temperature)
        teacher = mx.LinearLogits(hidden.flip(0), weight, temperature=2 * temperature)
        results = loss(student, teacher, labels, counted if by == "mask" else None)
        return results, torch.autograd.grad(results, problem.inputs, [*map(uneven, results)])

    clean = 0.5 + torch.arange(tokens, device=device) / tokens
    recorded = clean.masked_scatter(~counted, junk)
    torch.testing.assert_close(outcome(recorded), outcome(clean), atol=0, rtol=0)


@pytest.mark.parametrize("whose", [0, 1], ids=["student", "teacher"])
def test_a_counted_tokens_must_be_positive(device, whose):
    problem = make_problem((2, 3), 16, VOCAB, torch.float32, device)
    problem.labels[1, 0] = -100
    temperatures = torch.ones(2, 2, 1, device=device)
    temperatures[whose, 1] = 0
    both = [mx.LinearLogits(*problem.inputs, temperature=it) for it in temperatures]
    with pytest.raises(ValueError, match=r"temperature .* got 0.0 at index \[1, 1\]"):
        mx.distillation_loss(*both, labels=problem.labels).loss.backward()
    assert problem.weight.grad is None
