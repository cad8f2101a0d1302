"""Seeded random calls, sharded over every rank, against fp64. `XENT_EXAMPLES` sets how many."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.support.random_cases.draw import draw_case, draw_fp8_case, draw_sampled_case, seeds
from tests.support.random_cases.exact import check_case

pytestmark = pytest.mark.usefixtures("cheap_streaming")


def is_quick_to_interpret(seed):
    case = draw_case(seed, int(os.environ.get("WORLD_SIZE", 1)))
    is_small = 0 < case.tokens <= 8 and case.student.width <= 300
    return is_small and case.student.dtype != torch.float64


@pytest.mark.parametrize("seed", seeds(quick=12))
def test_default_back_end(device, seed):
    check_case(draw_case(seed, dist.get_world_size()), device, dist.group.WORLD)


@pytest.mark.parametrize("seed", seeds(quick=12))
@pytest.mark.usefixtures("fp8_kernels")
def test_with_fp8(device, seed):
    check_case(draw_fp8_case(seed, dist.get_world_size()), device, dist.group.WORLD)


@pytest.mark.parametrize("seed", seeds(quick=12))
def test_with_samples(device, seed):
    check_case(draw_sampled_case(seed, dist.get_world_size()), device, dist.group.WORLD)


@pytest.mark.parametrize("seed", seeds(1, is_quick_to_interpret))
def test_interpreted(device, request, seed):
    if device.type == "cuda":
        pytest.skip("the kernels are the default here")
    request.getfixturevalue("triton_device")
    check_case(draw_case(seed, dist.get_world_size()), device, dist.group.WORLD)
