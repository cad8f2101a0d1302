"""What verl and miles really pass to the functions that the drop-ins replace."""

import pytest
import torch

from megatron_xent.compat import miles, verl
from tests.support import reference
from tests.support.compat_cases import miles_inputs
from tests.support.reference import (
    assert_gradients,
    assert_values,
    exact_leaf,
    make_problem,
    tight_budget,
    uneven,
)
from tests.support.schedules import count_logits_computed


def backward_unevenly(*results):
    torch.autograd.backward(results, [uneven(x, i).to(x.dtype) for i, x in enumerate(results)])


@pytest.mark.parametrize("is_tight", [False, True])
def test_verl_recomputes_under_a_tight_budget(device, monkeypatch, is_tight):
    problem = make_problem((12, 1), 32, 900, torch.bfloat16, device)
    exact, labels = problem.exact(), problem.labels.T  # packed: [S, 1, H] beside [1, S]
    options = {"memory_budget": tight_budget(problem)} if is_tight else {}
    computed = count_logits_computed(monkeypatch, problem.hidden)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        results = verl.linear_cross_entropy(*problem.inputs, labels, 0.8, "none", None, **options)
    z = exact.logits(temperature=0.8)[:, 0]
    expected = reference.log_prob(z, labels[0]), reference.entropy(z)
    for ours, theirs in zip(results, expected, strict=True):
        assert_values(ours, theirs, torch.bfloat16)
    backward_unevenly(*results)
    backward_unevenly(*expected)
    assert_gradients(problem.inputs, exact.inputs)
    assert (max(x.shape[-1] for x in kept) < 900) == is_tight
    assert (computed() > z.numel()) == is_tight


def test_verl_names_a_budget_that_is_too_small():
    problem = make_problem((12,), 32, 900, torch.bfloat16, "cpu")
    with pytest.raises(ValueError, match="memory_budget"):
        verl.linear_cross_entropy(*problem.inputs, problem.labels, memory_budget=100)


def assert_only_the_log_prob_is_0(results, z, labels):
    expected = reference.log_prob(z, labels.index_fill(0, torch.tensor(2), -100))
    expected = expected.view_as(results[0]), reference.entropy(z)
    for ours, theirs in zip(results, expected, strict=True):
        assert_values(ours, theirs, torch.float32)
    backward_unevenly(*results)
    backward_unevenly(*expected)


def test_verl_takes_none_for_its_defaults_and_ignores_minus_100():
    problem = make_problem((6,), 16, 40, torch.float32, "cpu")
    problem.labels[2] = -100
    log_prob, entropy = verl.linear_cross_entropy(*problem.inputs, problem.labels, None, None)
    z = problem.exact().logits()
    assert_values(log_prob, reference.log_prob(z, problem.labels), torch.float32)
    assert_values(entropy, reference.entropy(z) * (problem.labels >= 0), torch.float32)


def test_verl_takes_a_label_beyond_the_vocabulary():
    problem = make_problem((6,), 16, 40, torch.float32, "cpu")
    problem.labels[2], exact = 40, problem.exact()
    results = verl.linear_cross_entropy(*problem.inputs, problem.labels)
    assert_only_the_log_prob_is_0(results, exact.logits(), problem.labels)
    assert_gradients(problem.inputs, exact.inputs)


def test_miles_takes_a_token_beyond_the_vocabulary():
    values, tokens, _ = miles_inputs("cpu", torch.float32)
    tokens[2], exact = values.shape[-1], exact_leaf(values)
    results = miles.calculate_log_probs_and_entropy(values, tokens, None, with_entropy=True)
    assert_only_the_log_prob_is_0(results, exact, tokens)
    assert_gradients([values], [exact])


@pytest.mark.parametrize("temperature", [0, 0.0, -1.0])
def test_miles_scores_a_greedy_rollout_unscaled(temperature):
    values, tokens, _ = miles_inputs("cpu", torch.float32)
    exact = exact_leaf(values)
    results = miles.calculate_log_probs_and_entropy(
        values, tokens, None, with_entropy=True, temperature=temperature
    )
    expected = reference.log_prob(exact, tokens)[:, None], reference.entropy(exact)
    for ours, theirs in zip(results, expected, strict=True):
        assert_values(ours, theirs, torch.float32)
    backward_unevenly(*results)
    backward_unevenly(*expected)
    assert_gradients([values], [exact])


def test_miles_still_refuses_a_nan_temperature():
    values, tokens, _ = miles_inputs("cpu", torch.float32)
    with pytest.raises(ValueError, match="temperature"):
        miles.calculate_log_probs_and_entropy(values, tokens, None, temperature=torch.nan)


@pytest.mark.parametrize("true_on_policy", [False, True])
def test_miles_takes_an_empty_response_beside_its_prompt(device, true_on_policy):
    values, prompt, mask = miles_inputs(device, torch.bfloat16)
    results = miles.calculate_log_probs_and_entropy(
        values[:0], prompt, None, True, true_on_policy=true_on_policy, sampling_mask=mask[:0]
    )
    assert [x.shape for x in results] == [(0,), (0,)]
    backward_unevenly(*results)
    assert not values.grad.any()


@pytest.mark.parametrize("unified", [False, True])
def test_miles_stored_log_probs_are_the_training_steps_bits(device, unified):
    values, tokens, _ = miles_inputs(device, torch.bfloat16)
    trained, _ = miles.calculate_log_probs_and_entropy(values, tokens, None, with_entropy=True)
    with torch.no_grad():
        stored, _ = miles.calculate_log_probs_and_entropy(
            values, tokens, None, debug_unified_grad_fused_logprob=unified
        )
    assert torch.equal(stored, trained) and not stored.requires_grad


def test_miles_true_on_policy_is_not_rounded_to_bf16(device):
    values, tokens, _ = miles_inputs(device, torch.bfloat16)
    log_prob, _ = miles.calculate_log_probs_and_entropy(values, tokens, None, true_on_policy=True)
    assert_values(log_prob, reference.log_prob(values.double(), tokens), torch.bfloat16)
