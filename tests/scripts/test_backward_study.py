"""The training study of the faster backwards, at a toy's size."""

import re

import pytest
import torch

from scripts.backward_study import grpo, report
from scripts.backward_study.__main__ import main
from scripts.backward_study.heads import EXACT, Head
from scripts.backward_study.regimes import Recipe
from scripts.backward_study.study import read_runs
from scripts.backward_study.text import split

TOY = "--steps 10 --batch 4 --length 16 --width 64 --layers 2 --vocab-size 128 --validation 4"


@pytest.fixture
def study(tmp_path):
    """Runs the command on a toy's text, and returns every run so far."""
    torch.save(torch.arange(2000) ** 2 % 41 * 3, tmp_path / "tokens.pt")
    files = f"--tokens {tmp_path}/tokens.pt --checkpoint {tmp_path}/base.pt"

    def run(arguments):
        results = tmp_path / "runs.jsonl"
        main(f"{TOY} --seeds 1 --samples 16 {files} --results {results} {arguments}".split())
        return read_runs(results)

    return run


def last(run, metric="all"):
    return run["curve"][-1][metric]


@pytest.mark.usefixtures("fp8_kernels")
def test_each_head_is_paired_with_the_exact_one_and_no_run_is_repeated(study, tmp_path, capsys):
    study("pretrain --heads exact")
    runs = study(f"pretrain --plot {tmp_path}/curves.png")
    assert [run["head"] for run in runs] == ["exact", "sampled", "fp8", "stock"]
    assert all(last(run) < run["curve"][0]["all"] - 0.1 for run in runs)
    assert all(abs(last(run) - last(runs[0])) < 2e-3 for run in runs[2:])
    printed = re.search(r"sampled, K = 16 \| 1 \| (\S+)", capsys.readouterr().out)[1]
    assert float(printed) == pytest.approx(last(runs[1]) - last(runs[0]), abs=1e-4)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    (added,) = study("pretrain --samples 32")[4:]
    assert added["samples"] == 32 and last(added, "dx_error") < last(runs[1], "dx_error")


def test_the_later_regimes_start_from_the_checkpoint_and_learn(study):
    base, *_ = study("tied --steps 30 --rate 3e-3 --heads exact")
    runs = study("finetune distil top-k --heads exact sampled")[1:]
    assert [run["regime"] for run in runs[::2]] == ["finetune", "distil", "top-k"]
    assert runs[0]["curve"][0]["all"] == pytest.approx(last(base), abs=0.05)
    for exact, sampled in zip(runs[::2], runs[1::2], strict=True):
        assert last(exact) < exact["curve"][0]["all"]
        assert last(sampled) == pytest.approx(last(exact), abs=0.02)


def test_grpo_raises_the_reward(study, monkeypatch):
    monkeypatch.setattr(grpo, "WORDS", 1)
    monkeypatch.setattr(grpo, "START_REWARD", 0.3)
    monkeypatch.setattr(grpo, "WARM_UP_RATE", 2e-3)
    study("pretrain --heads exact")
    runs = study("grpo --steps 20 --batch 16 --rate 2e-3 --heads exact sampled")[1:]
    assert len(runs) == 2
    for run in runs:
        assert 0.2 < run["curve"][0]["reward"] < last(run, "reward") - 0.15


def test_runs_from_another_checkpoint_are_not_paired(study, tmp_path):
    study("pretrain finetune --heads exact")
    (tmp_path / "base.pt").unlink()
    study("tied --heads exact")
    assert "sampled" not in report.table(study("finetune --heads sampled"))


@pytest.mark.parametrize("head", ["sampled", "fp8"])
def test_the_study_fails_if_a_faster_backward_did_not_run(study, head, monkeypatch):
    logits = Head.logits
    monkeypatch.setattr(Head, "logits", lambda _, *inputs: logits(EXACT, *inputs))
    with pytest.raises(RuntimeError, match="did not run"):
        study(f"pretrain --heads {head}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("finetune", "needs a --checkpoint"),
        ("distil --heads fp8", "does not serve distillation"),
        ("pretrain --vocab-size 100", "ids beyond"),
        ("pretrain --length 1000", "too few"),
        ("pretraining", "no regime"),
    ],
)
def test_bad_arguments(study, arguments, message, capsys):
    with pytest.raises(SystemExit):
        study(arguments)
    assert message in capsys.readouterr().err


def test_no_validation_label_is_trained_on():
    data = split(torch.arange(5000), Recipe(steps=200, batch=4, length=16, validation=7))
    assert 0 < len(data.validation) <= 7
    assert not torch.isin(data.validation[:, 1:], data.batches[..., 1:]).any()


def test_the_table_marks_a_head_that_is_beyond_a_limit():
    def run(head, seed, **point):
        shared = {"regime": "tied", "samples": None, "recipe": {}, "inputs": ""}
        return shared | {"head": head, "seed": seed, "curve": [point]}

    def verdicts(*runs):
        return re.findall(r"(yes|NO) \|$", report.table(runs), re.MULTILINE)

    losses = run("exact", 0, all=3, rare=9), run("fp8", 0, all=3.003, rare=9.01)
    assert verdicts(*losses) == ["NO", "yes"]
    exact = run("exact", 0, reward=0.5), run("exact", 1, reward=0.7)
    others = run("fp8", 1, reward=0.65), run("stock", 1, reward=0.55)
    assert verdicts(*exact, *others) == ["yes", "NO"]
