"""Hopper's own forward kernel gives the bits of the general one, which stands in for it."""

import importlib.metadata

import pytest
import torch
import triton

import megatron_xent as mx
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.forward import summary
from tests.support.reference import make_problem

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("statistics", [False, True])
@pytest.mark.parametrize("hidden_size", [64, 208, 1024, 1032, 2048])
@pytest.mark.parametrize(("tokens", "vocab"), [(1, 8), (2100, 9001)])
def test_matches_the_general_kernel(monkeypatch, tokens, vocab, hidden_size, statistics):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    problem = make_problem((tokens,), hidden_size, vocab, torch.bfloat16, "cuda")

    def run():
        logits = mx.LinearLogits(*problem.inputs)
        stats = mx.token_stats(logits, problem.labels, entropy=statistics, argmax=statistics)
        total = stats.log_prob + stats.entropy if statistics else stats.log_prob
        gradients = torch.autograd.grad(total.sum(), problem.inputs)
        return stats.log_prob, stats.entropy, stats.argmax, *gradients

    specialised = run()
    monkeypatch.setattr(summary, "suits_warpgroups", lambda *_: False)
    torch.testing.assert_close(specialised, run(), rtol=0, atol=0)


def test_the_released_triton_is_not_taken_for_a_snapshot():
    if not triton.__version__.startswith("3.6.") or "+git" in importlib.metadata.version("triton"):
        pytest.skip("needs the release of Triton 3.6")
    assert tile_table.has_gluon()
