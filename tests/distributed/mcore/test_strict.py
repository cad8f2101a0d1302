"""With `strict`, what would warn fails the first step."""

import pytest
import torch

from tests.support.custom_heads import (
    call_with_processor,
    hook_layer,
    in_loss_method,
    set_on_config,
    subclass_layer,
    wrap_layer,
)
from tests.support.megatron_layers import make_layer, random_inputs
from tests.support.megatron_models import (
    PIPELINED,
    SEQUENCE_PARALLEL,
    SHARDED,
    build_model,
    make_batch,
    make_config,
    needs_ranks,
    needs_release,
    use_layout,
    without,
)
from tests.support.megatron_training import Trainer, assert_fused, assert_same_training, watch

# isort: split
from megatron.core.models.common.language_module.language_module import LanguageModule

from megatron_xent.mcore import model_logits, patch_model

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.mark.parametrize("setup", [SEQUENCE_PARALLEL, pytest.param(PIPELINED, marks=needs_ranks)])
def test_a_head_that_fuses_trains_as_ever(setup):
    stock, run = (Trainer(setup, options).train() for options in (None, {"strict": True}))
    assert_fused(run, stock)
    assert_same_training(run, stock)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (SEQUENCE_PARALLEL.but(prepare=wrap_layer), "Adapter.forward"),
        (SEQUENCE_PARALLEL.but(prepare=subclass_layer), "Rectifying.forward"),
        (SHARDED.but(prepare=hook_layer), "shift_logits"),
        (SHARDED.but(prepare=in_loss_method(torch.relu)), "compute_language_model_loss"),
        (set_on_config("batch_invariant_mode", True), "batch_invariant_mode"),
        pytest.param(SHARDED.but(model={"parallel_output": False}), "gathered", marks=needs_ranks),
    ],
    ids=["adapter", "subclass", "hook", "loss", "option", "gathered"],
)
def test_every_step_fails_on_every_rank_before_any_logits(setup, cause):
    trainer = Trainer(setup, {"strict": True})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"would stay stock.*{cause}"):
            trainer.step()
    assert (trainer.run.logits_made, trainer.run.warnings) == (0, [])
    assert not any(weight.main_grad.any() for weight in trainer.chunks[0].parameters())


@needs_release(0, 21)
def test_an_output_processor_fails_before_mtp_runs_its_backward():
    setup = SHARDED.but(config={"mtp_num_layers": 1, "mtp_loss_early_backward": True})
    trainer = Trainer(setup, {"strict": True}, call=call_with_processor)
    with pytest.raises(RuntimeError, match="would stay stock.*output_processor"):
        trainer.step()
    assert not any(weight.main_grad.any() for weight in trainer.chunks[0].parameters())


def test_logits_are_for_inference_and_not_for_training():
    model, inputs = patch_model(build_model(), strict=True), without(make_batch(), "labels")
    with torch.no_grad():
        assert type(model(**inputs)) is torch.Tensor
    with pytest.raises(RuntimeError, match="without `labels`"):
        model(**inputs)


def test_model_logits_are_never_dense():
    model = patch_model(build_model(SHARDED.but(prepare=wrap_layer)), strict=True)
    with watch(model), pytest.raises(RuntimeError, match="would stay stock.*Adapter"):
        model_logits(model, **without(make_batch(), "labels"))


def test_the_layer_on_its_own():
    hidden, weight, _, labels = random_inputs()
    layer = make_layer(weight, strict=True)
    layer.config.batch_invariant_mode = True
    with pytest.raises(RuntimeError, match="would stay stock.*batch_invariant_mode"):
        layer(hidden, labels=labels)


def test_another_kind_of_model_is_refused_at_once():
    class Bert(LanguageModule):
        pass

    use_layout(SHARDED)
    with pytest.raises(RuntimeError, match="would stay stock.*Bert"):
        patch_model(Bert(make_config(SHARDED)), strict=True)
