"""A thousand steps of varying length leak nothing and compile nothing new."""

import gc
import json
import os
import subprocess
import sys

import pytest
import torch

from megatron_xent._plan.budget import make_plan
from tests.support.varying_steps import LOSSES, STEPS, Trainer

pytestmark = pytest.mark.usefixtures("cheap_streaming")


def live_tensors():
    """Their number, and the bytes that they hold."""
    tensors = [it for it in gc.get_objects() if type(it) is torch.Tensor]
    storages = (x.untyped_storage() for x in tensors if x.layout == torch.strided)
    return len(tensors), sum({it.data_ptr(): it.nbytes() for it in storages}.values())


@pytest.mark.usefixtures("no_cycle_collector")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_nothing_leaks(device):
    trainer = Trainer(device)
    trainer.warm_up()
    make_plan.cache_clear()
    before, objects = (live_tensors(), torch.cuda.memory_allocated()), len(gc.get_objects())
    trainer.train()
    assert make_plan.cache_info().currsize <= 32
    make_plan.cache_clear()
    # The rarest path takes one step in 70. Caches may gain fewer entries than that.
    assert len(gc.get_objects()) - objects < STEPS // 70
    assert (live_tensors(), torch.cuda.memory_allocated()) == before  # last: it leaves a cycle


def test_nothing_new_would_be_compiled():
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [
        sys.executable,
        "-m",
        "tests.support.varying_steps",
        os.environ.get("XENT_EXAMPLES", "200"),
    ]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert kernels["in warm-up"] and not kernels["later"]


@pytest.mark.gpu
def test_nothing_new_is_compiled(monkeypatch):
    """Goes by what is launched, since an earlier test may have compiled it."""
    import triton

    trainer, launched = Trainer("cuda"), set()
    monkeypatch.setattr(
        triton.knobs.runtime, "launch_enter_hook", lambda it: launched.add(it.get()["function"])
    )
    trainer.warm_up()
    in_warm_up = set(launched)
    trainer.train()
    assert in_warm_up and launched == in_warm_up


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [it for it in LOSSES if it not in ("mask", "dense")])
def test_ten_times_the_tokens_stay_in_budget(loss):
    """Left out are the losses whose caller holds an [N, V] tensor."""
    tokens, hidden_size = 81920, 128
    trainer = Trainer("cuda", tokens, hidden_size, vocab=100000)
    trainer.budget = 1 << 30  # a sixteenth of the logits
    trainer.problem.weight.sparse_placeholder_grad = True  # so that no [V, H] gradient is returned
    trainer.step(loss, tokens // 10)  # cuBLAS allocates its workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.step(loss, tokens)
    # Four [N, H] tensors in fp32, and a few hundred bytes for a token and for each of its ids.
    allowed = trainer.budget + tokens * (16 * hidden_size + 1024)
    assert torch.cuda.max_memory_allocated() - before <= allowed
