"""`python -m megatron_xent --check` passes on sound code, and fails on a wrong result."""

import math

import pytest
import torch

from megatron_xent._self_check import comparisons, run_check
from tests.support.jobs import python, torchrun
from tests.support.schedules import schedule_of


def verdicts(output):
    lines = (line for line in output.splitlines() if line.endswith(("  ok", "  MISMATCH")))
    return {line.split("  ")[0]: line.split()[-1] for line in lines}


def test_it_reports_the_set_up_and_passes():
    result = python("-m", "megatron_xent", "--check")
    assert result.code == 0 and set(verdicts(result.output).values()) == {"ok"}, result.output
    back_end = "Triton" if torch.cuda.is_available() else "plain torch"
    assert f"back end {back_end}" in " ".join(result.output.split())
    assert torch.__version__.split("+")[0] in result.output


@pytest.mark.slow
def test_a_fault_on_the_last_rank_alone_fails_the_run(tmp_path):
    script = tmp_path / "faulty.py"
    script.write_text(
        "import os, runpy, torch\n"
        "from megatron_xent._backward.linear import LinearGradients\n"
        "sound = LinearGradients.hidden_gradient\n"
        "def faulty(self):\n"
        "    is_hit = os.environ['RANK'] == '1' and self.head.source.dtype == torch.float16\n"
        "    return sound(self) * (1.01 if is_hit else 1)\n"
        "LinearGradients.hidden_gradient = faulty\n"
        "runpy.run_module('megatron_xent', run_name='__main__')\n"
    )
    result = torchrun(2, script, "--check")
    found = verdicts(result.output)
    assert result.code == 1 and found.pop("cross-entropy, fp16") == "MISMATCH", result.output
    assert set(found.values()) == {"ok"}
    assert result.output.count("FAILED: do not train") == 1


def test_tf32_is_off_whatever_the_environment_says():
    code = (
        "import torch, megatron_xent._self_check as check;"
        "check.comparisons = lambda *_: print(torch.backends.cuda.matmul.fp32_precision) or {};"
        "check.run_check()"
    )
    assert "\nieee\n" in python("-c", code, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1").output


def test_nan_is_a_mismatch(monkeypatch):
    nan = {"NaN": lambda: torch.tensor([0, math.nan])}
    monkeypatch.setattr("megatron_xent._self_check.comparisons", lambda *_: nan)
    assert run_check() == 1


@pytest.mark.parametrize("schedule", ["keep", "recompute", "stream"])
def test_each_schedule_is_the_one_it_names(schedule):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    comparison = comparisons(device, None)[f"cross-entropy, {schedule} schedule"]
    assert schedule_of(comparison).startswith(f"{schedule} schedule")
