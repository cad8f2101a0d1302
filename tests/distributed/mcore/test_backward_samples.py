"""The sampled backward in Megatron's models, against the fused head's exact one."""

import pytest
import torch
import torch.distributed as dist

from tests.support.custom_heads import hook_layer
from tests.support.megatron_calls import inputs_of, step
from tests.support.megatron_layers import ALL_OPTIONS, make_layer, random_inputs, shard
from tests.support.megatron_models import (
    MTP,
    SEQUENCE_PARALLEL,
    SHARDED,
    build_model,
    make_batch,
    needs_ranks,
    token_weights,
)
from tests.support.megatron_training import (
    Trainer,
    announcements,
    assert_same_training,
    assert_sampled,
    assert_stock_because,
    light_prompts,
)

# isort: split
import megatron_xent as mx
from megatron_xent.mcore import model_logits, patch_model

pytestmark = pytest.mark.usefixtures("megatron")

SAMPLES = 32
SAMPLED = {"backward_samples": SAMPLES}
PLAN = f"sampled backward ({SAMPLES} samples a token)"


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def assert_says(capsys, is_sampled):
    said = [PLAN in line for line in announcements(capsys)]
    assert said == [is_sampled] * (dist.get_rank() == 0)


def check(run, exact, dtype=torch.float32):
    assert (run.logits_made, run.warnings) == (0, [])
    assert_same_bits((run.losses, run.metrics), (exact.losses, exact.metrics))
    assert_sampled(run.gradients[0], exact.gradients[0], SAMPLES, dtype)


def freeze_head(chunk):
    chunk.output_layer.requires_grad_(False)


CASES = {
    "tp": (SHARDED, {}),
    "sp-tied-bf16": (SEQUENCE_PARALLEL.but(tied=True, dtype=torch.bfloat16), {}),
    "bf16-main-grad": (SHARDED.but(dtype=torch.bfloat16, ddp={"grad_reduce_in_fp32": False}), {}),
    "fp16": (SHARDED.but(dtype=torch.float16), {}),
    "frozen-head": (SEQUENCE_PARALLEL.but(prepare=freeze_head), {}),
    "mtp": (SEQUENCE_PARALLEL.but(config=MTP), {}),
    "options": (SHARDED, {"softcap": 5.0, "label_smoothing": 0.1, "z_loss": 0.01}),
}


@pytest.mark.parametrize(("setup", "options"), CASES.values(), ids=CASES)
def test_losses_are_exact_and_gradients_are_sampled(setup, options):
    exact, run = (Trainer(setup, options | it).train() for it in ({}, SAMPLED))
    check(run, exact, setup.dtype)


def test_mtp_heads_sample_too():
    def mtp_alone(model, batch):
        return model(**batch), lambda losses: losses * 0

    setup = SHARDED.but(config=MTP)
    exact, run = (Trainer(setup, it, call=mtp_alone).train() for it in ({}, SAMPLED))
    check(run, exact)


def own_loss(score):
    """A `call` for `Trainer`, which trains masked tokens too."""

    def call(model, batch):
        stats = score(model, batch["labels"], {**inputs_of(batch), "loss_mask": batch["loss_mask"]})
        losses = -(stats.log_prob + 0.1 * stats.entropy)
        return losses, lambda it: it * (batch["loss_mask"] + 0.1).reshape(it.shape)

    return call


@own_loss
def on_lazy_logits(model, labels, inputs):
    return mx.token_stats(model(**inputs) / 0.7, labels, entropy=True)


@own_loss
def on_model_logits(model, labels, inputs):
    return mx.token_stats(model_logits(model, **inputs, temperature=0.7), labels.t(), entropy=True)


