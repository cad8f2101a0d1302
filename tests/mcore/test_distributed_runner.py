"""One rank's failure fails a torchrun of tests/distributed, without a hang."""

import shutil

import pytest

from tests.support.jobs import REPOSITORY, torchrun

TESTS = """
import torch.distributed as dist

def test_fails_on_one_rank():
    assert dist.get_rank() == 0, "only rank 1 fails"

def test_goes_on():
    dist.barrier()

def test_leaves_the_other_waiting():
    assert dist.get_rank() == 0, "rank 0 now waits"
    dist.barrier()
"""


@pytest.mark.slow
def test_a_failure_on_rank_1_ends_the_run(tmp_path):
    shutil.copy(REPOSITORY / "tests" / "distributed" / "conftest.py", tmp_path)
    (tmp_path / "test_ranks.py").write_text(TESTS)
    result = torchrun(
        2, "-m", "pytest", "-v", path=[REPOSITORY], cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
    )
    assert result.code != 0
    assert "test_fails_on_one_rank FAILED" in result.output  # as rank 0 reports it
    assert "test_goes_on PASSED" in result.output
    assert "rank 0 now waits" in result.output
