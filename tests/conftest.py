import gc
import os
from functools import partial

import pytest
import torch

pytest.register_assert_rewrite("tests.support.compat_cases", "tests.support.known_answers")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def repeats_the_torch_back_end(item):
    """fp64 never takes the Triton kernels."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("device") == "triton" and parameters.get("dtype") == torch.float64


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not repeats_the_torch_back_end(item)]
    for item in items:
        texts = (text for marker in item.iter_markers("slow_if") for text in marker.args)
        if any(text in item.callspec.id for text in texts):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """Tests replace the machine and the back end, which a signature takes to be constant."""
    from megatron_xent._plan import signature

    signature._plans.clear()


@pytest.fixture
def triton_device(monkeypatch):
    """Where tensors take the Triton kernels: the GPU, or else the CPU under the interpreter."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    from tests.support import interpreter

    interpreter.repair(monkeypatch)
    interpreter.route_to_kernels(monkeypatch)
    return torch.device("cpu")


@pytest.fixture(params=["torch", "triton"])
def device(request):
    """Runs a test on both back ends."""
    if request.param == "torch":
        return torch.device("cpu")
    return request.getfixturevalue("triton_device")


@pytest.fixture
def is_interpreted(device, request):
    return device.type == "cpu" and "triton_device" in request.fixturenames


@pytest.fixture
def fp8_kernels():
    """Without a GPU, plain torch and the interpreter both run the FP8 backward."""
    from megatron_xent._self_check.cases import why_not_fp8

    if torch.cuda.is_available() and (
        cause := why_not_fp8(torch.device("cuda", torch.cuda.current_device()))
    ):
        pytest.skip(cause)


@pytest.fixture
def cheap_streaming(monkeypatch):
    """Makes streaming the choice even for chunks as short as a test's."""
    monkeypatch.setattr("megatron_xent._plan.streaming._SUMMING_COST", 0)
    monkeypatch.setattr("megatron_xent._plan.streaming._REREADING_COST", 0)
    monkeypatch.setattr("megatron_xent._plan.streaming._GUESSING_COST", 0)
    monkeypatch.setattr("megatron_xent._plan.streaming._FLOPS_PER_COLLECTIVE", 0)
    monkeypatch.setattr("megatron_xent._plan.streaming._FLOPS_PER_SENT_BYTE", 0)


@pytest.fixture
def set_tf32():
    # Not by monkeypatch: pytest 9.2 undoes it with delattr, which leaves TF32 on for later tests.
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    yield partial(setattr, matmul, "allow_tf32")
    matmul.allow_tf32 = before


@pytest.fixture
def no_cycle_collector():
    """Megatron can turn it off, and then a cycle that holds a tensor is a leak."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
