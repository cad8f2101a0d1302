"""Machines on which the kernels can't run: ROCm, old GPUs, and an old or absent Triton."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent import kernels
from megatron_xent._self_check import run_check
from megatron_xent.kernels import machine
from tests.support import reference
from tests.support.machines import UNSUPPORTED, gpu, pretend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=UNSUPPORTED)
def cause(request, monkeypatch):
    arguments, cause = UNSUPPORTED[request.param]
    pretend(monkeypatch, **arguments)
    return cause


@pytest.mark.parametrize("triton", ["3.4.0+gitc817b9b6", "3.10.0", "4.0.0rc1"])
@pytest.mark.parametrize("major", [8, 9, 12])
def test_a_supported_machine_takes_the_kernels(monkeypatch, major, triton):
    pretend(monkeypatch, gpu("a GPU", major), triton=triton)
    assert kernels.uses_triton(torch.empty(0, device=DEVICE))


def test_a_fused_product_is_an_error(cause):
    problem = reference.make_problem((5,), 16, 300, torch.bfloat16, DEVICE)
    with pytest.raises(RuntimeError, match=f"{cause}.*pass DenseLogits"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels)


def test_fp64_needs_no_kernels(cause):
    assert cause in machine.machine_obstacle(torch.empty(0, device=DEVICE))
    problem = reference.make_problem((5,), 16, 300, torch.float64, DEVICE)
    actual = mx.token_stats(mx.LinearLogits(*problem.inputs), problem.labels).log_prob
    expected = reference.log_prob(problem.exact().logits(), problem.labels)
    reference.assert_values(actual, expected, torch.float64)


def test_dense_logits_run_in_plain_torch(cause):
    """A head that stays stock gives these, for its own options and for its caller's loss."""
    problem = reference.make_problem((5,), 16, 300, torch.bfloat16, DEVICE)
    values = (problem.hidden @ problem.weight.T).detach().requires_grad_()
    exact, upstream = values.detach().double().requires_grad_(), reference.uneven(problem.labels)
    stats = mx.token_stats(mx.DenseLogits(values), problem.labels, entropy=True)
    actual = stats.log_prob + stats.entropy
    expected = reference.log_prob(exact, problem.labels) + reference.entropy(exact)
    actual.backward(upstream)
    expected.backward(upstream.double())
    reference.assert_values(actual, expected, torch.bfloat16)
    reference.assert_gradients([values], [exact])


def test_the_self_check_fails_with_the_cause(cause, capsys):
    assert run_check() == 1
    output = capsys.readouterr().out
    assert cause in output.splitlines()[-1] and "stays stock" in output
    assert "is checked" not in output and "  ok" not in output
