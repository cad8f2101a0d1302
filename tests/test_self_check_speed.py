"""The self-check's times and memory, on the CPU with a clock in place of the GPU's."""

import importlib.util
import sys

import pytest
import torch

from megatron_xent._self_check import speed, timing
from megatron_xent._self_check.speed import DEFAULT, choose_shape
from tests.support.jobs import python, torchrun
from tests.support.pretend_gpu import PretendGpu

GIB = 1 << 30
FLOOR_ROW = "the floor: three bare GEMMs 100.00 1.00 (1.00 to 1.00) 20"
STOCK_ROW = "stock Megatron 250.00 2.50 (2.50 to 2.50) 50"
OUR_ROW = "megatron_xent 125.00 1.25 (1.25 to 1.25) 10"


@pytest.fixture
def gpu(monkeypatch):
    gpu, floor = PretendGpu(monkeypatch), speed.floor
    monkeypatch.setattr(speed, "floor", lambda *inputs: gpu.costing(floor(*inputs), 100, 20))
    ours = gpu.costing(speed.linear_cross_entropy, 125, 10)
    monkeypatch.setattr(speed, "linear_cross_entropy", ours)
    return gpu


@pytest.fixture
def report(gpu, capsys):
    def report():
        status = speed.report_speed(torch.device("cpu"), tokens=24, hidden_size=16, vocab=300)
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return report


def unfused(hidden, weight, labels):
    return torch.nn.functional.cross_entropy(hidden @ weight.T, labels)


def failing(error, good_calls=0):
    remaining = [None] * good_calls

    def loss(*inputs, **options):
        if not remaining:
            raise error
        remaining.pop()
        return unfused(*inputs)

    return loss


@pytest.fixture
def use_as_stock(gpu, monkeypatch):
    def use(loss):
        monkeypatch.setattr(speed, "_stock_loss", lambda *_: gpu.costing(loss, 250, 50))

    use(unfused)
    return use


def test_each_figure_is_its_own_step_s(report, use_as_stock):
    status, lines = report()
    assert status == 0 and lines[1].endswith("24 x 16 x 300")
    assert lines[3:6] == [FLOOR_ROW, STOCK_ROW, OUR_ROW]
    assert lines[-2:] == [
        "Forward runs plain torch.",
        "The fused head takes 50% of stock's time, and 20% of its memory.",
    ]


def test_the_sampled_backward_has_a_row_and_may_not_fail(gpu, report, use_as_stock, monkeypatch):
    heads = {None: speed.linear_cross_entropy, 128: gpu.costing(unfused, 40, 5)}

    def ours(*inputs, backward_samples=None):
        return heads[backward_samples](*inputs)

    monkeypatch.setattr(speed, "linear_cross_entropy", ours)
    assert report()[1][5:7] == [OUR_ROW, "the same, with 128 samples 40.00 0.40 (0.40 to 0.40) 5"]
    heads[128] = failing(KeyError(3))
    assert report()[0] == 1


def test_the_kernel_is_named_after_it_has_run(gpu, report, use_as_stock, monkeypatch):
    kernels = speed.kernels_for(torch.empty(0))
    monkeypatch.setattr(kernels, "describe_forward", lambda weight: f"at {gpu.milliseconds} ms")
    assert report()[1][-2] == f"Forward runs at {gpu.milliseconds} ms."


@pytest.mark.parametrize("good_calls", [0, 5], ids=["at once", "while timed"])
def test_stock_out_of_memory_is_no_failure(report, use_as_stock, good_calls):
    use_as_stock(failing(torch.OutOfMemoryError(), good_calls))
    status, lines = report()
    assert status == 0
    assert lines[3:6] == [FLOOR_ROW, "stock Megatron not timed: out of memory", OUR_ROW]


