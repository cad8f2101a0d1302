"""What a patched model does with the `loss_mask` it is given: it streams, and skips tokens."""

import enum
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.megatron_models import (
    LENGTH,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    Setup,
    build_chunks,
    make_batch,
    token_weights,
    without,
)
from tests.support.megatron_training import TOLERANCES, assert_close_in_norm
from tests.support.schedules import streaming, watching_streams

# isort: split
from megatron_xent._engine.stream import Stream
from megatron_xent._terms import softmax
from megatron_xent.kernels import kernels_for
from megatron_xent.mcore import patch_model

pytestmark = pytest.mark.usefixtures("megatron")
LOSS_TOLERANCE, GRADIENT_TOLERANCE = TOLERANCES[torch.float32]


def step(model, batch, weights):
    model.zero_grad(set_to_none=True)
    losses = model(**batch)
    ((losses * weights).sum() / 37).backward()
    return losses.detach(), [p.grad.clone() for p in model.parameters() if p.grad is not None]


def assert_same_gradients(actual, expected):
    for ours, stock in zip(actual, expected, strict=True):
        assert_close_in_norm(ours, stock, GRADIENT_TOLERANCE)


@pytest.mark.parametrize("setup", [SHARDED, SEQUENCE_PARALLEL.but(tied=True)], ids=["tp", "sp"])
def test_masked_tokens_are_skipped_unless_told_not_to(device, setup):
    (model,), batch = build_chunks(setup), make_batch(0)
    mask = batch["loss_mask"]
    stock_losses, stock = step(model, batch, mask)
    patch_model(model)
    backend = kernels_for(stock_losses)
    with mock.patch.object(backend, "summarize", wraps=backend.summarize) as summarize:
        losses, fused = step(model, batch, mask)
    assert summarize.call_args.args[0].shape[0] == mask.sum() < mask.numel()
    torch.testing.assert_close(losses, stock_losses * mask, atol=LOSS_TOLERANCE, rtol=0)
    assert_same_gradients(fused, stock)

    with pytest.raises(ValueError, match="--fused-lm-head-no-skip"):
        step(model, batch, torch.ones_like(mask))
    assert all(parameter.grad is None for parameter in model.parameters())
    patch_model(model, skip_masked_tokens=False)
    losses, _ = step(model, batch, torch.ones_like(mask))
    torch.testing.assert_close(losses, stock_losses, atol=LOSS_TOLERANCE, rtol=0)


def test_a_gradient_for_a_skipped_token_leaves_main_grad_alone(device):
    (model,), batch = build_chunks(SHARDED), make_batch(0)
    weight, model.config.gradient_accumulation_fusion = model.output_layer.weight, True
    weight.main_grad = torch.zeros_like(weight)
    losses = patch_model(model)(**batch)
    with pytest.raises(ValueError, match="masked token's gradient must be 0"):
        losses.sum().backward(retain_graph=True)
    assert not weight.main_grad.any()
    (losses * batch["loss_mask"]).sum().backward()
    assert weight.main_grad.any()


def test_a_mask_that_is_learnt_gets_each_token_s_loss_as_its_gradient(device):
    (model,), batch = build_chunks(SHARDED), make_batch(0)
    expected = model(**batch).detach()
    mask = batch["loss_mask"].requires_grad_()
    (patch_model(model)(**batch) * mask).sum().backward()
    torch.testing.assert_close(mask.grad, expected, atol=LOSS_TOLERANCE, rtol=0)


