"""The logits that a model returns to a framework's own loss, against a stock model's."""

import contextlib
import dataclasses

import pytest
import torch

from tests.support.custom_heads import read_logits
from tests.support.megatron_calls import lazy_model, logits_of
from tests.support.megatron_models import (
    SEQUENCE_PARALLEL,
    SHARDED,
    build_model,
    make_batch,
    token_weights,
    without,
)
from tests.support.megatron_training import assert_close_in_norm, watch

# isort: split
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer.module import Float16Module

import megatron_xent as mx
from megatron_xent.mcore import leave_stock, patch_model

pytestmark = pytest.mark.usefixtures("megatron")

LAYOUTS = pytest.mark.parametrize("setup", [SHARDED, SEQUENCE_PARALLEL], ids=["tp", "sp"])


def temperatures():
    return 0.5 + token_weights(make_batch()["labels"]).flip(1)


def plain_loss(logits):
    logits = gather_from_tensor_model_parallel_region(logits).double() / 2
    log_probs = (logits / temperatures()[..., None]).log_softmax(-1)
    log_prob = log_probs.gather(-1, make_batch()["labels"][..., None])[..., 0]
    return log_prob - (log_probs.exp() * log_probs).sum(-1) + log_probs.topk(3).values[..., 2]


def lazy_loss(logits):
    logits = logits.div_(2).with_temperature(temperatures())
    stats = mx.token_stats(logits, make_batch()["labels"], entropy=True, top_k=3)
    return stats.log_prob + stats.entropy + stats.top_k.log_probs[..., 2]


def assert_trains_as_stock(setup, model, loss, steps=1):
    stock = build_model(setup)
    with watch(model) as run:
        for _ in range(steps):
            losses = loss(logits_of(model))
            losses.backward(token_weights(losses).to(losses.dtype) / steps)
    expected = plain_loss(logits_of(stock))
    expected.backward(token_weights(expected).double())
    torch.testing.assert_close(losses.double(), expected, atol=5e-5, rtol=0)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close_in_norm(ours.grad, theirs.grad, 1e-4)
    return run


@LAYOUTS
def test_an_adapters_loss_forms_no_logits_and_says_so_once(setup, capsys):
    model = lazy_model(setup, memory_budget=3 << 20)

    def loss(logits):
        patch_model(
            model, lazy_logits=True, announce=True, memory_budget=3 << 20
        )  # as a hook does at each step
        return lazy_loss(logits)

    run = assert_trains_as_stock(setup, model, loss, steps=2)
    assert (run.logits_made, run.warnings) == (0, [])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == (torch.distributed.get_rank() == 0)
    assert all("is fused" in line and "3 MiB" in line for line in lines)


@LAYOUTS
def test_materialized_they_train_as_stock_s(setup, capsys):
    run = assert_trains_as_stock(setup, lazy_model(setup), lambda x: plain_loss(x.materialize()), 2)
    assert run.warnings == [] and "is fused" not in capsys.readouterr().out


@pytest.mark.parametrize("strict", [False, True])
def test_a_read_outside_the_call_is_an_error_that_names_the_way_out(strict):
    logits = logits_of(lazy_model(strict=strict))
    with pytest.raises(RuntimeError, match=r"`sum` needs the values.*\.materialize\(\)"):
        logits.sum()


@LAYOUTS
def test_packed_sequences_are_scored_one_by_one(setup):
    def loss(logits):
        labels, temperature, results = make_batch()["labels"], temperatures(), []
        for start, length in ((0, 5), (5, labels.shape[1] - 5)):
            part = (logits / 2).narrow(1, start, length)
            part = part.with_temperature(temperature.narrow(1, start, length))
            stats = mx.token_stats(part, labels.narrow(1, start, length), entropy=True, top_k=3)
            results.append(stats.log_prob + stats.entropy + stats.top_k.log_probs[..., 2])
        return torch.cat(results, 1)

    run = assert_trains_as_stock(setup, lazy_model(setup), loss)
    assert (run.logits_made, run.warnings) == (0, [])


