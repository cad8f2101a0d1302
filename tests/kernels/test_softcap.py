"""The softcap's own error, on logits that the GEMM gives exactly."""

import pytest
import torch

import megatron_xent as mx
from tests.support import reference

VOCAB = 300


@pytest.mark.parametrize("softcap", [0.5, 30.0, 64.0, 65.0, 1e6])
def test_no_cap_is_off_by_more_than_a_few_roundings(triton_device, softcap):
    """The short formula's error grows with the cap, so a large cap must not take it."""
    like = {"device": triton_device, "dtype": torch.bfloat16}
    hidden, weight = torch.zeros(64, 16, **like), torch.zeros(VOCAB, 16, **like)
    hidden[:, 0] = 2.0 ** (torch.arange(64) % 16 - 13)
    weight[:, 0] = torch.linspace(-4, 4, VOCAB)
    labels = torch.arange(64, device=triton_device) * 37 % VOCAB
    actual = mx.token_stats(mx.LinearLogits(hidden, weight, softcap=softcap), labels).log_prob
    logits = softcap * torch.tanh(hidden.double() @ weight.double().T / softcap)
    expected = reference.log_prob(logits, labels)
    torch.testing.assert_close(actual.double(), expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("softcap", [30.0, 1e3])
def test_an_infinite_bias_is_capped(triton_device, softcap):
    problem = reference.make_problem((5,), 16, VOCAB, torch.bfloat16, triton_device, bias=True)
    problem.bias.data[:2] = torch.tensor([-torch.inf, torch.inf])
    logits = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, softcap=softcap)
    expected = reference.log_prob(problem.exact().logits(softcap=softcap), problem.labels)
    actual = mx.token_stats(logits, problem.labels).log_prob
    reference.assert_values(actual, expected, torch.bfloat16)
