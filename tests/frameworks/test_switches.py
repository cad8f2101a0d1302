"""What all the switches share. tests/distributed/frameworks has each against its framework."""

import sys

import pytest

from megatron_xent.frameworks._environment import BUDGET, FP8, SAMPLES, STRICT, head_options
from megatron_xent.patching import Host
from tests.support import jobs

TRAINER = """
import functools

def timed(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

class Trainer:
    @timed
    def step(self, logits, *, labels):
        return lambda: log_probs(logits, labels)
"""


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({}, {"strict": False}),
        ({STRICT: "", BUDGET: ""}, {"strict": False}),
        ({STRICT: "1", BUDGET: "512"}, {"strict": True, "memory_budget": 512 << 20}),
        ({STRICT: "True", BUDGET: " 0.5\r"}, {"strict": True, "memory_budget": 1 << 19}),
        ({SAMPLES: "", FP8: ""}, {"strict": False}),
        ({SAMPLES: " 16\r", FP8: "0"}, {"strict": False, "backward_samples": 16}),
        ({FP8: "1"}, {"strict": False, "fp8_backward": True}),
    ],
)
def test_options_come_from_the_environment(monkeypatch, variables, options):
    monkeypatch.setattr("os.environ", variables)
    assert head_options() == options


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (STRICT, "on"),
        (FP8, "e4m3"),
        *((BUDGET, it) for it in ("4G", "0", "-1", "nan", "inf")),
        *((SAMPLES, it) for it in ("true", "0", "1", "15", "-128", "128.5")),
    ],
)
def test_a_bad_option_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*'{value}'"):
        head_options()


def test_both_backwards_at_once_are_refused_by_name(monkeypatch):
    monkeypatch.setattr("os.environ", {SAMPLES: "128", FP8: "1"})
    with pytest.raises(ValueError, match=f"{SAMPLES}=128 can't be used with {FP8}=1"):
        head_options()


@pytest.fixture
def framework(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "trainer.py").write_text(TRAINER)
    (tmp_path / "toy" / "rollout.py").write_text("import to")
    monkeypatch.syspath_prepend(tmp_path)
    yield Host("toy", "1.2 and 1.3")
    for name in ("toy", "toy.trainer"):
        sys.modules.pop(name, None)


def test_a_hook_is_found_through_decorators_and_closures(framework):
    step = framework.require("toy.trainer:Trainer.step", takes=["labels"], uses=["log_probs"])
    assert step is sys.modules["toy.trainer"].Trainer.step


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("toy.engine:Trainer", {}),
        ("toy.engines.megatron:Trainer", {}),
        ("toy.trainer:Trainer.forward", {}),
        ("toy.trainer:Trainer.step", {"takes": ["mask"]}),
        ("toy.trainer:Trainer.step", {"uses": ["entropy"]}),
    ],
)
def test_a_moved_hook_is_refused_with_the_versions_tried(framework, path, expected):
    with pytest.raises(RuntimeError, match=f"expected {path}.*tried with toy 1.2 and 1.3"):
        framework.require(path, **expected)


@pytest.mark.parametrize("path", ["absent.trainer:Trainer", "toy.rollout:Server"])
def test_a_missing_package_is_not_blamed_on_the_version(framework, path):
    with pytest.raises(ModuleNotFoundError):
        framework.require(path)


def test_importing_the_package_imports_no_framework(tmp_path):
    for name in ("mcore_bridge", "miles", "modelopt", "slime", "swift", "verl"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(__name__)")
    check = "import sys, megatron_xent.frameworks.miles_backend\n"
    check += "assert 'megatron' not in sys.modules"
    result = jobs.python("-c", check, path=[tmp_path])
    assert result.code == 0, result.output
