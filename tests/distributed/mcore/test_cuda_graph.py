"""Full-iteration CUDA graphs. tests/mcore/test_cuda_graph.py also runs each in a fresh process."""

from unittest import mock

import pytest
import torch
import triton

from tests.support import megatron_training
from tests.support.custom_heads import cap, in_layer
from tests.support.megatron_models import (
    LENGTH,
    MTP,
    SEQUENCE_PARALLEL,
    VOCABULARY,
    Setup,
    case,
    needs_release,
    needs_te,
)
from tests.support.megatron_training import (
    TOLERANCES,
    Trainer,
    assert_fused,
    assert_same_training,
    assert_sampled,
)

# isort: split
from megatron.core import full_cuda_graph
from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from megatron_xent._engine.stream import Stream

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


class KeptMetrics(dict):
    """A replay adds MTP's metrics to the tensors of the capture, so Megatron only zeroes them."""

    def clear(self):
        MTPLossLoggingHelper.clean_metrics_in_tracker()


def train_in_graph(setup, options, implementation="full_iteration", **keywords):
    config = {**setup.config, "cuda_graph_impl": implementation, "use_te_rng_tracker": True}
    trainer = Trainer(setup.but(config=config), options, wrapper=ddp_on_capture_stream, **keywords)
    trainer.schedule = full_cuda_graph.FullCudaGraphWrapper(trainer.schedule, 1)
    with mock.patch.object(MTPLossLoggingHelper, "tracker", KeptMetrics()):
        run = trainer.train()
    assert trainer.schedule.cuda_graph["training"] is not None
    return run


def check_graph(setup, options, implementation="full_iteration"):
    """One eager step, the capture, and two replays on new batches."""
    setup = setup.but(steps=4)
    stock, fused = Trainer(setup, None).train(), train_in_graph(setup, options, implementation)
    assert_fused(fused, stock)
    assert_same_training(fused, stock, setup.dtype)


@pytest.mark.parametrize(
    "setup",
    [
        case("data-parallel", Setup()),
        case("sp-tied", SEQUENCE_PARALLEL.but(tied=True)),
        case("capped", SEQUENCE_PARALLEL.but(prepare=in_layer(cap))),
        case("mtp", SEQUENCE_PARALLEL.but(config=MTP)),
        case("mtp-kl", SEQUENCE_PARALLEL.but(config={**MTP, "mtp_kl_loss_weight": 0.7})),
    ],
)
def test_full_iteration_cuda_graph(setup, graph_safe_rng):
    check_graph(setup, {})


def remove_attention(chunk):
    """In bf16, a stock model of this size gives NaN once its attention is captured."""
    for layer in chunk.decoder.layers:
        layer.self_attention, layer.self_attn_bda = IdentityOp(), IdentityFuncOp()


@pytest.fixture
def loaded_in_capture():
    names = []

    def note(module, function, name, *_):
        if torch.cuda.is_current_stream_capturing():
            names.append(name)

    triton.knobs.runtime.kernel_load_end_hook.add(note)
    yield names
    triton.knobs.runtime.kernel_load_end_hook.remove(note)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("implementation", ["full_iteration", "none"])
@pytest.mark.usefixtures("graph_safe_rng", "cheap_streaming")
def test_a_budget_that_streams(implementation, dtype, loaded_in_capture, monkeypatch):
    """With "none", the configuration does not tell of the capture, and so warm-up streams."""
    monkeypatch.setattr(megatron_training, "BATCH", 1600 // LENGTH)
    monkeypatch.setattr(megatron_training, "token_weights", torch.ones_like)
    setup = Setup(dtype=dtype, prepare=remove_attention)
    options = {"memory_budget": VOCABULARY * (256 + 900 * dtype.itemsize)}
    with mock.patch.object(Stream, "forward", autospec=True, side_effect=Stream.forward) as spy:
        check_graph(setup, options, implementation)
    if implementation == "none":
        assert spy.call_count == 2  # the warm-up's micro-batches
    else:
        assert (spy.call_count, loaded_in_capture) == (0, [])


@pytest.mark.parametrize(
    "setup",
    [SEQUENCE_PARALLEL, Setup(dtype=torch.bfloat16, prepare=remove_attention)],
    ids=["sp", "bf16"],
)
@pytest.mark.usefixtures("graph_safe_rng")
def test_a_sampled_backward(setup, loaded_in_capture):
    """The weights stay as they are, so each replay can be compared with stock's step."""
    setup, still = setup.but(steps=4), {"optimizer": {"lr": 0.0}}
    stock = Trainer(setup, None, **still).train()
    run = train_in_graph(setup, {"backward_samples": 32}, **still)
    assert_fused(run, stock)
    assert loaded_in_capture == []
    torch.testing.assert_close(run.losses, stock.losses, atol=TOLERANCES[setup.dtype][0], rtol=0)
    for gradients, exact in zip(run.gradients, stock.gradients, strict=True):
        assert_sampled(gradients, exact, 32, setup.dtype)
