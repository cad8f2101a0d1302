"""An on-policy ratio must be exactly 1."""

import pytest
import torch

import megatron_xent as mx
from tests.support.invariance import assert_invariant
from tests.support.reference import make_lists, make_problem, tight_budget, uneven


@pytest.mark.parametrize("hidden_size", [64, 1088])
@pytest.mark.slow_if("triton-1088")
def test_linear_logits(device, hidden_size):
    tokens, vocab = (1500, 20011) if device.type == "cuda" else (131, 600)
    problem = make_problem((tokens,), hidden_size, vocab, torch.bfloat16, device)
    assert_invariant(*problem.inputs, problem.labels, tight_budget(problem))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_with_bias_and_softcap(dtype):
    problem = make_problem((700,), 256, 9000, dtype, "cuda", bias=True)
    options = {"bias": problem.bias, "softcap": 15.0}
    assert_invariant(*problem.inputs[:2], problem.labels, tight_budget(problem), **options)


@pytest.mark.parametrize("vocab", [5001, 5008])
def test_dense_logits(device, vocab):
    values = (3 * uneven(torch.empty(9, vocab, device=device))).bfloat16()
    labels = torch.arange(9, device=device) * 600
    together = mx.token_stats(mx.DenseLogits(values), labels, entropy=True, argmax=True)
    for rows in (slice(3, 4), torch.tensor([8, 1, 5], device=device)):
        apart = mx.token_stats(mx.DenseLogits(values[rows]), labels[rows], entropy=True)
        assert torch.equal(apart.entropy, together.entropy[rows])
        alone = mx.token_stats(mx.DenseLogits(values[rows]), labels[rows])
        assert torch.equal(alone.log_prob, together.log_prob[rows])


@pytest.mark.parametrize("source", ["linear", "dense"])
@pytest.mark.slow_if("triton-linear")
def test_a_list_does_not_depend_on_its_neighbours(device, source):
    lengths = [3, 700, 0, 1000, 40, 17]
    problem = make_problem((6,), 64, 1200, torch.bfloat16, device)
    support, _ = make_lists(problem.labels, lengths, 1200)
    values = problem.logits().detach()

    def run(rows, ids, offsets, **asked):
        linear = mx.LinearLogits(problem.hidden[rows], problem.weight)
        logits = linear if source == "linear" else mx.DenseLogits(values[rows])
        lists = mx.Support(ids, offsets)
        return mx.token_stats(logits, problem.labels[rows], support=lists, **asked).log_prob

    together = run(slice(None), support.ids, support.offsets)
    assert torch.equal(run(slice(None), support.ids, support.offsets, entropy=True), together)
    for row, ids in enumerate(support.ids.split(lengths)):
        alone = run(slice(row, row + 1), ids.flip(0), torch.tensor([0, len(ids)], device=device))
        assert torch.equal(alone, together[row : row + 1])


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    problem = make_problem((2000,), 512, 3000, torch.bfloat16, "cuda")
    support, _ = make_lists(problem.labels, [64, 900] * 1000, 3000)

    def gradients():
        stats = mx.token_stats(
            mx.LinearLogits(*problem.inputs), problem.labels, support=support, entropy=True
        )
        mixed = stats.log_prob + stats.entropy
        return torch.autograd.grad(mixed, problem.inputs, uneven(mixed))

    assert all(map(torch.equal, gradients(), gradients()))
