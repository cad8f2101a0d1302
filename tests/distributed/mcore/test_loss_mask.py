"""The `loss_mask` that a patched model is given saves work, and changes no result."""

import enum
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.custom_heads import read_logits
from tests.support.megatron_calls import step
from tests.support.megatron_models import (
    LENGTH,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    Setup,
    build_chunks,
    make_batch,
    needs_release,
    token_weights,
    without,
)
from tests.support.megatron_training import (
    TOLERANCES,
    Trainer,
    assert_close_in_norm,
    assert_same_training,
    check_parity,
    light_prompts,
    watch,
)
from tests.support.schedules import count_logits_computed, streaming, watching_streams

# isort: split
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

import megatron_xent as mx
from megatron_xent._engine import keep
from megatron_xent._engine.stream import Stream
from megatron_xent._terms import softmax
from megatron_xent.kernels import kernels_for
from megatron_xent.mcore import model_logits, patch_model
from megatron_xent.mcore._head import HEAD

pytestmark = pytest.mark.usefixtures("megatron")
LOSS_TOLERANCE, GRADIENT_TOLERANCE = TOLERANCES[torch.float32]


def assert_same_gradients(actual, expected):
    for ours, stock in zip(actual, expected, strict=True):
        assert_close_in_norm(ours, stock, GRADIENT_TOLERANCE)


