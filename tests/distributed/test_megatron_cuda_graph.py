"""Full-iteration CUDA graphs. tests/mcore/test_cuda_graph.py also runs each in a fresh process."""

from unittest import mock

import pytest
import torch

from tests.distributed import megatron_training
from tests.distributed.megatron_models import (
    LENGTH,
    SEQUENCE_PARALLEL,
    VOCABULARY,
    Setup,
    needs_release,
    needs_te,
)
from tests.distributed.megatron_training import Trainer, assert_fused, assert_same_training

# isort: split
from megatron.core import full_cuda_graph
from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel.random import initialize_rng_tracker

from megatron_xent._terms.stream import Stream

pytestmark = [needs_te, needs_release(0, 21), pytest.mark.usefixtures("megatron")]


@pytest.fixture
def graph_safe_rng():
    initialize_rng_tracker(use_te_rng_tracker=True, force_reset=True)
    yield
    full_cuda_graph.FullCudaGraphWrapper.reset_cuda_graph()
    for buffers in full_cuda_graph.StaticBufferLoader.static_buffers.values():
        buffers.clear()
    initialize_rng_tracker(force_reset=True)


def ddp_on_capture_stream(*arguments):
    stream = full_cuda_graph.get_shared_capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model = DistributedDataParallel(*arguments)
    torch.cuda.current_stream().wait_stream(stream)
    return model


def check_graph(setup, options):
    """One eager step, the capture, and two replays on new batches."""
    setup = setup.but(steps=4)
    stock = Trainer(setup, None).train()
    config = {"cuda_graph_impl": "full_iteration", "use_te_rng_tracker": True}
    trainer = Trainer(setup.but(config=config), options, wrapper=ddp_on_capture_stream)
    trainer.schedule = full_cuda_graph.FullCudaGraphWrapper(trainer.schedule, 1)
    fused = trainer.train()
    assert trainer.schedule.cuda_graph["training"] is not None
    assert_fused(fused, stock)
    assert_same_training(fused, stock, setup.dtype)


@pytest.mark.parametrize(
    "setup", [Setup(), SEQUENCE_PARALLEL.but(tied=True)], ids=["data-parallel", "sp-tied"]
)
def test_full_iteration_cuda_graph(setup, graph_safe_rng):
    check_graph(setup, {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_budget_that_streams_in_warm_up(dtype, graph_safe_rng, cheap_streaming, monkeypatch):
    """The capture can't stream on a guess, so it launches kernels that warm-up never loaded."""
    monkeypatch.setattr(megatron_training, "BATCH", 1600 // LENGTH)
    monkeypatch.setattr(megatron_training, "token_weights", torch.ones_like)
    with mock.patch.object(Stream, "forward", autospec=True, side_effect=Stream.forward) as spy:
        check_graph(
            Setup(dtype=dtype), {"memory_budget": VOCABULARY * (256 + 900 * dtype.itemsize)}
        )
    assert spy.call_count == 2  # the warm-up's micro-batches
