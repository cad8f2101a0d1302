"""A Megatron head beside tensors that kernels can't read, and weights that have since changed."""

import dataclasses

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import megatron_xent as mx
from tests.support.custom_heads import add_bias
from tests.support.megatron_calls import inputs_of
from tests.support.megatron_models import SHARDED, VOCABULARY, build_model, make_batch
from tests.support.megatron_training import (
    Trainer,
    assert_same_training,
    assert_stock_because,
    watch,
)
from tests.support.subclasses import Int8

# isort: split
from megatron.core.models.gpt import GPTModel

from megatron_xent.mcore import FusedOutputLayer, model_logits, patch_model

pytestmark = pytest.mark.usefixtures("megatron")


def quantise(chunk):
    layer = chunk.output_layer
    layer.weight = torch.nn.Parameter(Int8.of(layer.weight), requires_grad=False)


def test_a_quantised_weight_stays_stock():
    setup = SHARDED.but(prepare=quantise)
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "can't read its weight (Int8")
    assert_same_training(run, Trainer(setup, None).train())


def test_it_gives_dense_logits():
    model, batch = build_model(SHARDED.but(prepare=quantise)), make_batch()
    with watch(model) as run:
        logits = model_logits(model, **inputs_of(batch))
    assert isinstance(logits, mx.DenseLogits) and len(run.warnings) == 1
    losses = mx.cross_entropy(logits, batch["labels"].T, reduction="none")
    torch.testing.assert_close(losses.T, model(**batch))


def test_the_fused_layer_takes_it_on_the_stock_path():
    model, labels = build_model(), make_batch()["labels"]
    config, weight = model.config, Int8.of(model.output_layer.weight)
    layer = FusedOutputLayer(
        config.hidden_size, VOCABULARY, config=config, init_method=config.init_method, bias=False
    )
    hidden = torch.ones(*labels.T.shape, config.hidden_size, device=labels.device)
    with pytest.warns(Warning, match="stays stock: .*Int8"):
        losses = layer(hidden, weight, labels=labels)
    torch.testing.assert_close(losses, layer(hidden, weight.dequantize(), labels=labels))


def test_labels_and_a_mask_that_are_still_on_their_way():
    model, batch = patch_model(build_model()), make_batch()
    pending = {name: AsyncCollectiveTensor(batch[name]) for name in ("labels", "loss_mask")}
    assert torch.equal(model(**batch | pending), model(**batch))


def test_a_weight_that_is_offloaded():
    model = patch_model(build_model())
    model.output_layer.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="^megatron_xent: the storage of weight has been freed"):
        model(**make_batch())


def test_a_model_may_give_its_lazy_logits_as_values_to_a_public_loss():
    class OwnLoss(GPTModel):
        def compute_language_model_loss(self, labels, logits):
            dense = mx.DenseLogits(logits, group=self.pg_collection.tp)
            return mx.cross_entropy(dense, labels.T, reduction="none").T

    setup = SHARDED.but(prepare=lambda chunk: setattr(chunk, "__class__", OwnLoss))
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "OwnLoss")
    assert_same_training(run, Trainer(setup, None).train())


def as_student(logits, other):
    return mx.distillation_loss(logits, other).loss


def as_teacher(logits, other):
    return mx.distillation_loss(other, logits).loss


def with_another_budget(logits, other):
    logits = dataclasses.replace(logits, memory_budget=1 << 28)
    return mx.token_stats(logits, other.hidden.new_zeros(other.shape[:-1]).long()).log_prob


@pytest.mark.parametrize("loss", [as_student, as_teacher, with_another_budget])
@pytest.mark.parametrize("field", ["weight", "bias"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_overwritten_weight_is_an_error(loss, field, mode):
    model = build_model(SHARDED.but(prepare=add_bias))
    with mode():
        logits = model_logits(model, **inputs_of(make_batch()))
    own = mx.LinearLogits(logits.hidden.detach() * 2, logits.weight, group=logits.group)
    with mode():
        loss(logits, own)
    with torch.no_grad():
        getattr(model.output_layer, field).mul_(2)
    with mode(), pytest.raises(RuntimeError, match=f"^megatron_xent: the {field} of .*overwritten"):
        loss(logits, own)


def test_under_compile_too_and_in_one_graph():
    model, inputs = build_model(), inputs_of(make_batch())
    torch.compiler.reset()

    def loss(student, teacher):
        return as_student(student, dataclasses.replace(teacher, memory_budget=1 << 28))

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        with torch.no_grad():
            teacher = model_logits(model, **inputs)
            student = mx.LinearLogits(teacher.hidden * 2, teacher.weight, group=teacher.group)
        with torch.compiler.set_stance(stance):
            assert compiled(student, teacher) == loss(student, teacher)
            model.load_state_dict(build_model(seed=1).state_dict())
            with pytest.raises(RuntimeError, match="the weight of `teacher` has been overwritten"):
                compiled(student, teacher)


@torch.no_grad()
def test_a_copy_of_the_weight_and_a_users_own_logits_outlive_an_update():
    model, labels = build_model(), make_batch()["labels"].T
    logits = model_logits(model, **inputs_of(make_batch()))
    before = mx.cross_entropy(logits, labels)
    kept = dataclasses.replace(logits, weight=logits.weight.clone())
    own = mx.LinearLogits(logits.hidden, logits.weight, group=logits.group)
    logits.weight.mul_(2)
    assert mx.cross_entropy(kept, labels) == before
    doubled = dataclasses.replace(kept, weight=2 * kept.weight)
    assert mx.cross_entropy(own, labels) == mx.cross_entropy(doubled, labels) != before


@torch.inference_mode()
def test_a_model_of_inference_tensors_has_no_counter():
    model, batch = build_model(), make_batch()
    assert model.output_layer.weight.is_inference()
    logits = model_logits(model, **inputs_of(batch))
    losses = mx.cross_entropy(logits, batch["labels"].T, reduction="none")
    torch.testing.assert_close(losses.T, model(**batch))


def test_a_16_bit_temperature_is_not_rounded_by_the_models_own_scale():
    class Scaling(GPTModel):
        def forward(self, **arguments):
            return super().forward(**arguments) * 0.3

    model, batch = build_model(), make_batch()
    model.__class__, labels = Scaling, batch["labels"].T
    temperature = torch.full((1, labels.shape[1]), 0.75, device=labels.device).bfloat16()
    log_probs = [
        mx.token_stats(model_logits(model, **inputs_of(batch), temperature=it), labels).log_prob
        for it in (temperature, 0.75)
    ]
    assert torch.equal(*log_probs)
