"""CUDA graphs in a process that has loaded no kernel for an earlier test."""

import pytest

from tests.support.jobs import python

pytest.importorskip("megatron")
pytest.importorskip("transformer_engine")

TESTS = "tests/distributed/mcore/test_cuda_graph.py"


def check(test):
    result = python("-m", "pytest", "-q", f"{TESTS}::{test}")
    assert result.code == 0 and "1 passed" in result.output, result.output[-5000:]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("implementation", ["full_iteration", "none"])
def test_a_full_iteration_is_captured(implementation, dtype):
    check(f"test_a_budget_that_streams[{implementation}-{dtype}]")


@pytest.mark.gpu
def test_a_sampled_backward_is_captured():
    check("test_a_sampled_backward[bf16]")
