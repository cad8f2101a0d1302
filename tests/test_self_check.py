"""`python -m megatron_xent --check` passes on sound code, and fails on a wrong result."""

import math
from dataclasses import replace

import pytest
import torch

from megatron_xent import cross_entropy
from megatron_xent.__main__ import main
from megatron_xent._self_check import cases, comparisons, run_check
from megatron_xent._terms.sampled import SampledSoftmax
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
    if torch.cuda.is_available():
        assert "of stock's time" in result.output and "kernel, " in result.output, result.output
        assert "128 samples  " in result.output, result.output
        is_timed = "with FP8 permitted" in result.output and "; FP8 backward." in result.output
        assert is_timed == ("cross-entropy, FP8 backward" in verdicts(result.output)), result.output
    else:
        assert result.output.endswith("Time and memory: skipped, since there is no GPU.\n")


@pytest.mark.slow
def test_a_fault_on_the_last_rank_alone_fails_the_run(tmp_path):
    script = tmp_path / "faulty.py"
    script.write_text(
        "import os, runpy, torch\n"
        "from megatron_xent._backward.linear import LinearGradients\n"
        "sound = LinearGradients.finish\n"
        "def faulty(self):\n"
        "    is_hit = os.environ['RANK'] == '1' and self.head.source.dtype == torch.float16\n"
        "    hidden_grad, *others = sound(self)\n"
        "    return hidden_grad * (1.01 if is_hit else 1), *others\n"
        "LinearGradients.finish = faulty\n"
        "runpy.run_module('megatron_xent', run_name='__main__')\n"
    )
    result = torchrun(2, script, "--check")
    found = verdicts(result.output)
    assert result.code == 1 and found.pop("cross-entropy, fp16") == "MISMATCH", result.output
    assert set(found.values()) == {"ok"}
    assert result.output.count("FAILED: do not train") == 1
    assert "Time and memory" not in result.output and "x floor" not in result.output


def test_tf32_is_off_whatever_the_environment_says():
    code = (
        "import torch, megatron_xent._self_check as check;"
        "check.comparisons = lambda *_: print(torch.backends.cuda.matmul.fp32_precision) or {};"
        "check.report_speed = lambda device: 0;"
        "check.run_check()"
    )
    assert "\nieee\n" in python("-c", code, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1").output


def test_nan_is_a_mismatch(monkeypatch):
    nan = {"NaN": lambda: torch.tensor([0, math.nan])}
    monkeypatch.setattr("megatron_xent._self_check.comparisons", lambda *_: nan)
    assert run_check() == 1


@pytest.mark.usefixtures("fp8_kernels")
def test_a_fault_in_the_fp8_backward_is_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(
        "megatron_xent._backward.fp8.Fp8Slab.add_weight_product", lambda _, out, *__: out.zero_()
    )
    assert run_check() == 1
    found = verdicts(capsys.readouterr().out)
    assert found.pop("cross-entropy, FP8 backward") == "MISMATCH" and set(found.values()) == {"ok"}


def leaving_out_an_id(monkeypatch):
    """The entry goes to the balancing one, so that the row's sum stays right."""
    sound = SampledSoftmax.gradient

    def gradient(self, *arguments):
        values = self.sample.values
        values[:, 0] += values[:, 1]
        values[:, 1] = 0
        return sound(self, *arguments)

    monkeypatch.setattr(SampledSoftmax, "gradient", gradient)


def always_drawing_the_same(monkeypatch):
    def with_equal_copies(logits, labels, **options):
        hidden = logits.hidden.index_fill(2, torch.arange(8, device=labels.device), 0)
        return cross_entropy(replace(logits, hidden=hidden), labels, **options)

    monkeypatch.setattr(cases, "cross_entropy", with_equal_copies)


def changing_a_bit_of_forward(monkeypatch):
    def off_by_a_bit(logits, labels, **options):
        losses = cross_entropy(logits, labels, **options)
        return losses * (1 + 2**-23) if logits.backward_samples else losses

    monkeypatch.setattr(cases, "cross_entropy", off_by_a_bit)


@pytest.mark.parametrize(
    "inject", [leaving_out_an_id, always_drawing_the_same, changing_a_bit_of_forward]
)
def test_a_fault_in_the_sampled_backward_is_a_mismatch(monkeypatch, capsys, inject):
    name = "cross-entropy, sampled backward"
    monkeypatch.setattr(
        "megatron_xent._self_check.comparisons", lambda *it: {name: comparisons(*it)[name]}
    )
    inject(monkeypatch)
    assert run_check() == 1 and verdicts(capsys.readouterr().out) == {name: "MISMATCH"}


@pytest.mark.parametrize("schedule", ["keep", "recompute", "stream"])
def test_each_schedule_is_the_one_it_names(schedule):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    comparison = comparisons(device, None)[f"cross-entropy, {schedule} schedule"]
    assert schedule_of(comparison).startswith(f"{schedule} schedule")


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("--check", {}),
        ("--check --tokens 7 --hidden=8 --vocab 9", {"tokens": 7, "hidden_size": 8, "vocab": 9}),
        ("--vocab 9 --check", {"vocab": 9}),
    ],
)
def test_a_shape_reaches_the_timing(monkeypatch, line, sizes):
    timed = []
    monkeypatch.setattr("sys.argv", ["megatron_xent", *line.split()])
    monkeypatch.setattr("megatron_xent._self_check.comparisons", lambda *_: {})
    monkeypatch.setattr(
        "megatron_xent._self_check.report_speed", lambda _, **given: timed.append(given) or 0
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    assert timed == [sizes]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--check --tokens 0", "--tokens: must be a whole number in [1, 2^31), got '0'"),
        ("--check --hidden -8", "--hidden: must be a whole number"),
        ("--check --vocab 128k", "got '128k'"),
        ("--check --vocab 2147483648", "got '2147483648'"),
        ("--check --tokens", "--tokens: expected one argument"),
        ("--check --token 8", "no other arguments, got --token 8"),
        ("--tokens 8 train.py", "go with --check"),
    ],
)
def test_a_bad_shape_is_explained(monkeypatch, capsys, line, message):
    monkeypatch.setattr("sys.argv", ["megatron_xent", *line.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def test_a_script_keeps_its_own_shape_options(monkeypatch):
    started = []
    monkeypatch.setattr("sys.argv", ["megatron_xent", __file__, "--tokens", "many"])
    monkeypatch.setattr("megatron_xent.__main__._run_script", lambda *it: started.append(it))
    main()
    assert started == [(__file__, ["--tokens", "many"])]
