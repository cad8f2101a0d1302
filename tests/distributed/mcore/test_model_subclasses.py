"""Models that go their own way from the decoder to the loss."""

import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.custom_heads import (
    cap,
    extend,
    hook_layer,
    in_forward,
    in_layer,
    in_loss_method,
    loss_in_forward,
    read_logits,
    take_address,
)
from tests.support.megatron_models import (
    MTP,
    SHARDED,
    VOCABULARY,
    build_model,
    make_batch,
    needs_release,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    watch,
)

# isort: split
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

from megatron_xent.mcore import FusedOutputLayer, patch_model

pytestmark = pytest.mark.usefixtures("megatron")


def unmasked_batch(**options):
    return without(make_batch(**options), "loss_mask")


def check_stock(setup, cause):
    run = Trainer(setup, {}).train()
    assert_stock_because(run, cause)
    assert_same_training(run, Trainer(setup, None).train(), setup.dtype)
    return run


def with_head(head):
    """A `forward` that never reaches Megatron's `_postprocess`."""

    class Mixin(torch.nn.Module):
        def forward(self, input_ids, position_ids, attention_mask, labels=None, loss_mask=None):
            hidden = self.decoder(self.embedding(input_ids, position_ids), attention_mask)
            return head(self, hidden, labels)

    return lambda chunk: extend(chunk, Mixin)


def plain_head(model, hidden, labels):
    logits, _ = model.output_layer(hidden)
    return logits if labels is None else model.compute_language_model_loss(labels, logits)


def use_fused_layer(model, **options):
    old, config = model.output_layer, model.config
    model.output_layer = FusedOutputLayer(
        *(old.input_size, old.output_size),
        **dict(config=config, init_method=config.init_method, bias=False, **options),
    )
    model.output_layer.weight = old.weight
    return model


@pytest.mark.parametrize("config", [{}, MTP], ids=["plain", "mtp"])
def test_a_penalty_on_the_largest_logit_keeps_its_gradient(config):
    class Mixin(torch.nn.Module):
        def compute_language_model_loss(self, labels, logits):
            losses = super().compute_language_model_loss(labels.clamp(min=0), logits)
            return losses + 0.1 * logits.max(-1).values.t().float().square()

    # In bf16, since stock's loss overwrites fp32 logits.
    setup = SHARDED.but(config=config, dtype=torch.bfloat16)
    check_stock(setup.but(prepare=lambda chunk: extend(chunk, Mixin)), "`max`")


def test_a_mixin_that_comes_after_patching_is_fused_and_never_capped_twice():
    stock = Trainer(SHARDED.but(prepare=in_forward(cap)), None).train()
    run = Trainer(SHARDED.but(prepare=lambda it: in_forward(cap)(patch_model(it))), None).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)

    model = patch_model(build_model(), softcap=3.0)
    in_forward(cap)(model)
    with pytest.raises(ValueError, match="Mixin.forward .* caps the logits"):
        model(**make_batch())


def test_a_forward_assigned_to_the_model_is_never_capped_twice():
    model = build_model()
    forward = model.forward
    model.forward = lambda **arguments: cap(forward(**arguments))
    with pytest.raises(ValueError, match="caps the logits"):
        patch_model(model, softcap=3.0)(**without(make_batch(), "labels"))


def test_a_cap_in_an_assigned_method_does_not_revive_the_padding():
    def capped_head(model, hidden_states, labels, **_):
        return model.compute_language_model_loss(labels, cap(model.output_layer(hidden_states)[0]))

    model, real = build_model(), VOCABULARY - 300
    model._postprocess = types.MethodType(capped_head, model)
    batch = unmasked_batch(vocabulary=real)
    fused = patch_model(model, vocab_size=real)(**batch)
    model.output_layer.register_forward_hook(read_logits)
    with pytest.warns(UserWarning, match="the hook read_logits"):
        torch.testing.assert_close(model(**batch), fused)


def test_a_learnt_temperature_gets_a_finite_gradient_beside_the_padding():
    temperature, real = torch.tensor(0.7).cuda().requires_grad_(), VOCABULARY - 300
    model = build_model(SHARDED.but(prepare=in_forward(lambda logits: logits / temperature)))
    with watch(model):
        patch_model(model, vocab_size=real)(**unmasked_batch(vocabulary=real)).sum().backward()
    assert temperature.grad.isfinite()


@needs_release(0, 17)  # before that, stock MTP cannot run without labels
def test_mtps_heads_do_not_hide_that_the_main_loss_lacks_a_regulariser():
    model = build_model(SHARDED.but(config=MTP, prepare=loss_in_forward))
    with watch(model), pytest.raises(RuntimeError, match="z_loss cannot be applied"):
        patch_model(model, z_loss=0.1)(**make_batch())


@pytest.mark.parametrize(
    ("obstruct", "omitted", "cause"),
    [(hook_layer, (), "shift_logits"), (id, ("labels",), "without `labels`")],
)
def test_strict_holds_in_a_forward_with_a_head_of_its_own(obstruct, omitted, cause):
    model = patch_model(build_model(SHARDED.but(prepare=with_head(plain_head))), strict=True)
    model(**make_batch())
    obstruct(model)
    with pytest.raises(RuntimeError, match=f"strict.*{cause}"):
        model(**without(make_batch(), *omitted))


def test_a_fused_layer_that_is_given_labels_applies_the_models_options():
    head = with_head(lambda model, hidden, labels: model.output_layer(hidden, labels=labels))
    setup, batch = SHARDED.but(prepare=head), make_batch()
    expected = use_fused_layer(build_model(setup), z_loss=0.1)(**batch)
    model = patch_model(use_fused_layer(build_model(setup)), z_loss=0.1, strict=True)
    assert torch.equal(model(**batch), expected)


def test_a_fused_layer_that_comes_after_patching_keeps_its_options():
    expected = build_model(SHARDED.but(prepare=in_layer(cap)))(**unmasked_batch())
    model = use_fused_layer(patch_model(build_model()), softcap=3.0)
    torch.testing.assert_close(model(**unmasked_batch()), expected)


def test_megatrons_loss_takes_batch_first_logits():
    class Mixin(torch.nn.Module):
        def forward(self, labels, loss_mask, **arguments):
            return vocab_parallel_cross_entropy(super().forward(**arguments).float(), labels)

    setup = SHARDED.but(steps=2, prepare=lambda chunk: extend(chunk, Mixin))
    assert check_stock(setup, "Mixin.forward").logits_made <= 5  # the first of 4 calls twice


def test_a_checkpoint_around_layer_and_loss_stays_stock():
    def head(model, hidden, labels):
        return checkpoint(plain_head, model, hidden, labels, use_reentrant=False)

    check_stock(SHARDED.but(prepare=with_head(head)), "Mixin.forward checkpoints")


def test_the_models_loss_method_may_hand_the_logits_to_compiled_code():
    setup = SHARDED.but(prepare=in_loss_method(take_address))
    check_stock(setup, "Mixin.compute_language_model_loss hands the logits to compiled code")


def test_labels_by_keyword_only_are_not_looked_for_by_position():
    class Mixin(torch.nn.Module):
        def forward(self, *arguments, labels=None):
            return super().forward(*arguments, labels=labels)

    model, batch = build_model().eval(), make_batch()
    extend(model, Mixin)
    arguments = batch["input_ids"], batch["position_ids"], None
    expected = model(*arguments)
    with watch(model) as run:
        assert torch.equal(patch_model(model, z_loss=0.1)(*arguments), expected)
    assert run.warnings == []
