"""CUDA graphs in a process that has loaded no kernel for an earlier test."""

import pytest

from tests.support.jobs import python

pytest.importorskip("megatron")
pytest.importorskip("transformer_engine")

TEST = "tests/distributed/mcore/test_cuda_graph.py::test_a_budget_that_streams"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("implementation", ["full_iteration", "none"])
def test_a_full_iteration_is_captured(implementation, dtype):
    result = python("-m", "pytest", "-q", f"{TEST}[{implementation}-{dtype}]")
    assert result.code == 0 and "1 passed" in result.output, result.output[-5000:]
