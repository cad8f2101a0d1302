"""Fast-LLM passes a bare NCCL or gloo back end as its group."""

import pytest
import torch.distributed as dist

from tests.support.compat_cases import TRITON_CALLS, check_fast_llm, check_triton_loss


@pytest.fixture
def back_end(device):
    bare = dist.group.WORLD._get_backend(device)
    assert not isinstance(bare, dist.ProcessGroup)
    return bare


@pytest.mark.parametrize(("kind", "form"), TRITON_CALLS)
def test_the_new_names(device, back_end, kind, form):
    check_triton_loss(device, kind, form, back_end)


@pytest.mark.parametrize(("kind", "form"), [("cross_entropy", "labels"), ("reverse_kl", "logits")])
def test_the_old_names(device, back_end, kind, form):
    shard = slice(50 * back_end.rank(), 50 * (back_end.rank() + 1))
    check_fast_llm(device, kind, form, 50 * back_end.size(), shard, back_end)
