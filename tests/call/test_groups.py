"""A group needs no name, and a call knows nothing of the groups that came before."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import megatron_xent as mx
from tests.support import reference
from tests.support.reference import assert_values, make_problem


class Forwarding(dist.ProcessGroup):
    def __init__(self, inner):
        super().__init__(inner.rank(), inner.size())
        self.inner = inner

    def _allgather_base(self, *args):
        return self.inner._allgather_base(*args)

    def allreduce(self, *args):
        return self.inner.allreduce(*args)


def check_loss(group, ignored):
    problem = make_problem((64,), 8, 40, torch.float32, "cpu")
    problem.labels[:ignored] = -100
    exact, weight = problem.exact(), problem.weight.chunk(group.size())[group.rank()]
    logits = mx.LinearLogits(problem.hidden, weight, group=group)
    loss = mx.cross_entropy(logits, problem.labels)
    expected = reference.cross_entropy(exact.logits(), problem.labels)[ignored:].mean()
    torch.autograd.backward([loss, expected])
    assert_values(loss, expected, torch.float32)
    reference.assert_gradients([problem.hidden], [exact.hidden])
    assert mx.distillation_loss(logits, logits).loss < 1e-6


def test_a_group_that_was_never_registered():
    check_loss(dist.ProcessGroup(dist.HashStore(), 0, 1), ignored=16)


def join_a_new_world(rank, folder):
    if rank == 0:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        check_loss(dist.group.WORLD, ignored=0)
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    check_loss(dist.group.WORLD, ignored=16)
    check_loss(Forwarding(dist.group.WORLD), ignored=16)
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same on every device")
def test_a_rank_with_a_past_beside_a_fresh_one(tmp_path):
    mp.spawn(join_a_new_world, (tmp_path,), nprocs=2)
