"""The FP8 backward's training study and its table of errors, at a toy's size."""

import json
import re

import pytest
import torch

from scripts.accuracy import fp8 as accuracy
from scripts.fp8_study import training
from scripts.fp8_study.__main__ import main as study

pytestmark = pytest.mark.usefixtures("fp8_kernels")
TOY = "--steps 10 --batch 4 --length 16 --width 64 --layers 1 --vocab-size 300 --seeds 1"


@pytest.fixture
def arguments(tmp_path):
    torch.save(torch.arange(2000) ** 2 % 7 * 40, tmp_path / "tokens.pt")
    return f"{TOY} --tokens {tmp_path}/tokens.pt --results {tmp_path}/runs.jsonl".split()


def test_the_study_pairs_each_head_with_stock_and_repeats_no_run(arguments, tmp_path, capsys):
    study([*arguments, "--heads", "stock"])
    study([*arguments, "--plot", str(tmp_path / "gaps.png")])
    runs = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    assert [run["head"] for run in runs] == ["stock", "bf16", "fp8"]
    assert all(run["curve"][-1]["all"] < run["curve"][0]["all"] - 0.3 for run in runs)
    gap = runs[2]["curve"][-1]["all"] - runs[0]["curve"][-1]["all"]
    printed = re.search(r"fp8 +(\S+) on average", capsys.readouterr().out)[1]
    assert abs(gap) < 2e-3 and float(printed) == pytest.approx(gap, abs=1e-4)
    assert (tmp_path / "gaps.png").read_bytes().startswith(b"\x89PNG")


def test_the_study_fails_if_fp8_did_not_run(arguments, monkeypatch):
    monkeypatch.setitem(training.HEADS, "fp8", training.HEADS["bf16"])
    with pytest.raises(RuntimeError, match="did not run"):
        study([*arguments, "--heads", "fp8"])


def test_the_table_of_errors(capsys):
    accuracy.main(["--random", "32x2000", "--tokens", "200"])
    errors = re.findall(r"fused, FP8 +dX (\S+), dW (\S+);", capsys.readouterr().out)
    assert len(errors) == 4 and all(1e-3 < float(it) < 4e-3 for it in errors[0])
