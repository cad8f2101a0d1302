"""Ignored and masked tokens cost no GEMM, and change no other token's result."""

from functools import partial

import pytest
import torch

import megatron_xent as mx
from megatron_xent._backward import linear as _linear_gradients
from megatron_xent._engine import skip as _skipping
from megatron_xent._losses.cross_entropy import MaskHint, token_losses
from tests import reference
from tests.reference import assert_gradients, assert_values, make_problem, uneven
from tests.test_stream import count_logits_computed

TOKENS, VOCAB = 24, 304


@pytest.fixture(autouse=True)
def no_recent_calls(monkeypatch):
    monkeypatch.setattr(_skipping, "_wary_calls", {})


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
    matmul_into = _linear_gradients.matmul_into

    def recorded(out, left, right, add):
        shapes.add(tuple(sorted(left.shape)))
        matmul_into(out, left, right, add=add)

    monkeypatch.setattr(_linear_gradients, "matmul_into", recorded)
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


def test_a_wrong_guess_costs_one_forward_and_changes_no_bit(device, monkeypatch):
    problem, counted = masked_problem(device)
    computed = count_logits_computed(monkeypatch, problem.weight)

    def run(labels):
        before = computed()
        losses = torch.utils.checkpoint.checkpoint(
            mx.linear_cross_entropy, *problem.inputs, labels, reduction="none", use_reentrant=False
        )
        tokens = (computed() - before) // VOCAB
        return tokens, losses, *torch.autograd.grad(losses, problem.inputs, uneven(losses))

    _, all_losses, *_ = run(problem.labels.clamp(min=0))
    (surprised, *first), (prepared, *second) = run(problem.labels), run(problem.labels)
    assert (surprised, prepared) == (TOKENS + TOKENS // 3, TOKENS // 3)
    assert all(map(torch.equal, first, second))
    assert torch.equal(first[0], all_losses * counted)


def test_a_gradient_for_a_token_that_a_hint_skipped_is_an_error(device):
    problem, counted = masked_problem(device)
    problem.weight.main_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    logits = mx.LinearLogits(*problem.inputs, accumulate_into_main_grad=True)
    hint = MaskHint(counted.float(), None, "pass --everything")
    losses = token_losses(logits, problem.labels.clamp(min=0), hint=hint).loss
    assert torch.equal(losses != 0, counted)
    with pytest.raises(ValueError, match=r"masked token's gradient must be 0.*pass --everything"):
        losses.sum().backward(retain_graph=True)
    assert not problem.weight.main_grad.any() and problem.hidden.grad is None
    (losses * counted).sum().backward()
    assert problem.weight.main_grad.any()


def test_selective_checkpointing_sees_the_same_operations_twice():
    problem, counted = masked_problem("cpu")
    exact, checkpointing = problem.exact(), torch.utils.checkpoint
    mx.linear_cross_entropy(*problem.inputs, problem.labels.clamp(min=0))  # nothing to skip so far
    contexts = partial(
        checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    checkpointing.checkpoint(
        mx.linear_cross_entropy,
        *problem.inputs,
        problem.labels,
        use_reentrant=False,
        context_fn=contexts,
    ).backward()
    reference.cross_entropy(exact.logits(), problem.labels)[counted].mean().backward()
    assert_gradients(problem.inputs, exact.inputs)
