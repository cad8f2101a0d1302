"""Real sizes on two ranks. Each also holds the whole layer in fp64, so more would not fit."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.support import full_size
from tests.support.reference import KINDS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(os.environ.get("WORLD_SIZE") != "2", reason="needs two ranks"),
]


@pytest.fixture
def group(device):
    yield dist.group.WORLD
    torch.cuda.empty_cache()


@pytest.mark.parametrize("offset", [False, True])
def test_cross_entropy(group, offset):
    full_size.check_cross_entropy((2048, 4096, 64128), 4 << 30, offset, group)


@pytest.mark.parametrize("shape", full_size.RL_SHAPES)
def test_log_probs_and_entropy(group, shape):
    full_size.check_log_probs_and_entropy(shape, group)


def test_listed_ids(group):
    full_size.check_listed_ids((2048, 4096, 64128), 64, group)


@pytest.mark.parametrize("teacher", full_size.TEACHERS)
@pytest.mark.parametrize("kind", KINDS)
def test_distillation(group, kind, teacher):
    full_size.check_distillation(kind, teacher, group)