def half_masked_batch():
    batch = make_batch(0)
    batch["loss_mask"] = (batch["position_ids"] >= LENGTH // 2).float()
    return batch


LOSSES = {
    "the masked sum": lambda x, m: (x * m).sum(),
    "a metric of the prompts": lambda x, m: x[m == 0].mean(),
    "the hardest tokens": lambda x, m: (x * m * (x > x.detach().median())).sum(),
    "squares": lambda x, m: x.square().mean(),
    "a floor": lambda x, m: x.clamp(min=0.1).mean(),
    "light prompts": lambda x, m: (x * (m + 0.1)).sum(),
    "unlikelihood": lambda x, m: (-torch.log1p(-torch.exp(-x)) * m).sum(),
    "in place": lambda x, m: x.mul_(0.5).sum(),
}


@pytest.mark.parametrize("setup", [SHARDED, SEQUENCE_PARALLEL.but(tied=True)], ids=["tp", "sp"])
@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss_of_the_tokens_losses_is_stock_s(setup, skips, loss):
    (model,), batch = build_chunks(setup), half_masked_batch()

    def run():
        model.zero_grad(set_to_none=True)
        with torch.no_grad():
            evaluated = model.eval()(**batch)
        losses = model.train()(**batch)
        values = [evaluated, losses.detach().clone()]
        LOSSES[loss](losses, batch["loss_mask"]).backward()
        return values, [parameter.grad for parameter in model.parameters()]

    stock_values, stock = run()
    patch_model(model, skip_masked_tokens=skips, strict=True)
    values, fused = run()
    torch.testing.assert_close(values, stock_values, atol=LOSS_TOLERANCE, rtol=0)
    assert_same_gradients(fused, stock)


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_masked_tokens_keep_nothing_unless_gradients_are_expected(monkeypatch, skips, entry):
    (model,), batch = build_chunks(SHARDED), half_masked_batch()
    mask, new_slab = batch["loss_mask"], mock.Mock(wraps=softmax.new_slab)
    for module in (keep, softmax):
        monkeypatch.setattr(module, "new_slab", new_slab)
    computed = count_logits_computed(monkeypatch, mask)
    patch_model(model, skip_masked_tokens=skips)
    step(model, batch, mask, entry)
    kept = [call.args[1] for call in new_slab.call_args_list]
    assert kept == [mask.sum() if skips else mask.numel()]
    assert computed() == mask.numel() * len(model.output_layer.weight)


@pytest.mark.parametrize(
    "setup",
    [
        SEQUENCE_PARALLEL.but(tied=True, dtype=torch.bfloat16),
        SHARDED.but(dtype=torch.float16),
        Setup(steps=2, ddp={"overlap_grad_reduce": True}),
    ],
    ids=["sp-tied-bf16", "fp16", "dp-overlap"],
)
def test_their_gradient_reaches_main_grad(setup):
    check_parity(setup, call=light_prompts)


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("setup", [SHARDED, SEQUENCE_PARALLEL.but(tied=True)], ids=["tp", "sp"])
@pytest.mark.parametrize("padding", [0, 1], ids=["", "a rank of padding"])
def test_it_goes_on_streaming_when_masked_tokens_get_a_gradient(setup, padding):
    rows = VOCABULARY // setup.tp
    if rows < 400 or (padding and setup.tp == 1):
        pytest.skip("needs one or two ranks")
    options = {"vocab_size": rows} if padding else {}
    (model,) = build_chunks(setup)
    batch = make_batch(0, batch=800 // LENGTH, vocabulary=rows if padding else VOCABULARY)
    mask = batch["loss_mask"]
    upstream = mask + (1 - mask) * token_weights(mask)
    expected = step(patch_model(model, skip_masked_tokens=False, **options), batch, upstream)[1]
    patch_model(model, memory_budget=4 * rows * (model.config.hidden_size + 540), **options)
    for _ in range(2):
        with streaming():
            assert_same_gradients(step(model, batch, upstream)[1], expected)


BEYOND = VOCABULARY + 5


@pytest.mark.parametrize(
    "path", ["fused", "forward", "no skip", "stock with statistics", "uint16", "flat mask"]
)
def test_a_masked_id_beyond_the_head_reads_0(monkeypatch, path):
    (model,), batch = build_chunks(SHARDED), half_masked_batch()
    expected = model(**batch).detach()
    batch["labels"][:, 2] = BEYOND
    patch_model(model, skip_masked_tokens=path != "no skip")
    if path == "uint16":
        batch["labels"] = batch["labels"].to(torch.uint16)
    if path == "flat mask":
        batch["loss_mask"] = batch["loss_mask"].view(-1)
    if path == "stock with statistics":
        monkeypatch.setattr("megatron_xent.mcore._training.stats.STEP_STATS", mock.Mock())
        vars(model)[HEAD].logs_stats = True
        model.output_layer.register_forward_hook(read_logits)
    with watch(model):
        losses = (model.forward if path == "forward" else model)(**batch)
    expected[:, 2] = losses[:, 2] if path == "stock with statistics" else 0
    torch.testing.assert_close(losses, expected, atol=LOSS_TOLERANCE, rtol=0)


@needs_release(0, 19)
@pytest.mark.parametrize("route", ["model_logits", "output_processor"])
def test_mtp_may_meet_a_masked_image_id(route):
    def call(is_stock, model, batch):
        inputs = without(batch, "labels")
        inputs["input_ids"][:, 12], inputs["loss_mask"][:, 12] = BEYOND, 0
        labels = batch["labels"]

        def losses(logits):
            if not torch.is_tensor(logits):
                return mx.cross_entropy(logits, labels.T, reduction="none").T
            return vocab_parallel_cross_entropy(logits, labels)

        if route == "output_processor":
            inputs |= {"labels": inputs["input_ids"], "output_processor": squared_states}
            return model(**inputs), lambda losses: losses
        return model(**inputs) if is_stock else model_logits(model, **inputs), losses

    def squared_states(hidden_states, output_layer, **_):
        return output_layer(hidden_states, runtime_gather_output=True)[0].square().mean(-1)

    def embed_images(chunk):
        words = chunk.embedding.word_embeddings
        words.register_forward_pre_hook(lambda _, ids: ids[0] % VOCABULARY)

    setup = SHARDED.but(config={"mtp_num_layers": 1}, prepare=embed_images)
    stock = Trainer(setup, None, call=partial(call, True)).train()
    assert_same_training(Trainer(setup, {}, call=partial(call, False)).train(), stock)


def test_a_mask_that_is_learnt_gets_each_token_s_loss_as_its_gradient(device):
    (model,), batch = build_chunks(SHARDED), make_batch(0)
    expected = model(**batch).detach()
    mask = batch["loss_mask"].requires_grad_()
    (patch_model(model)(**batch) * mask).sum().backward()
    torch.testing.assert_close(mask.grad, expected, atol=LOSS_TOLERANCE, rtol=0)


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
