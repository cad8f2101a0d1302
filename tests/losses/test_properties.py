"""Seeded random calls against fp64. `XENT_EXAMPLES` sets how many."""

import pytest
import torch

from tests.support.random_cases.draw import draw_case, draw_fp8_case, draw_sampled_case, seeds
from tests.support.random_cases.exact import check_case
from tests.support.sanitized import rare_cases

pytestmark = pytest.mark.usefixtures("cheap_streaming")


def is_quick_in_triton(seed):
    """The interpreter is slow on a streamed teacher, and fp64 never takes the kernels."""
    case = draw_case(seed)
    is_slow = case.teacher and case.budget == "a chunk" and not torch.cuda.is_available()
    return case.student.dtype != torch.float64 and not is_slow


@pytest.mark.parametrize("seed", seeds(quick=200))
def test_torch(seed):
    check_case(draw_case(seed), torch.device("cpu"))


@pytest.mark.parametrize("seed", seeds(quick=100))
def test_torch_with_fp8(seed):
    check_case(draw_fp8_case(seed), torch.device("cpu"))


@pytest.mark.parametrize("seed", seeds(quick=40 if torch.cuda.is_available() else 6))
@pytest.mark.usefixtures("fp8_kernels")
def test_triton_with_fp8(triton_device, seed):
    check_case(draw_fp8_case(seed), triton_device)


@pytest.mark.parametrize("seed", seeds(quick=100))
def test_torch_with_samples(seed):
    check_case(draw_sampled_case(seed), torch.device("cpu"))


def is_quick_with_samples(seed):
    case = draw_sampled_case(seed)
    is_small = 0 < case.tokens * case.samples <= 200 and case.student.width <= 900
    return (is_small or torch.cuda.is_available()) and case.student.dtype != torch.float64


@pytest.mark.parametrize(
    "seed", seeds(40 if torch.cuda.is_available() else 3, is_quick_with_samples)
)
def test_triton_with_samples(triton_device, seed):
    check_case(draw_sampled_case(seed), triton_device)


@pytest.mark.slow_if("wide")
@pytest.mark.parametrize(
    "case", list(rare_cases()), ids=lambda case: "wide" if case.vocab_size > 1000 else "narrow"
)
def test_the_sanitizers_own_cases(case):
    """Otherwise a case that can't pass would show only on a GPU."""
    check_case(case, torch.device("cpu"))


TRITON_SEEDS = seeds(200 if torch.cuda.is_available() else 36, is_quick_in_triton)


@pytest.mark.parametrize(
    "seed",
    [*TRITON_SEEDS[:20], *(pytest.param(it, marks=pytest.mark.slow) for it in TRITON_SEEDS[20:])],
)
def test_triton(triton_device, monkeypatch, seed):
    if triton_device.type == "cpu" and seed % 4 == 0:
        from tests.support import interpreter

        interpreter.route_to_kernels(monkeypatch, interpreter.AMPERE)
    check_case(draw_case(seed), triton_device)