def test_an_in_place_operation_does_not_hide_a_masked_token_s_gradient(device):
    (model,), batch = build_chunks(SHARDED), make_batch(0, batch=1)
    batch["loss_mask"][0, -1] = 0
    with pytest.raises(ValueError, match="--fused-lm-head-no-skip"):
        patch_model(model)(**batch).mul_(0.5).sum().backward()


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("setup", [SHARDED, SEQUENCE_PARALLEL.but(tied=True)], ids=["tp", "sp"])
def test_it_streams_until_a_gradient_does_not_follow_the_mask(device, setup):
    rows = VOCABULARY // setup.tp
    if rows < 400:
        pytest.skip("the least budget, one slab of all tokens, already keeps so narrow a shard")
    (model,), batch = build_chunks(setup), make_batch(0, batch=800 // LENGTH)
    mask = batch["loss_mask"]
    weights = [mask, mask * token_weights(mask), mask]
    stock = [step(model, batch, upstream)[1] for upstream in weights]
    patch_model(model, memory_budget=4 * rows * (model.config.hidden_size + 540))
    streamed = []
    for upstream, expected in zip(weights, stock, strict=True):
        with mock.patch.object(Stream, "forward", autospec=True, side_effect=Stream.forward) as spy:
            assert_same_gradients(step(model, batch, upstream)[1], expected)
        streamed.append(spy.called)
    assert streamed == [True, True, False]


def long_batch_and_budget(model):
    return make_batch(0, batch=800 // LENGTH), 4 * VOCABULARY * (model.config.hidden_size + 540)


@pytest.mark.usefixtures("cheap_streaming")
def test_without_a_mask_it_streams_on_the_labels_that_are_not_negative(device):
    (model,) = build_chunks(Setup())
    batch, budget = long_batch_and_budget(model)
    mask, batch = batch["loss_mask"], without(batch, "loss_mask")
    weights = [mask, mask * token_weights(mask)]
    stock = [step(model, batch, upstream)[1] for upstream in weights]
    batch["labels"] = batch["labels"].masked_fill(mask == 0, -100)
    patch_model(model, memory_budget=budget)
    # An ignored token's gradient has no effect, so a plain sum is no miss either.
    for upstream, index in ((mask, 0), (torch.ones_like(mask), 0), (weights[1], 1)):
        with streaming():
            assert_same_gradients(step(model, batch, upstream)[1], stock[index])
    with watching_streams() as streams:
        assert_same_gradients(step(model, batch, mask)[1], stock[0])
    assert not streams


@pytest.mark.usefixtures("cheap_streaming", "no_cycle_collector")
def test_two_checkpointed_forwards_with_weights_for_each_sequence(device, monkeypatch):
    (model,) = build_chunks(Setup())
    batch, budget = long_batch_and_budget(model)
    weights = batch["loss_mask"] * token_weights(batch["loss_mask"][:, :1])
    slabs, new_slab = [], softmax.new_slab

    def watched_slab(*args):
        slab = new_slab(*args)
        slabs.append(weakref.ref(slab.untyped_storage()))
        return slab

    def gradients():
        model.zero_grad(set_to_none=True)
        losses = [checkpoint(model, **batch, use_reentrant=False) for _ in range(2)]
        assert not any(slab() is not None for slab in slabs)
        ((losses[0] + 2 * losses[1]) * weights).mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    stock = gradients()
    patch_model(model, memory_budget=budget)
    monkeypatch.setattr(softmax, "new_slab", watched_slab)
    assert_same_gradients(gradients(), stock)
    assert slabs
    with streaming():
        step(model, batch, batch["loss_mask"])


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize(
    "fields",
    [
        {"cuda_graph_impl": "full_iteration"},
        {"cuda_graph_scope": [enum.Enum("CudaGraphScope", "full_iteration").full_iteration]},
    ],
    ids=["impl", "scope"],
)
def test_the_warm_up_of_a_cuda_graph_neither_streams_nor_skips(device, fields):
    (model,), batch = build_chunks(Setup()), make_batch(0, batch=800 // LENGTH)
    batch["labels"][batch["loss_mask"] == 0] = -100
    mask = batch["loss_mask"]
    patch_model(model, memory_budget=4 * VOCABULARY * (model.config.hidden_size + 540))
    backend, gradients, seen = kernels_for(mask), [], []
    for changes in ({}, fields):
        vars(model.config).update(changes)
        with (
            mock.patch.object(Stream, "forward", autospec=True, side_effect=Stream.forward) as spy,
            mock.patch.object(backend, "summarize", wraps=backend.summarize) as summarize,
        ):
            gradients.append(step(model, batch, mask)[1])
        seen.append((spy.called, summarize.call_args.args[0].shape[0] == mask.numel()))
    assert seen == [(True, False), (False, True)]
    assert_same_gradients(*gradients)


@pytest.mark.usefixtures("cheap_streaming")
def test_in_deterministic_mode_a_step_does_not_depend_on_the_steps_before(device, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")  # Megatron insists, with TE
    setup = Setup(config={"deterministic_mode": True})
    (model,), batch = build_chunks(setup), make_batch(0, batch=800 // LENGTH)
    patch_model(model, memory_budget=4 * VOCABULARY * (model.config.hidden_size + 540))
    model.requires_grad_(False).output_layer.requires_grad_(True)
    weights = batch["loss_mask"] * token_weights(batch["loss_mask"])
    torch.testing.assert_close(*(step(model, batch, weights) for _ in range(2)), atol=0, rtol=0)
