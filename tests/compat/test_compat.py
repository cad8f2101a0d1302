"""The drop-ins keep their originals' signs, shapes and reductions."""

import pytest
import torch

from megatron_xent.compat import fast_llm, miles, verl
from tests.support import reference
from tests.support.compat_cases import FAST_LLM_CALLS, check_fast_llm, miles_inputs
from tests.support.reference import (
    assert_gradients,
    assert_values,
    exact_leaf,
    make_problem,
)


@pytest.mark.parametrize("reduction", ["none", "sum", "Mean"])
def test_verl(device, reduction):
    problem = make_problem((2, 9), 32, 300, torch.bfloat16, device)
    exact = problem.exact()
    log_prob, entropy = verl.linear_cross_entropy(*problem.inputs, problem.labels, 1.5, reduction)
    z = exact.logits(temperature=1.5).flatten(0, 1)
    expected = reference.log_prob(z, problem.labels.flatten())
    expected = {"none": expected, "sum": expected.sum(), "Mean": expected.mean()}[reduction]
    assert_values(log_prob, expected, torch.bfloat16)
    assert_values(entropy, reference.entropy(z), torch.bfloat16)
    (log_prob + entropy).sum().backward()
    (expected + reference.entropy(z)).sum().backward()
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("true_on_policy", [False, True])
def test_miles_in_fp64(true_on_policy):
    values, tokens, mask = miles_inputs("cpu", torch.float64)
    exact = exact_leaf(values)
    log_prob, entropy = miles.calculate_log_probs_and_entropy(
        values, tokens, None, True, True, 4, true_on_policy, 37, mask, 0.7
    )
    z = reference.transform(exact, temperature=0.7, vocab_size=37 if true_on_policy else None)
    expected = reference.log_prob(z, tokens, mask)
    assert_values(log_prob, expected if true_on_policy else expected[:, None], torch.float64)
    assert_values(entropy, reference.entropy(z), torch.float64)
    (log_prob.sum() + entropy.sum()).backward()
    (expected + reference.entropy(z)).sum().backward()
    assert_gradients([values], [exact])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_miles_is_the_same_for_every_chunk_size(device, dtype):
    values, tokens, mask = miles_inputs(device, dtype)

    def run(chunk_size):
        results = miles.calculate_log_probs_and_entropy(
            values, tokens, None, True, True, chunk_size, True, 37, mask
        )
        return *results, *torch.autograd.grad(sum(results).sum(), values)

    assert all(map(torch.equal, run(-1), run(4)))


def test_miles_entropy_options_and_no_rows(device):
    values, tokens, _ = miles_inputs(device, torch.float32)
    assert miles.calculate_log_probs_and_entropy(values, tokens, None)[1] is None
    log_prob, entropy = miles.calculate_log_probs_and_entropy(values, tokens, None, True, False)
    assert log_prob.requires_grad and not entropy.requires_grad
    empty = miles.calculate_log_probs_and_entropy(values[:0], tokens[:0], None, True)
    assert [x.shape for x in empty] == [(0,), (0,)]


@pytest.mark.parametrize("columns", [5000, 65536, 65537])
@pytest.mark.parametrize(("kind", "form"), FAST_LLM_CALLS)
@pytest.mark.slow_if("65537")
def test_fast_llm(device, request, kind, form, columns):
    if columns == 65536 and device.type == "cpu" and "triton" in request.node.name:
        pytest.skip("slow under the interpreter, which runs the next size")
    check_fast_llm(device, kind, form, columns)


def test_fast_llm_names_a_format_it_cannot_take():
    values = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="target_format .* got 'labels'"):
        fast_llm.reverse_kl_forward_backward(values, values, None, 1.0, target_format="labels")
