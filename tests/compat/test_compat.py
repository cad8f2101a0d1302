"""The drop-ins keep their originals' signs, shapes and reductions."""

import enum

import pytest
import torch

from megatron_xent.compat import fast_llm, miles, verl
from tests.support import reference
from tests.support.reference import (
    assert_gradients,
    assert_values,
    exact_leaf,
    make_problem,
    relative_error,
    uneven,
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


def miles_inputs(device, dtype):
    values = (3 * uneven(torch.empty(6, 40, device=device))).to(dtype).requires_grad_()
    tokens = torch.arange(6, device=device) * 7
    mask = (uneven(values, 4) > 0.5).scatter(1, tokens[:, None], True)
    mask[:, 37:] = True
    return values, tokens, mask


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


class TargetFormat(enum.StrEnum):
    labels = "labels"
    logits = "logits"
    probabilities = "probabilities"


FAST_LLM_CALLS = [
    ("cross_entropy", TargetFormat.labels),
    ("cross_entropy", "logits"),
    ("cross_entropy", TargetFormat.probabilities),
    ("reverse_kl", TargetFormat.logits),
]


def check_fast_llm(device, kind, form, columns, shard=slice(None), group=None):
    values, theirs = (3 * uneven(torch.empty(3, columns, device=device), seed) for seed in (1, 2))
    exact, mask = exact_leaf(values), torch.tensor([True, False, True], device=device)
    if form == "labels":
        target, loss_mask = torch.tensor([columns - 1, -1, 0], device=device), None
        losses = reference.cross_entropy(exact * 0.7, target.clamp(min=0))
    else:
        z, loss_mask = theirs.double() * 0.7 / 2, mask
        target = (theirs if form == "logits" else z.softmax(1).float())[:, shard]
        losses = reference.divergence(kind, exact * 0.7, z)
    expected = (losses * mask).mean()
    (expected * 5).backward()

    function = getattr(fast_llm, f"{kind}_forward_backward")
    options = {
        "logits_scale_factor": 0.7,
        "teacher_softmax_temperature": 2.0,
        "target_format": form,
    }
    with torch.no_grad():
        loss, gradient = function(values[:, shard], target, loss_mask, 5.0, group, **options)
    assert loss.shape == () and relative_error(loss, expected) < 2e-5
    assert relative_error(gradient, exact.grad[:, shard]) < 2e-5
    same_loss, no_gradient = function(values[:, shard], target, loss_mask, None, group, **options)
    assert same_loss == loss and no_gradient is None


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