def test_without_megatron_the_others_are_timed(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron_xent.mcore._self_check", None)
    status, lines = report()
    assert status == 0 and lines[4].startswith("stock Megatron not timed: not installed")
    assert [lines[3], lines[5]] == [FLOOR_ROW, OUR_ROW]


@pytest.mark.parametrize(
    ("error", "why", "expected"),
    [(torch.OutOfMemoryError(), "out of memory", 0), (KeyError(3), "KeyError: 3", 1)],
)
def test_only_a_broken_head_fails(report, use_as_stock, monkeypatch, error, why, expected):
    monkeypatch.setattr(speed, "linear_cross_entropy", failing(error))
    status, lines = report()
    assert status == expected and lines[4:6] == [STOCK_ROW, f"megatron_xent not timed: {why}"]
    assert lines[-1].startswith("FAILED") == bool(expected)


@pytest.mark.parametrize(
    ("part", "line"),
    [
        ("random_inputs", "Time and memory: skipped, since the inputs alone run out of memory."),
        ("floor", "megatron_xent not timed: it runs in 10 MiB, but the floor does not"),
    ],
)
def test_a_shape_that_is_too_large_is_no_failure(report, use_as_stock, monkeypatch, part, line):
    monkeypatch.setattr(speed, part, failing(torch.OutOfMemoryError()))
    status, lines = report()
    assert status == 0 and line in lines


def test_only_tokens_that_were_not_given_shrink_to_fit():
    assert choose_shape(22 * GIB) == DEFAULT
    assert choose_shape(7 * GIB) == DEFAULT._replace(tokens=2048)
    assert choose_shape(22 * GIB, hidden_size=8192, vocab=256000) == (4096, 8192, 256000)
    assert choose_shape(GIB, tokens=65536) == DEFAULT._replace(tokens=65536)
    assert choose_shape(0).tokens == 512


@pytest.mark.parametrize(("names", "rounds", "leaders"), [("abc", 6, "abc"), ("abcdef", 4, "ad")])
def test_the_order_rotates_all_the_way_round(monkeypatch, names, rounds, leaders):
    timed = []
    monkeypatch.setattr(timing, "_calls_to_fill", lambda step, milliseconds: 1)
    monkeypatch.setattr(timing, "_time", lambda step, repeats: timed.append(step) or 1.0)
    timing.time_steps({name: name for name in names}, rounds, 400)
    assert "".join(timed[:: 2 * len(names)]) == leaders


# In a process of its own, since Megatron's groups can't be undone.
WITH_MEGATRON = """
import pytest, torch
import megatron_xent._self_check as check
from megatron_xent.__main__ import main
from megatron_xent._self_check import speed
from megatron_xent.mcore import _self_check
from tests.support.pretend_gpu import PretendGpu

def report_speed(device, **sizes):
    gpu, build = PretendGpu(pytest.MonkeyPatch()), _self_check.stock_loss
    def checked(*shape):
        loss, inputs = build(*shape), speed.random_inputs(speed.Shape(**sizes), device)
        both = [f(*inputs) for f in (loss, speed.linear_cross_entropy)]
        stock, ours = (torch.cat(torch.autograd.grad(x, inputs[:2])) for x in both)
        assert (stock - ours).norm() < 0.02 * ours.norm()
        return gpu.costing(loss, 250, 50)
    _self_check.stock_loss, floor = checked, speed.floor
    speed.floor = lambda *inputs: gpu.costing(floor(*inputs), 100, 20)
    speed.linear_cross_entropy = gpu.costing(speed.linear_cross_entropy, 125, 10)
    return speed.report_speed(device, **sizes)

check.comparisons, check.report_speed = lambda *_: {}, report_speed
main()
"""


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_megatron_s_own_head_is_timed_on_the_first_rank(tmp_path, ranks):
    script = tmp_path / "check.py"
    script.write_text(WITH_MEGATRON)
    line = script, *("--check", "--tokens", 24, "--hidden", 16, "--vocab", 300)
    launch, line = (python, line) if ranks == 1 else (torchrun, (ranks, *line))
    result = launch(*line, CUDA_VISIBLE_DEVICES="")
    assert result.code == 0 and " ".join(result.output.split()).count(STOCK_ROW) == 1, result.output
