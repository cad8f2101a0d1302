"""Ignored and masked tokens cost no GEMM, and change no other token's result."""

from unittest import mock

import pytest
import torch

import megatron_xent as mx
from megatron_xent._backward import products
from megatron_xent._engine import keep
from megatron_xent._terms import softmax
from megatron_xent.kernels import kernels_for
from tests.support import reference
from tests.support.reference import assert_gradients, assert_values, make_problem, uneven
from tests.support.schedules import count_logits_computed

TOKENS, VOCAB = 24, 304


def masked_problem(device):
    problem = make_problem((TOKENS // 2, 2), 32, VOCAB, torch.bfloat16, device)
    counted = (torch.arange(TOKENS, device=device) % 3 == 1).view(problem.labels.shape)
    problem.labels[~counted] = -100
    return problem, counted


@pytest.mark.parametrize(
    "loss", ["cross_entropy", "entropy", "linear teacher", "dense teacher", "top_k"]
)
def test_every_gemm_takes_only_the_counted_tokens(device, monkeypatch, loss):
    problem, counted = masked_problem(device)
    exact, temperature = problem.exact(), 1 + uneven(counted).abs()
    logits, z = (
        mx.LinearLogits(*problem.inputs, temperature=temperature),
        exact.logits(temperature=temperature),
    )
    model = make_problem(counted.shape, 16, VOCAB, torch.bfloat16, device, seed=3)
    theirs = model.exact().logits().detach()
    log_probs, ids = theirs.log_softmax(-1).float().topk(4)
    computed, shapes = count_logits_computed(monkeypatch, problem.weight), set()
    matmul_into = products.matmul_into

    def recorded(out, left, right, add):
        shapes.add(tuple(sorted(left.shape)))
        matmul_into(out, left, right, add=add)

    monkeypatch.setattr(products, "matmul_into", recorded)
    if loss == "cross_entropy":
        ours = mx.cross_entropy(logits, problem.labels, reduction="none")
        expected = reference.cross_entropy(z, problem.labels)
    elif loss == "entropy":
        ours = mx.token_stats(logits, problem.labels, entropy=True).entropy
        expected = reference.entropy(z)
    else:
        teacher = {
            "linear teacher": mx.LinearLogits(*model.inputs),
            "dense teacher": mx.DenseLogits(theirs.float()),
            "top_k": mx.TopK(ids, log_probs),
        }[loss]
        ours = mx.distillation_loss(logits, teacher, loss_mask=counted, reduction="none").loss
        expected = reference.divergence("forward_kl", z, theirs)
        if loss == "top_k":
            expected = reference.top_k_divergence("forward_kl", z, ids, log_probs)
    torch.autograd.backward([ours, expected], [uneven(ours), uneven(ours).double() * counted])
    assert_values(ours, expected * counted, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)
    assert computed() == TOKENS // 3 * VOCAB * (2 if loss.endswith("teacher") else 1)
    assert shapes == {(TOKENS // 3, VOCAB)}


def test_a_call_does_the_same_whatever_came_before(device, monkeypatch):
    problem, counted = masked_problem(device)
    computed = count_logits_computed(monkeypatch, problem.weight)

    def run(labels):
        before = computed()
        losses = mx.linear_cross_entropy(*problem.inputs, labels, reduction="none")
        tokens = (computed() - before) // VOCAB
        return tokens, losses, *torch.autograd.grad(losses, problem.inputs, uneven(losses))

    everything, all_losses, *_ = run(problem.labels.clamp(min=0))
    (after_unmasked, *first), (after_masked, *second) = run(problem.labels), run(problem.labels)
    assert (everything, after_unmasked, after_masked) == (TOKENS, TOKENS // 3, TOKENS // 3)
    assert all(map(torch.equal, first, second))
    assert torch.equal(first[0], all_losses * counted)


@pytest.mark.parametrize("fp8", [False, True])  # permitted, but the call is too small for it
def test_the_gemm_that_starts_before_the_count_is_known_writes_nothing(device, monkeypatch, fp8):
    (problem, _), slabs, new_slab = masked_problem(device), [], softmax.new_slab

    def marked_slab(*args, **kwargs):
        slabs.append(new_slab(*args, **kwargs).fill_(7))
        return slabs[-1]

    monkeypatch.setattr(keep, "new_slab", marked_slab)
    monkeypatch.setattr(softmax, "new_slab", marked_slab)
    mx.linear_cross_entropy(*problem.inputs, problem.labels, fp8_backward=fp8)
    untouched = [(len(slab), bool((slab == 7).all())) for slab in slabs]
    assert untouched == [(TOKENS, True), (TOKENS // 3, False)]


@pytest.mark.parametrize("skips", [False, True])
def test_a_sampled_call_in_chunks_starts_before_the_count_is_known(device, monkeypatch, skips):
    problem = masked_problem(device)[0]
    labels = problem.labels if skips else problem.labels.clamp(min=0)
    expected = mx.linear_cross_entropy(*problem.inputs, labels)
    computed = count_logits_computed(monkeypatch, problem.weight)
    kernels = kernels_for(problem.weight)
    monkeypatch.setattr(kernels, "summarize", mock.Mock(wraps=kernels.summarize))
    loss = mx.linear_cross_entropy(*problem.inputs, labels, backward_samples=16, memory_budget=8000)
    assert sum(call.kwargs["census"] is not None for call in kernels.summarize.mock_calls) > 1
    assert computed() == (labels >= 0).sum() * VOCAB
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("ignored", "rows"), [(1, 64), (2, 62)])
def test_one_token_in_32_is_worth_skipping(device, monkeypatch, ignored, rows):
    problem = make_problem((64,), 16, 20, torch.float32, device)
    problem.labels[:ignored] = -100
    computed = count_logits_computed(monkeypatch, problem.weight)
    mx.linear_cross_entropy(*problem.inputs, problem.labels)
    assert computed() == rows * 20