@pytest.mark.parametrize(
    ("call", "options"),
    [(light_prompts, {}), (on_lazy_logits, {"lazy_logits": True}), (on_model_logits, {})],
    ids=["labels", "lazy-logits", "model-logits"],
)
def test_each_route_samples_the_same_with_or_without_the_mask_s_forecast(capsys, call, options):
    def train(**more):
        return Trainer(SEQUENCE_PARALLEL, options | more, call=call).train()

    run = train(**SAMPLED)
    assert_says(capsys, True)
    check(run, train(skip_masked_tokens=False))
    assert_same_bits(train(**SAMPLED, skip_masked_tokens=False).gradients, run.gradients)


def test_the_flag_repeats_the_option_s_training_bit_for_bit(parse, capsys):
    setup = SEQUENCE_PARALLEL.but(steps=2, dtype=torch.bfloat16)
    expected = Trainer(setup, SAMPLED).train()
    assert_says(capsys, True)
    parse(f"--fused-lm-head --fused-lm-head-backward-samples {SAMPLES}")
    run = Trainer(setup, None).train()
    assert_says(capsys, True)
    assert_same_bits((run.losses, run.gradients), (expected.losses, expected.gradients))


def test_the_first_call_with_a_backward_says_that_it_samples(capsys):
    model, batch = patch_model(build_model(), **SAMPLED), make_batch()
    for _ in range(2):
        with torch.no_grad():
            model(**batch)
    assert_says(capsys, False)
    for _ in range(2):
        step(model, batch, batch["loss_mask"])
    assert_says(capsys, True)


def test_logits_that_were_made_without_gradients_are_not_that_call(capsys):
    model, batch = patch_model(build_model(), lazy_logits=True, **SAMPLED), make_batch()
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            logits = model(**inputs_of(batch))
        mx.token_stats(logits, batch["labels"])
        assert_says(capsys, trains)


def test_a_stock_head_is_exact_and_says_why(capsys):
    setup = SHARDED.but(prepare=hook_layer)
    exact, run = (Trainer(setup, {"z_loss": 0.01, **it}).train() for it in ({}, SAMPLED))
    assert_stock_because(run, "hook")
    assert_same_training(run, exact)
    assert announcements(capsys) == []


@pytest.mark.parametrize("sp", [False, pytest.param(True, marks=needs_ranks)], ids=["tp", "sp"])
def test_the_layer_takes_the_option(sp):
    hidden, weight, bias, labels = random_inputs()
    labels, mask = labels.clamp(max=ALL_OPTIONS["vocab_size"] - 1), labels % 3 != 0

    def run(**options):
        layer = make_layer(weight, bias, config={"sequence_parallel": sp}, **ALL_OPTIONS, **options)
        own = (shard(hidden) if sp else hidden).clone().requires_grad_()
        losses = layer(own, labels=labels, loss_mask=mask)
        losses.backward(token_weights(losses))
        return losses, {"hidden": own.grad, "weight": layer.weight.grad, "bias": layer.bias.grad}

    (losses, gradients), exact = run(**SAMPLED), run(skip_masked_tokens=False)
    assert_same_bits(losses, exact[0])
    assert_sampled(gradients, exact[1], SAMPLES)
    assert_same_bits(run(**SAMPLED, skip_masked_tokens=False)[1], gradients)


@needs_ranks
@pytest.mark.parametrize("others", [None, 2 * SAMPLES])
@pytest.mark.parametrize("has_labels", [True, False], ids=["labels", "lazy-logits"])
def test_ranks_that_disagree_are_refused(others, has_labels):
    samples, batch = others if dist.get_rank() else SAMPLES, make_batch()
    model = patch_model(build_model(), lazy_logits=True, backward_samples=samples)
    message = rf"backward_samples must be the same on every rank .* \[{SAMPLES}, {others or 0}"
    with pytest.raises(ValueError, match=message):
        if has_labels:
            model(**batch)
        else:
            mx.token_stats(model(**inputs_of(batch)), batch["labels"])


def test_samples_with_fp8_are_refused():
    with pytest.raises(ValueError, match="backward_samples=32 can't be used with fp8_backward"):
        patch_model(build_model(), **SAMPLED, fp8_backward=True)
