"""Results and gradients are the same bits each time, whatever fresh memory held."""

import contextlib
import os
from unittest.mock import Mock

import pytest
import torch

from megatron_xent._engine.stream import Stream
from megatron_xent._plan.budget import Plan
from tests.support.random_cases.draw import BF16, FP16, FP32, Case, Model, draw_case, seeds
from tests.support.random_cases.fused import run_fused
from tests.support.random_cases.inputs import Inputs

pytestmark = pytest.mark.usefixtures("cheap_streaming")

MIXED = {"reduction": "mean", "beta": 0.5, "label_weight": 0.3}
STATS = {"entropy": True, "argmax": True}
CALLS = {
    "cross_entropy": {"options": {"reduction": "mean", "label_smoothing": 0.0, "z_loss": 0.01}},
    "smoothing": {"options": {"reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.0}},
    "log_prob": {"options": {"entropy": False, "argmax": False}, "trained": ("source",)},
    "lists": {"options": STATS, "support": "lists"},
    "mask": {"options": STATS, "support": "mask"},
    "linear teacher": {"options": MIXED | {"kind": "jsd"}, "teacher": Model("linear", BF16, 530)},
    "top k": {"options": MIXED | {"kind": "forward_kl"}, "teacher": Model("top_k", FP32, 530)},
}
# Student, budget, and the tokens that it takes.
SCHEDULES = {
    "keep": (Model("linear", BF16, 530, 20, bias=BF16), "roomy", 8),
    "recompute": (Model("linear", BF16, 530, 20, bias=BF16), "least", 8),
    "stream": (Model("linear", BF16, 530, 20, bias=BF16), "a chunk", 270),
    "fp16": (Model("linear", FP16, 530, 20, softcap=10.0), "least", 8),
    "dense": (Model("dense", BF16, 530), "roomy", 8),
}
NEVER_STREAMED = "lists", "mask"
# Under the interpreter, the other pairs take minutes. XENT_EXAMPLES runs them too.
QUICK = {
    "keep": CALLS,
    "recompute": ["cross_entropy", "smoothing", "linear teacher"],
    "stream": ["cross_entropy"],
    "fp16": ["cross_entropy"],
    "dense": CALLS,
}


@contextlib.contextmanager
def fresh_memory_holds(byte):
    poisoned = []

    def poisoning(allocate):
        def allocate_and_fill(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.layout == torch.strided:
                tensor.untyped_storage().fill_(byte)
                poisoned.append(tensor.numel())
            return tensor

        return allocate_and_fill

    with pytest.MonkeyPatch.context() as patch:
        for name in ("empty", "empty_like", "empty_strided"):
            patch.setattr(torch, name, poisoning(getattr(torch, name)))
        patch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
        yield
    assert poisoned


@contextlib.contextmanager
def deterministic_algorithms():
    """This also fills fresh memory: with NaN, and with the largest integer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)


def assert_repeats(case, device, is_quick=False):
    inputs = Inputs(case)
    with fresh_memory_holds(0x7B):  # large and finite in every dtype, so it wins a maximum
        first = run_fused(inputs, device).tensors()
    settings = {"deterministic algorithms": deterministic_algorithms()}
    if not is_quick:
        settings["NaN and -1"] = fresh_memory_holds(0xFF)
    for setting, context in settings.items():
        with context:
            again = run_fused(inputs, device).tensors()
        for name, tensor in first.items():
            assert torch.equal(tensor, again[name]), f"{name} differs with {setting} in {case}"


@pytest.mark.parametrize(
    ("call", "schedule"),
    [(x, y) for x in CALLS for y in SCHEDULES if not (x in NEVER_STREAMED and y == "stream")],
)
@pytest.mark.slow_if("triton")
def test_every_loss_and_schedule(device, monkeypatch, is_interpreted, call, schedule):
    is_quick = is_interpreted and "XENT_EXAMPLES" not in os.environ
    if is_quick and call not in QUICK[schedule]:
        pytest.skip("slow under the interpreter")
    (student, budget, tokens), arguments = SCHEDULES[schedule], CALLS[call]
    loss = "token_stats" if "entropy" in arguments["options"] else "cross_entropy"
    loss = "distillation" if "teacher" in arguments else loss
    case = Case(1, loss, (tokens,), 523, student, budget=budget, ignored_share=0.02, **arguments)
    chunks, stream = Mock(wraps=Plan.chunks), Mock(wraps=Stream.forward)
    monkeypatch.setattr(Plan, "chunks", lambda *args: chunks(*args))
    monkeypatch.setattr(Stream, "forward", lambda *args: stream(*args))
    assert_repeats(case, device, is_quick)
    assert stream.called == (schedule == "stream")
    if schedule in ("keep", "recompute"):
        recomputes = any(it.args[0].recomputes for it in chunks.call_args_list)
        assert recomputes == (schedule == "recompute")


@pytest.mark.parametrize("seed", seeds(quick=60))
def test_random_cases(seed):
    assert_repeats(draw_case(seed), torch.device("cuda" if torch.cuda.is_available() else "cpu"))
