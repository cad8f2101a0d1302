"""What cannot be fused gives stock's results and one warning, and loses no option."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.support.custom_heads import (
    Halve,
    call_with_processor,
    hook_layer,
    process_output,
    replace_loss,
    set_on_config,
    subclass_layer,
    wrap_layer,
)
from tests.support.megatron_layers import ALL_OPTIONS, unsharded_losses
from tests.support.megatron_models import (
    PIPELINED,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    build_model,
    make_batch,
    needs_mup,
    needs_ranks,
    needs_release,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    call_model,
    watch,
)

# isort: split
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    gather_from_tensor_model_parallel_region,
)

from megatron_xent.mcore import patch_model

pytestmark = pytest.mark.usefixtures("megatron")


def replace_forward(chunk):
    forward = chunk.output_layer.forward
    chunk.output_layer.forward = lambda *args, **kwargs: (2 * forward(*args, **kwargs)[0], None)


def hook_backward(chunk):
    def double_gradient(layer, gradients):
        return 2 * gradients[0], None

    chunk.output_layer.register_full_backward_pre_hook(double_gradient)


@pytest.mark.parametrize("late", [False, True], ids=["before-patching", "after-patching"])
@pytest.mark.parametrize(
    ("intercept", "cause"),
    [
        pytest.param(wrap_layer, "Adapter", id="adapter"),
        pytest.param(hook_layer, "shift_logits", id="hook"),
        pytest.param(subclass_layer, "Rectifying.forward", id="subclass"),
    ],
)
def test_whoever_intercepts_the_logits_gets_them(intercept, cause, late):
    def patch_then_intercept(chunk):
        intercept(patch_model(chunk))

    stock = Trainer(SHARDED.but(prepare=intercept), None).train()
    if late:
        run = Trainer(SHARDED.but(prepare=patch_then_intercept), None).train()
    else:
        run = Trainer(SHARDED.but(prepare=intercept), {}).train()
    assert_stock_because(run, cause)
    assert_same_training(run, stock)


@pytest.mark.parametrize("late", [False, True], ids=["before-patching", "after-patching"])
@pytest.mark.parametrize(
    "intercept",
    [replace_forward, replace_loss, lambda it: it.output_layer.register_forward_hook(print)],
    ids=["forward", "loss", "hook"],
)
def test_whoever_does_not_read_them_is_fused(intercept, late):
    stock = Trainer(SHARDED.but(prepare=intercept), None).train()
    if late:
        run = Trainer(SHARDED.but(prepare=lambda it: intercept(patch_model(it))), None).train()
    else:
        run = Trainer(SHARDED.but(prepare=intercept), {}).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)


def test_a_backward_hook_gets_the_logits_gradient():
    setup = SHARDED.but(prepare=hook_backward, dtype=torch.bfloat16)  # stock's fp32 cannot take one
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "double_gradient")
    assert_same_training(run, Trainer(setup, None).train())


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        pytest.param(set_on_config("fp8_output_proj", True), "fp8_output_proj", id="fp8-head"),
        pytest.param(
            set_on_config("batch_invariant_mode", True), "batch_invariant_mode", id="invariant"
        ),
        pytest.param(
            SHARDED.but(model={"parallel_output": False}),
            "parallel_output",
            id="gathered",
            marks=needs_ranks,
        ),
    ],
)
def test_an_option_that_needs_logits_is_named(setup, cause):
    run = Trainer(setup, {}).train()
    assert_stock_because(run, cause)
    assert_same_training(run, Trainer(setup, None).train())


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [("config", "batch_invariant_mode", True), ("output_layer", "gtp_remat_size", 2)],
)
def test_the_warning_comes_at_start_up(owner, name, value):
    model = build_model()
    setattr(getattr(model, owner), name, value)
    with pytest.warns(UserWarning, match=f"stays stock: {name}"):
        patch_model(model)


@needs_ranks
def test_the_last_stage_warns_in_a_category_that_megatron_does_not_mute():
    model = build_model(PIPELINED)
    model.config.batch_invariant_mode = True
    with pytest.warns(RuntimeWarning) if model.post_process else contextlib.nullcontext():
        patch_model(model)


def test_a_replaced_class_forward_is_honoured():
    forward = ColumnParallelLinear.forward

    def halved(self, input_, weight=None, runtime_gather_output=None, **kwargs):
        output, bias = forward(self, input_, weight, runtime_gather_output, **kwargs)
        return output / 2 + 0, bias

    with mock.patch.object(ColumnParallelLinear, "forward", halved):
        stock, run = (Trainer(SHARDED, options).train() for options in (None, {}))
    assert_stock_because(run, "halved")
    assert_same_training(run, stock)


def test_a_tensor_observer_sees_real_logits():
    pytest.importorskip("megatron.core.tensor_observation")
    from megatron.core.tensor_observation import capture_tensor_observations

    seen = []
    with capture_tensor_observations(lambda *site: seen.append(site[3]), {"output_logits"}):
        run = Trainer(SHARDED, {}).train()
    assert_stock_because(run, "observer")
    assert [type(logits) for logits in seen] == [torch.Tensor] * 2


@needs_release(0, 18)
def test_an_output_processor_gets_stock_logits_while_mtp_is_fused():
    setup = SHARDED.but(config={"mtp_num_layers": 2})
    stock, run = (Trainer(setup, o, call=call_with_processor).train() for o in (None, {}))
    assert_stock_because(run, "output_processor")
    assert (run.logits_made, stock.logits_made) == (2, 6)
    assert_same_training(run, stock)


@needs_mup
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        pytest.param(lambda logits: 2 * torch.sigmoid(logits * 0.5), "sigmoid", id="operator"),
        pytest.param(lambda logits: logits.clone().clamp_(max=2), "clamp_", id="in-place"),
        pytest.param(lambda logits: logits * -1.0, "mul", id="negative-scale"),
        pytest.param(lambda logits: Halve.apply(logits * 3), "Halve.apply", id="autograd-function"),
    ],
)
def test_any_other_use_of_lazy_logits_gets_real_logits_and_gradients(use, cause):
    def use_logits(chunk):
        chunk._scale_logits = use

    setup = SEQUENCE_PARALLEL.but(tied=True, prepare=use_logits)
    run = Trainer(setup, {}).train()
    assert_stock_because(run, cause)
    assert_same_training(run, Trainer(setup, None).train())


def real_labels(batch):
    return {**batch, "labels": batch["labels"].clamp(max=ALL_OPTIONS["vocab_size"] - 1)}


def call_with_options(model, batch):
    return call_model(model, real_labels(batch))


def call_unsharded_reference(model, batch):
    """The options in plain fp64 torch, on the gathered logits of a stock model."""
    batch = real_labels(batch)
    logits = model(**without(batch, "labels", "loss_mask"))
    if logits.shape[-1] < VOCABULARY:
        logits = gather_from_tensor_model_parallel_region(logits)
    losses = unsharded_losses(logits.transpose(0, 1), batch["labels"], **ALL_OPTIONS)
    return losses.float(), lambda losses: losses * batch["loss_mask"]


@pytest.mark.parametrize(
    ("setup", "fused"),
    [
        pytest.param(SEQUENCE_PARALLEL, True, id="fused"),
        pytest.param(
            SHARDED.but(config={"use_mup": True, "mup_base_hidden_size": 16}),
            True,
            id="fused-mup",
            marks=needs_mup,
        ),
        pytest.param(
            SHARDED.but(config={"use_mup": True, "mup_base_hidden_size": 16}, prepare=wrap_layer),
            False,
            id="stock-mup",
            marks=needs_mup,
        ),
        pytest.param(SHARDED.but(prepare=wrap_layer), False, id="adapter"),
        pytest.param(SHARDED.but(prepare=replace_forward), True, id="forward"),
        pytest.param(SHARDED.but(prepare=subclass_layer), False, id="subclass"),
        pytest.param(set_on_config("batch_invariant_mode", True), False, id="invariant"),
        pytest.param(SHARDED.but(model={"parallel_output": False}), RANKS == 1, id="gathered"),
    ],
)
def test_options_hold_on_either_path(setup, fused):
    run = Trainer(setup, ALL_OPTIONS, call=call_with_options).train()
    assert (run.logits_made == 0) == fused
    assert_same_training(run, Trainer(setup, None, call=call_unsharded_reference).train())


@pytest.mark.parametrize("prepare", [lambda chunk: None, wrap_layer], ids=["fused", "adapter"])
def test_evaluation_keeps_softcap_and_mask_but_no_regulariser(prepare):
    model = build_model(SHARDED.but(prepare=prepare)).eval()
    batch = without(real_labels(make_batch()), "loss_mask")
    inputs = without(batch, "labels", "loss_mask")
    stock_logits = model(**inputs, runtime_gather_output=True).transpose(0, 1)
    shaping = without(ALL_OPTIONS, "label_smoothing", "z_loss")
    expected = unsharded_losses(stock_logits, batch["labels"], **shaping).float()

    with watch(model):
        patch_model(model, **ALL_OPTIONS)
        torch.testing.assert_close(model(**batch), expected)
        logits = model(**inputs, runtime_gather_output=True).transpose(0, 1)
    torch.testing.assert_close(unsharded_losses(logits, batch["labels"]).float(), expected)


@pytest.mark.parametrize(
    ("prepare", "arguments"),
    [
        pytest.param(replace_loss, {}, id="own-loss"),
        pytest.param(
            lambda chunk: None,
            {"output_processor": process_output},
            id="output-processor",
            marks=needs_release(0, 18),
        ),
    ],
)
def test_a_regulariser_that_cannot_be_applied_is_refused(prepare, arguments):
    model = build_model(SHARDED.but(prepare=prepare))
    with watch(model), pytest.raises(RuntimeError, match="z_loss cannot be applied"):
        patch_model(model, z_loss=1e-4)(**make_batch(), **arguments)
