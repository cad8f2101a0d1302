"""The benchmark on the CPU, with a clock in place of the GPU's events."""

import json
import math
import shutil
import subprocess
import sys
import time
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from megatron_xent._self_check import timing, workload
from scripts import plot_benchmarks
from scripts.benchmark import cases, cli, inputs, losses, measure, other_checkout, peers, published
from scripts.benchmark.accuracy import Reference
from scripts.benchmark.contender import Contender
from scripts.benchmark.inputs import Inputs, Shape
from scripts.benchmark.working_memory import working_bytes

SMALL = Shape(40, 16, 300)
QUICK = ["--rounds", "2", "--block-ms", "1"]


class Event:
    now = staticmethod(time.perf_counter)

    def __init__(self, enable_timing):
        pass

    def record(self):
        self.time = self.now()

    def synchronize(self):
        pass

    def elapsed_time(self, stop):
        return (stop.time - self.time) * 1000


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    monkeypatch.setattr(inputs, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "graphed", lambda step: step)
    monkeypatch.setattr(cases, "with_held_sms", lambda step: step)
    # Dynamo would ask the pretended GPU for its properties.
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 5 << 20)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 2 << 20)
    for name in ("reset_peak_memory_stats", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)


@pytest.fixture
def run(tmp_path):
    def run(*arguments, status=0):
        path = tmp_path / "results.jsonl"
        assert cli.main([*arguments, *QUICK, "--json", str(path)]) == status
        return [json.loads(line) for line in path.read_text().splitlines()]

    return run


@pytest.mark.parametrize("case", [k for k, it in cases.CASES.items() if it not in cases.TRAINERS])
def test_every_case_times_ours(run, case):
    records = run(f"{case}:40x16x300", "--only", "ours", "--skip", "*in Megatron")
    assert len(records) > 1 or case == "sampled_memory"
    assert records[0]["ratio"] == 1 and records[0]["peak_mib"] == 3
    assert all(it["milliseconds"] > 0 and it["rounds"] == 2 and not it["peer"] for it in records)