@LAYOUTS
def test_the_model_s_own_loss_takes_them_after_the_call(setup):
    model, batch = lazy_model(setup), without(make_batch(), "loss_mask")
    with watch(model) as run:
        logits = logits_of(model).transpose(0, 1)
        losses = model.compute_language_model_loss(batch["labels"], logits)
    assert (run.logits_made, run.warnings) == (0, [])
    assert torch.equal(losses, model(**batch))


def test_a_compiled_model_returns_them():
    model, labels, traced = lazy_model(strict=True), make_batch()["labels"], []
    model.decoder.forward = lambda hidden_states, **_: hidden_states.tanh()
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        compiled = torch.compile(model, backend=lambda graph, _: traced.append(graph.code) or graph)
        losses = [mx.cross_entropy(logits_of(it), labels) for it in (compiled, model)]
    assert losses[0] == losses[1] and any("tanh" in code for code in traced)


@pytest.mark.parametrize("without_grad", ["forward", "loss"])
def test_no_grad_around_one_half_gives_no_gradient(without_grad):
    def mode(part):
        return torch.no_grad() if part == without_grad else contextlib.nullcontext()

    model, labels = lazy_model(strict=True), make_batch()["labels"]
    expected = mx.token_stats(logits_of(model) / 2, labels).log_prob
    with mode("forward"):
        logits = logits_of(model)
    halved = logits / 2
    with mode("loss"):
        log_prob = mx.token_stats(halved, labels).log_prob
    assert torch.equal(log_prob, expected) and not log_prob.requires_grad


@pytest.mark.parametrize("use", [lazy_loss, mx.LazyLogits.materialize])
def test_a_weight_that_was_swapped_is_an_error(use):
    model = lazy_model()
    logits = logits_of(model)
    model.load_state_dict(build_model(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="has been overwritten"):
        use(logits)


def test_a_head_that_cannot_be_fused_returns_real_logits():
    model = build_model()
    model.output_layer.register_forward_hook(read_logits)
    with watch(model) as run:
        patch_model(model, lazy_logits=True, announce=True)
        logits = logits_of(model)
    assert type(logits) is torch.Tensor and len(run.warnings) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_megatron_fsdp_gets_real_logits(version):
    """FSDP needs a GPU, so the model only bears its marks."""
    model = lazy_model()
    if version == 1:
        for parameter in model.parameters():
            parameter.__fsdp_param__ = True
    else:
        model.decoder.__class__ = type("FsdpModule", (type(model.decoder),), {})
    with watch(model) as run:
        logits = logits_of(model)
    (warning,) = run.warnings
    assert type(logits) is torch.Tensor and "Megatron-FSDP" in warning


def test_they_pass_through_megatrons_cast_to_fp32():
    model = lazy_model(dataclasses.replace(SHARDED, dtype=torch.bfloat16), strict=True)
    logits = logits_of(Float16Module(model.config, model))
    assert isinstance(logits, mx.LazyLogits) and logits.dtype == torch.float32


def test_losses_stay_losses():
    model, batch = lazy_model(), without(make_batch(), "loss_mask")
    with watch(model) as run:
        losses = model(**batch)
    torch.testing.assert_close(losses, build_model()(**batch), atol=2e-5, rtol=0)
    assert run.logits_made == 0


def test_without_the_option_logits_are_real():
    model = build_model()
    patch_model(model)
    with watch(model) as run:
        logits = logits_of(model)
    (warning,) = run.warnings
    assert type(logits) is torch.Tensor and "without `labels`" in warning


def test_leaving_a_model_stock_warns_once_or_raises():
    model = build_model()
    with watch(model) as run:
        for _ in range(2):
            leave_stock([model], "it is a critic")
    assert run.warnings == ["megatron_xent: the LM head stays stock: it is a critic"]
    with pytest.raises(RuntimeError, match="it is a critic"):
        leave_stock(model, "it is a critic", strict=True)
