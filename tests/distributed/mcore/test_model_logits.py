"""model_logits against plain torch on a stock model's gathered logits."""

import pytest
import torch

import megatron_xent as mx
from tests.support.custom_heads import add_bias, wrap_layer
from tests.support.megatron_calls import inputs_of
from tests.support.megatron_models import (
    MTP,
    MUP,
    OVERLAPPED,
    PIPELINED,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    WITH_TE,
    Setup,
    build_model,
    case,
    make_batch,
    needs_mup,
    needs_ranks,
    needs_release,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    watch,
)
from tests.support.policy_losses import (
    policy_loss_fused,
    policy_loss_stock,
    stock_log_probs,
)

# isort: split
from megatron.core.models.gpt import GPTModel

from megatron_xent.mcore import model_logits, patch_model
from megatron_xent.mcore._head import HEAD

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.mark.parametrize(
    "setup",
    [
        case("sp-tied", SEQUENCE_PARALLEL.but(tied=True)),
        case("bf16", SHARDED.but(dtype=torch.bfloat16)),
        case("pp", PIPELINED.but(tied=True), needs_ranks),
        case("pp-interleaved", PIPELINED.but(vp=2), needs_ranks),
        case(
            "packed",
            SEQUENCE_PARALLEL.but(packed=True, dtype=torch.bfloat16 if WITH_TE else torch.float32),
        ),
        case("overlap-param-gather", Setup(ddp=OVERLAPPED, steps=4)),
        case("bias", SHARDED.but(prepare=add_bias)),
        case("mup", SHARDED.but(config=MUP), needs_mup),
        case("mtp", SHARDED.but(config=MTP), needs_release(0, 19)),
        case("mamba", SHARDED.but(kind="mamba")),
    ],
)
def test_policy_gradient(setup):
    stock = Trainer(setup, None, call=policy_loss_stock).train()
    trainer = Trainer(setup, None, call=policy_loss_fused)
    assert_same_training(trainer.train(), stock, setup.dtype)
    assert_fused(trainer.run, stock)
    if stock.has_head:
        assert HEAD not in vars(trainer.chunks[-1])


def test_the_weights_gradient_goes_into_main_grad():
    (model,) = Trainer(SHARDED, None).models
    logits = model_logits(model, **inputs_of(make_batch()))
    assert isinstance(logits, mx.LinearLogits) and logits.accumulate_into_main_grad


def test_labels_feed_the_mtp_heads_and_no_other():
    def own_loss(model, batch):
        def losses(logits):
            return (
                mx.cross_entropy(logits, batch["labels"].T, reduction="none").T * batch["loss_mask"]
            )

        return model_logits(model, **batch), losses

    setup = SEQUENCE_PARALLEL.but(config=MTP)
    stock, run = Trainer(setup, None).train(), Trainer(setup, {}, call=own_loss).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)


def test_a_head_that_cannot_be_fused_gives_dense_logits():
    setup = SEQUENCE_PARALLEL.but(prepare=wrap_layer)
    run = Trainer(setup, None, call=policy_loss_fused).train()
    assert_stock_because(run, "Adapter")
    assert_same_training(run, Trainer(setup, None, call=policy_loss_stock).train())


@pytest.mark.parametrize("prepare", [lambda chunk: None, wrap_layer], ids=["fused", "adapter"])
def test_takes_the_patchs_options_and_a_temperature_for_each_token(prepare):
    model, batch = build_model(SHARDED.but(prepare=prepare)), make_batch(vocabulary=VOCABULARY - 9)
    temperature = 0.5 + batch["position_ids"] / 16
    logits = model(**inputs_of(batch), runtime_gather_output=True)[..., :-9].double()
    log_probs = (3 * torch.tanh(logits / 3) / temperature[..., None]).log_softmax(-1)
    expected = log_probs.gather(-1, batch["labels"][..., None])[..., 0]

    with watch(model):
        patch_model(model, softcap=3.0, vocab_size=VOCABULARY - 9)
        logits = model_logits(model, **inputs_of(batch), temperature=temperature.T)
    torch.testing.assert_close(
        mx.token_stats(logits, batch["labels"].T).log_prob.T, expected.float()
    )


def test_distils_one_model_into_another():
    width = 48 * SHARDED.tp
    teacher = build_model(SEQUENCE_PARALLEL.but(config={"hidden_size": width}), seed=1).eval()

    def stock_loss(model, batch):
        with torch.no_grad():
            target = stock_log_probs(teacher(**inputs_of(batch)), 2.0)

        def losses(logits):
            return (target.exp() * (target - stock_log_probs(logits, 2.0))).sum(-1).float()

        return model(**inputs_of(batch)), losses

    def fused_loss(model, batch):
        with torch.no_grad():
            target = model_logits(teacher, **inputs_of(batch), temperature=2.0)

        def losses(logits):
            return mx.distillation_loss(logits, target, reduction="none").loss.T

        return model_logits(model, **inputs_of(batch), temperature=2.0), losses

    stock = Trainer(SEQUENCE_PARALLEL, None, call=stock_loss).train()
    fused = Trainer(SEQUENCE_PARALLEL, None, call=fused_loss).train()
    assert_fused(fused, stock)
    assert_same_training(fused, stock)
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_a_wrapper_may_cap_and_slice_them():
    class Capping(torch.nn.ModuleList):
        def forward(self, **arguments):
            return 3 * (self[0](**arguments)[:, 1:] / 3).tanh()

    model, batch = Capping([build_model(SEQUENCE_PARALLEL)]), make_batch()
    labels = batch["labels"][:, 1:]
    expected = stock_log_probs(model(**inputs_of(batch)), 1).gather(-1, labels[..., None])[..., 0]
    logits = model_logits(model, **inputs_of(batch))
    assert isinstance(logits, mx.LinearLogits)
    torch.testing.assert_close(mx.token_stats(logits, labels.T).log_prob.T, expected.float())


def test_what_it_cannot_describe_is_refused():
    class Shifting(torch.nn.ModuleList):
        def forward(self, **arguments):
            return self[0](**arguments) + 1

    class Halving(GPTModel):
        def forward(self, **arguments):
            return super().forward(**arguments) / 2

    class Averaging(GPTModel):
        def forward(self, **arguments):
            return super().forward(**arguments).mean(1)

    model, inputs = build_model(), inputs_of(make_batch())
    with pytest.raises(TypeError, match="one pipeline chunk"):
        model_logits([model], **inputs)
    with pytest.raises(ValueError, match="output_processor"):
        model_logits(model, **inputs, output_processor=print)
    with pytest.raises(ValueError, match="temperature.*-2"):
        model_logits(model, **inputs, temperature=-2)
    with pytest.raises(RuntimeError, match="`add` needs the values"):
        model_logits(Shifting([model]), **inputs)
    model.__class__ = Halving
    with pytest.raises(RuntimeError, match="changes its loss"):
        model_logits(model, **make_batch())
    model.__class__ = Averaging
    with watch(model), pytest.raises(RuntimeError, match="other than its logits"):
        model_logits(model, **inputs)
