"""All of a call's work goes on the caller's stream."""

import pytest
import torch

import megatron_xent as mx
from tests.support.reference import ROOMY, make_problem, tight_budget, uneven

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tight", [False, True])
def test_a_non_default_stream_gives_the_same_bits(triton_device, tight):
    problem = make_problem((300,), 136, 3000, torch.bfloat16, triton_device)
    problem.labels[::3] = -100
    upstream, budget = uneven(problem.labels), 2 * tight_budget(problem) if tight else ROOMY

    def run(hidden, weight):
        logits = mx.LinearLogits(hidden, weight, memory_budget=budget)
        stats = mx.token_stats(logits, problem.labels, entropy=True)
        total = stats.log_prob + stats.entropy
        return total, torch.autograd.grad(total, (hidden, weight), upstream)

    expected = run(*problem.inputs)
    late = [torch.full_like(x, torch.nan) for x in problem.inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # so that work on any other stream would meet the NaN
        for copy, tensor in zip(late, problem.inputs, strict=True):
            copy.copy_(tensor.detach()).requires_grad_()
        actual = run(*late)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
