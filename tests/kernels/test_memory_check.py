"""The check that every interpreted kernel runs under fires on planted faults."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.tools.tensor_descriptor import TensorDescriptor

import megatron_xent as mx
from megatron_xent.kernels.gpu import gemm
from tests.support import interpreter
from tests.support.reference import make_problem

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter"),
    pytest.mark.usefixtures("triton_device"),
]


@triton.jit
def _touch(tensor, first, count, ACCESS: tl.constexpr):
    lanes = tl.arange(0, 16)
    at, inside = tensor + first + lanes, lanes < count
    if ACCESS == "load":
        tl.load(at, inside)
    elif ACCESS == "store":
        tl.store(at, 1, inside)
    elif ACCESS == "atomic":
        tl.atomic_or(at, 1, inside)
    else:
        tl.load(at)


@triton.jit
def _copy_five(source, out):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.load(source + lanes, lanes < 5))


@triton.jit
def _load_block(descriptor):
    descriptor.load([0, 0])


def fires(kernel):
    return pytest.raises(InterpreterError, match=f"of {kernel} is outside its arguments")


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
@pytest.mark.parametrize(
    ("first", "count"),
    [(-1, 5), (32, 6), (0, 6), (4, 13)],
    ids=["before", "after", "past a row", "across a gap"],
)
def test_one_element_outside_a_view(access, first, count):
    memory = torch.zeros(5, 16, dtype=torch.int32)
    view = memory[1:4, :5]
    with fires("_touch"):
        _touch[(1,)](view, first, count, access)
    assert not memory.any()
    _touch[(1,)](view, 32, 5, access)
    assert memory.sum() == (0 if access == "load" else 5)


def test_a_forgotten_mask():
    with fires("_touch"):
        _touch[(1,)](torch.zeros(16)[:15], 0, 15, "unmasked")


def test_a_descriptor_that_is_larger_than_its_tensor():
    with fires("_load_block"):
        _load_block[(1,)](TensorDescriptor(torch.zeros(4, 16)[:3], [4, 16], [16, 1], [4, 16]))


def test_masked_lanes_hold_nothing_of_use():
    out = torch.zeros(8)
    _copy_five[(1,)](torch.ones(5), out)
    assert out.isnan().tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize("size", ["N", "V", "H"])
def test_a_gemm_that_is_told_a_size_too_large(monkeypatch, size):
    interpreter.route_to_kernels(monkeypatch, interpreter.AMPERE)

    def launch_with_one_too_many(kernel, *args):
        def tampered(grid, x, w, linear, scales, first_id, N, V, *others, **options):
            linear = linear._replace(H=linear.H + (size == "H"))
            sizes = N + (size == "N"), V + (size == "V")
            kernel(grid, x, w, linear, scales, first_id, *sizes, *others, **options)

        gemm.launch_gemm(tampered, *args)

    place = "megatron_xent.kernels.gpu.forward.general.launch_gemm"
    monkeypatch.setattr(place, launch_with_one_too_many)
    problem = make_problem((5,), 20, 37, torch.bfloat16, "cpu")
    with fires("_summarize_product"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels)