def test_a_model_runs_at_each_length_with_the_chosen_contenders(run, monkeypatch, capsys):
    monkeypatch.setitem(inputs.MODELS, "toy", (16, 300))
    records = run("Toy", "--tokens", "8,24", "--only", "*budget,pytorch,typo", "--skip", "256*")
    assert [(it["shape"], it["name"]) for it in records] == [
        ([tokens, 16, 300], name)
        for tokens in (8, 24)
        for name in ("floor", "default budget", "PyTorch")
    ]
    assert capsys.readouterr().err == "No contender is named 'typo'.\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("speed:A", "the case 'speed'"),
        ("llama9", "llama3-8b"),
        ("8x0x8", "neither NxHxV"),
        ("gpt2 --tokens 0", "positive"),
        ("A --tokens 64", "named model"),
        ("A --against docs", "docs has no package"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(arguments.split())
    assert message in capsys.readouterr().err


def test_each_published_run_names_its_contenders():
    for text, patterns in published.RUNS.items():
        contenders = cases.CASES[cli.parse_run(text)[0]](SMALL)
        for pattern in patterns.split(","):
            assert any(cli.matches(it, pattern) for it in contenders), (text, pattern)


def test_without_runs_it_takes_the_published_ones(run, monkeypatch):
    monkeypatch.setattr(published, "RUNS", {"options:8x16x300": "softcap", "8x16x300": "FP8"})
    assert [it["name"] for it in run()] == ["floor", "softcap", "floor", "FP8"]


@pytest.mark.parametrize("good_calls", [0, 3], ids=["at once", "while timed"])
@pytest.mark.parametrize(
    "error, reason",
    [
        (ModuleNotFoundError(name="liger_kernel"), "not installed (liger_kernel)"),
        (torch.OutOfMemoryError(), "out of memory"),
        (AssertionError("odd\nsize"), "AssertionError: odd size"),
    ],
)
def test_a_failing_peer_is_reported_and_the_rest_run(run, monkeypatch, good_calls, error, reason):
    remaining = [None] * good_calls

    def fails(*arguments):
        if not remaining:
            raise error
        remaining.pop()
        return peers.pytorch(*arguments)

    monkeypatch.setitem(peers.CROSS_ENTROPY, "Liger", fails)
    records = run("40x16x300", "--only", "keep,Liger,PyTorch")
    assert [it.get("left_out") for it in records] == [None, None, reason, None]
    assert ["ratio" in it for it in records] == [True, True, False, True]


def test_without_its_baseline_nothing_has_a_ratio(run, monkeypatch):
    broken = [Contender("floor", lambda: lambda: 1 / 0), Contender("keep", lambda: list)]
    monkeypatch.setitem(cases.CASES, "cross_entropy", lambda shape: broken)
    assert run("A", status=1)[1]["left_out"] == "its baseline failed"


def test_timing_fills_its_blocks_and_compares_with_the_first_step(monkeypatch):
    spent = []
    monkeypatch.setattr(Event, "now", staticmethod(lambda: sum(spent)))
    steps = {"first": lambda: spent.append(1 / 128), "slow": lambda: spent.append(1 / 2)}
    assert timing.time_steps(steps, 3, 400) == {
        "first": timing.Timing(7.8125, 1, 1, 1, rounds=3, calls=52),
        "slow": timing.Timing(500, 64, 64, 64, rounds=3, calls=1),
    }


def test_no_step_always_follows_the_same_one(monkeypatch):
    timed = []
    monkeypatch.setattr(timing, "_calls_to_fill", lambda step, milliseconds: 1)
    monkeypatch.setattr(timing, "_time", lambda step, repeats: timed.append(step) or 1.0)
    timing.time_steps({name: name for name in "abc"}, 4, 400)
    rounds = [timed[start : start + 3] for start in range(0, 12, 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert {order[i] + order[i + 1] for order in rounds for i in (0, 1)} >= {"ab", "cb"}
    timed.clear()
    timing.time_steps({name: name for name in "ab"}, 4, 400)
    assert sorted(timed[::2]) == ["a", "a", "b", "b"]  # each of a pair leads half of the rounds


@pytest.mark.parametrize("rounds", [2, 4, 6])
def test_on_a_long_list_each_step_runs_in_every_part_of_a_round(rounds):
    names = list(map(str, range(24)))
    turns = timing.rotation(names, rounds)
    for name in names:
        parts = [at % 24 * rounds // 24 for at, it in enumerate(turns) if it == name]
        assert sorted(parts) == list(range(rounds))


def test_each_loss_has_the_gradients_of_its_twin_in_pytorch():
    steps = {it.name: it for it in losses.losses(SMALL) if it.name != "floor"}
    twins = {name: f"PyTorch {name}" for name in steps if f"PyTorch {name}" in steps}
    assert len(twins) == 11
    for name, twin in (twins | {"DenseLogits": "PyTorch mean"}).items():
        ours, theirs = steps[name].build()(), steps[twin].build()()
        assert (ours is None) == (theirs is None) == (name in ("evaluation", "top 8"))
        for own, expected in zip(ours or [], theirs or [], strict=True):
            assert (own - expected).float().norm() < 0.03 * expected.float().norm(), name


def test_another_checkout_is_timed_in_the_same_rounds(run, tmp_path):
    package = tmp_path / "megatron_xent"
    shutil.copytree(Path(workload.__file__).parents[1], package)
    with (package / "__init__.py").open("a") as file:
        file.write("def distillation_loss(*arguments):\n    raise ValueError('from the copy')\n")
    cases_there = other_checkout.cases_of(tmp_path)
    sys.modules[f"{other_checkout.BENCHMARK}.inputs"].DEVICE = "cpu"
    assert cases_there.keys() == cases.CASES.keys()
    chosen = "--only", "*mean,compiled,fp16,linear teacher", "--skip", "fp16 (other)"
    records = run("losses:40x16x300", *chosen, "--against", str(tmp_path), status=1)
    assert [(it["name"], it.get("left_out")) for it in records[1:]] == [
        ("mean", None),
        ("mean (other)", None),
        ("PyTorch mean", None),
        ("compiled", None),
        ("compiled (other)", None),
        ("fp16", None),
        ("linear teacher", None),
        ("linear teacher (other)", "ValueError: from the copy"),
    ]


def test_errors_show_a_wrong_head():
    reference = Reference(Inputs.random(SMALL))
    right = reference.errors(peers.pytorch)
    assert 0 < right["loss_error"] < 0.1 and right["dx_error"] < 0.02 and right["dw_error"] < 0.02
    doubled = reference.errors(lambda sample, _: 2 * peers.pytorch(sample, "mean"))
    assert "loss_error" not in doubled
    assert [doubled["dx_error"], doubled["dw_error"]] == pytest.approx([1, 1], abs=0.03)


def test_the_floor_in_chunks_does_all_the_work(monkeypatch):
    monkeypatch.setattr(workload, "FLOOR_CHUNK", 16)
    batch = Inputs.random(SMALL)
    hidden, weight = batch.hidden.double(), batch.weight.double()
    hidden_grads, weight_grad = Inputs(hidden, weight, batch.labels).floor()()
    logits = hidden @ weight.T
    torch.testing.assert_close(torch.cat(hidden_grads), logits @ weight)
    torch.testing.assert_close(weight_grad, logits.T @ hidden)


def test_zipf_inputs_are_like_text():
    batch = Inputs.zipf(Shape(256, 64, 30000))
    logits = (batch.hidden @ batch.weight.T).detach().float()
    chances = (128 * logits.softmax(1)).clamp(max=1)  # of each id to be among a row's draws
    assert 20 < chances.sum(1).mean() < 60 and chances.mean(0).max() > 0.5
    assert 0.2 < (batch.labels < 10).float().mean() < 0.5 < (batch.labels < 1000).float().mean()


def test_working_memory_leaves_a_tensor_out_only_while_it_is_alive(monkeypatch):
    batch, made = Inputs.random(SMALL), []

    def new(*shape):
        # The allocator's figure is read inside the operation, so it is counted before.
        made.append((None, 4 * math.prod(shape)))
        tensor = torch.empty(shape)
        made[-1] = weakref.ref(tensor), tensor.nbytes
        return tensor

    def allocated():
        return 999 + sum(size for tensor, size in made if tensor is None or tensor() is not None)

    def step(forward_entries):
        new(forward_entries)
        batch.hidden.detach()  # N·H entries, but no new memory
        held = [new(40, 16), new(100), new(40, 16), new(300, 16)]
        return held[2:]

    monkeypatch.setattr(torch.cuda, "memory_allocated", allocated)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", allocated)
    assert working_bytes(batch, lambda: step(10)) == 400
    assert working_bytes(batch, lambda: step(2000)) == 8000


def test_masking_ignores_the_share_asked_for():
    assert (Inputs.random(SMALL).masked(0.9).labels == -100).sum() == 36


# In a process of its own, since Megatron's groups and the CPU shims can't be undone.
IN_MEGATRON = """
import torch
from scripts.shims import cpu_megatron
cpu_megatron.install()
from scripts.benchmark import accuracy, inputs, megatron_head, peers
inputs.DEVICE = "cpu"
batch = inputs.Inputs.random(inputs.Shape(40, 16, 300))
for head in (peers.megatron_unfused, peers.megatron_native):
    assert accuracy.Reference(batch).errors(head)["dw_error"] < 0.02
hidden_grad = megatron_head.patched_head(batch, 1 << 20)()
expected, _ = batch.gradients(peers.pytorch(batch, "mean"))
assert (hidden_grad - expected).norm() < 0.02 * expected.norm()

from scripts.benchmark import trainers
for case in (trainers.mtp_kl, trainers.offline):
    builders = {it.name: it.build for it in case(inputs.Shape(40, 16, 300))}
    for name in (it.removeprefix("stock ") for it in builders if it.startswith("stock ")):
        stock, fused = builders[f"stock {name}"]()(), builders[f"{name} in Megatron"]()()
        stock, fused = (it[0].float() if name == "teacher" else it for it in (stock, fused))
        assert (fused - stock).norm() < 0.05 * stock.norm(), name
"""


@pytest.mark.skipif(not find_spec("megatron"), reason="needs Megatron")
@pytest.mark.slow
def test_megatrons_losses_and_the_patched_head_are_right():
    subprocess.run([sys.executable, "-c", IN_MEGATRON], cwd=Path(__file__).parents[2], check=True)


def test_results_become_tables_and_plots(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "quack.linear_cross_entropy", None)
    monkeypatch.setitem(peers.CROSS_ENTROPY, "Liger", peers.pytorch)
    records = run("24x16x300", "8x16x300", "8x32x300", "--only", "default*,Liger,quack")
    capsys.readouterr()
    plot_benchmarks.main([str(tmp_path / "results.jsonl")])
    printed = capsys.readouterr().out
    assert f"| default budget | {records[1]['milliseconds']:.2f} |" in printed
    assert printed.count("Left out: quack, not installed") == 3
    for name in ("time.png", "memory.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    ours, liger, _ = plot_benchmarks.plot(plot_benchmarks.sweep(records), "ratio").axes[0].lines
    assert ours.get_xydata().tolist() == [[8, records[5]["ratio"]], [24, records[1]["ratio"]]]
    assert liger.get_label() == "Liger"
