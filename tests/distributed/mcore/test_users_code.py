"""Adapters, hooks and subclasses as users write them, against the same code on a stock model."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.support.custom_heads import cap, extend, in_forward, read_logits
from tests.support.megatron_models import (
    MTP,
    RANKS,
    SHARDED,
    VOCABULARY,
    Setup,
    build_model,
    make_batch,
    needs_ranks,
    token_weights,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_same_training,
    assert_stock_because,
    watch,
)

# isort: split
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear, layers

import megatron_xent as mx
from megatron_xent.mcore import patch_model

pytestmark = [pytest.mark.usefixtures("megatron"), pytest.mark.filterwarnings("ignore:megatron_x")]


def is_last_rank():
    return dist.get_rank() == RANKS - 1


def plain_batch():
    return without(make_batch(), "loss_mask")


def with_gradients(model, losses):
    parameters, weights = list(model.parameters()), token_weights(losses)
    return losses, torch.autograd.grad(losses, parameters, weights, materialize_grads=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def assert_as_stock(setup, call=lambda model: model(**plain_batch()), **options):
    stock, model = build_model(setup), patch_model(build_model(setup), **options)
    for _ in range(2):
        assert_same(with_gradients(model, call(model)), with_gradients(stock, call(stock)))


def hook_reads(chunk):
    chunk.output_layer.register_forward_hook(read_logits)


def linear(config, inputs, outputs, **options):
    made = {"config": config, "init_method": lambda it: it.data.normal_(0, 0.1), "bias": False}
    return ColumnParallelLinear(inputs, outputs, **made, **options)


class LoRA(torch.nn.Module):
    """Megatron-Bridge's LoRALinear and ParallelLinearAdapter: both factors are Megatron's."""

    gather_output = False

    def __init__(self, layer):
        super().__init__()
        self.to_wrap = layer
        self.linear_in = linear(layer.config, layer.input_size, 4 * RANKS, gather_output=True)
        self.linear_out = linear(layer.config, 4 * RANKS, layer.output_size)

    def forward(self, input_, *args, **kwargs):
        logits, bias = self.to_wrap(input_, *args, **kwargs)
        return logits + self.linear_out(self.linear_in(input_)[0])[0], bias


class Wrapper(torch.nn.Module):
    gather_output = False

    def __init__(self, layer):
        super().__init__()
        self.to_wrap = layer

    def forward(self, *args, **kwargs):
        return self.to_wrap(*args, **kwargs)


def test_lora_made_of_megatron_s_layers_runs_as_stock():
    def prepare(chunk):
        chunk.output_layer = LoRA(chunk.output_layer)

    assert_as_stock(Setup(prepare=prepare))


def test_an_adapter_that_is_switched_on_later_runs_as_stock():
    class Switchable(LoRA):
        def forward(self, *args, **kwargs):
            return (super().forward if self.is_on else self.to_wrap)(*args, **kwargs)

    def prepare(chunk):
        chunk.output_layer = Switchable(chunk.output_layer)

    def call(model):
        losses = []
        for model.output_layer.is_on in (False, True):
            losses.append(model(**plain_batch()))
        return torch.stack(losses)

    assert_as_stock(SHARDED.but(prepare=prepare), call)


def test_a_layer_s_own_projection_before_the_product_is_fused():
    class Mixin(torch.nn.Module):
        def forward(self, input_, **arguments):
            return super().forward(torch.nn.functional.gelu(self.dense(input_)[0]), **arguments)

    def prepare(chunk):
        size = chunk.config.hidden_size
        chunk.output_layer.dense = linear(chunk.config, size, size, gather_output=True)
        extend(chunk.output_layer, Mixin)

    model = patch_model(build_model(SHARDED.but(prepare=prepare)))
    with watch(model) as run:
        model(**plain_batch())
    assert (run.logits_made, run.warnings) == (0, [])


@needs_ranks
def test_a_read_after_another_cause_has_made_the_call_stock():
    class Mixin(torch.nn.Module):
        def _postprocess(self, hidden_states, labels, **_):
            logits, _ = self.output_layer(hidden_states)
            whole, _ = self.output_layer(hidden_states[-1:], runtime_gather_output=True)
            return self.compute_language_model_loss(labels, logits.clamp(min=0)) + whole.mean()

    assert_as_stock(SHARDED.but(prepare=lambda chunk: extend(chunk, Mixin)))


@pytest.mark.parametrize("place", [hook_reads, in_forward(lambda logits: logits + 0)])
def test_the_second_run_draws_the_same_noise_before_the_decoder(place):
    class Mixin(torch.nn.Module):
        def forward(self, input_ids, **arguments):  # a masked-diffusion step
            is_hidden = torch.rand(input_ids.shape, device=input_ids.device) < 0.5
            return (
                super().forward(input_ids=input_ids.masked_fill(is_hidden, 0), **arguments)
                * is_hidden
            )

    def prepare(chunk):
        place(chunk)
        extend(chunk, Mixin)

    def call(model):
        torch.manual_seed(0)
        return model(**plain_batch())

    assert_as_stock(SHARDED.but(prepare=prepare), call)


@pytest.mark.parametrize("place", [hook_reads, in_forward(lambda logits: logits + 0)])
def test_the_second_run_keeps_a_loss_on_inner_hidden_states(place):
    class Mixin(torch.nn.Module):
        def forward(self, **arguments):
            self.states.clear()
            losses = super().forward(**arguments)
            return losses + sum(state.square().mean() for state in self.states)

    def prepare(chunk):
        states = chunk.states = []
        chunk.decoder.layers[0].register_forward_hook(lambda *it: states.append(it[2][0]))
        place(chunk)
        extend(chunk, Mixin)

    assert_as_stock(SHARDED.but(prepare=prepare))


def test_the_second_run_writes_to_the_caller_s_dict():
    class Mixin(torch.nn.Module):
        def forward(self, extras, labels, **arguments):
            logits = super().forward(**arguments)
            extras["penalty"] = logits.square().mean()
            return self.compute_language_model_loss(labels, logits.transpose(0, 1).contiguous())

    def call(model):
        extras = {}
        return model(extras, **plain_batch()) + sum(extras.values())

    assert_as_stock(SHARDED.but(prepare=lambda chunk: extend(chunk, Mixin)), call)


@pytest.mark.parametrize("reads", [False, True])
def test_a_first_call_inside_a_checkpoint_of_the_whole_model(reads):
    class Mixin(torch.nn.Module):
        def forward(self, input_, **arguments):
            logits, bias = super().forward(torch.nn.functional.gelu(input_), **arguments)
            kinds.append(type(logits))
            return logits.clamp(min=0) if reads else 3 * logits.tanh(), bias

    kinds, setup = [], SHARDED.but(prepare=lambda chunk: extend(chunk.output_layer, Mixin))
    assert_as_stock(setup, lambda model: checkpoint(model, use_reentrant=False, **plain_batch()))
    assert kinds.count(mx.LazyLogits) == (1 if reads else 5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("change", [cap, lambda logits: logits + 0], ids=["cap", "read"])
def test_a_checkpoint_around_the_loss_alone(change, reentrant):
    class Mixin(torch.nn.Module):
        def compute_language_model_loss(self, labels, logits):
            own = super().compute_language_model_loss
            return checkpoint(lambda it: own(labels, change(it)), logits, use_reentrant=reentrant)

    setup = SHARDED.but(prepare=lambda chunk: extend(chunk, Mixin))
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "Mixin.compute_language_model_loss")
    assert_same_training(run, Trainer(setup, None).train())


def test_metrics_of_evaluation_leave_training_fused():
    model, batch = patch_model(build_model()), plain_batch()
    model.output_layer.register_forward_hook(
        lambda *it: None if it[0].training else read_logits(*it)
    )
    with watch(model) as run:
        for is_training in (False, True, False, True):
            model.train(is_training)(**batch)
    assert (run.logits_made, len(run.warnings)) == (2, 1)


def test_a_hook_that_read_in_its_first_call_may_read_in_evaluation():
    def every_other_call(layer, inputs, output):
        if len(calls) % 2 == 0:
            read_logits(layer, inputs, output)
        calls.append(1)

    calls, model, batch = [], patch_model(build_model()), plain_batch()
    model.output_layer.register_forward_hook(every_other_call)
    expected = model(**batch)
    with torch.no_grad():
        for _ in range(2):
            assert_same(model.eval()(**batch), expected)


def test_two_models_that_share_a_layer_cap_once():
    model, draft, batch = build_model(), build_model(), plain_batch()
    expected = patch_model(model, softcap=3.0)(**batch)
    draft.output_layer = model.output_layer
    patch_model(draft, softcap=3.0)
    assert_same(model(**batch), expected)


def test_a_replaced_loss_method_may_take_other_arguments():
    def weighted(self, labels, logits, factor=1):
        return factor * inner(self, labels, logits)

    class Mixin(torch.nn.Module):
        def compute_language_model_loss(self, labels, logits):
            return super().compute_language_model_loss(labels, logits, factor=2)

    inner = LanguageModule.compute_language_model_loss
    with mock.patch.object(LanguageModule, "compute_language_model_loss", weighted):
        assert_as_stock(SHARDED.but(prepare=lambda chunk: extend(chunk, Mixin)))


def test_an_unpatched_model_may_have_an_argument_called_model():
    class Mixin(torch.nn.Module):
        def forward(self, model=None, **arguments):
            return super().forward(**arguments)

    other = build_model()
    extend(other, Mixin)
    patch_model(build_model())
    assert torch.equal(other(model="teacher", **plain_batch()), other(**plain_batch()))


def test_a_model_whose_class_refers_to_it_is_freed():
    def run():
        model = build_model()

        class Mixin(torch.nn.Module):
            def forward(self, *args, **kwargs):
                logits, bias = super().forward(*args, **kwargs)
                return logits / model.config.hidden_size, bias

        extend(model.output_layer, Mixin)
        patch_model(model)(**plain_batch())
        return weakref.ref(model)

    model = run()
    gc.collect()
    assert model() is None


def test_a_forward_that_materializes_before_it_reads_runs_once():
    class Mixin(torch.nn.Module):
        def forward(self, labels, **arguments):
            weight, logits = self.weights.pop(0), super().forward(**arguments)
            if isinstance(logits, mx.LazyLogits):
                logits = logits.materialize()
            logits = logits.clamp(min=0).transpose(0, 1).contiguous()
            return weight * self.compute_language_model_loss(labels, logits)

    def prepare(chunk):
        chunk.weights = [1.0, 2.0, 3.0]
        extend(chunk, Mixin)

    assert_as_stock(SHARDED.but(prepare=prepare))


def test_the_second_run_takes_no_second_item_from_the_model_s_queue():
    class Mixin(torch.nn.Module):
        def forward(self, **arguments):
            weight = self.weights.pop(0)
            return weight * super().forward(**arguments)

    def prepare(chunk):
        chunk.weights = [1.0, 2.0, 3.0]
        chunk.output_layer.register_forward_hook(read_logits)
        extend(chunk, Mixin)

    assert_as_stock(SHARDED.but(prepare=prepare))


def test_labels_do_not_make_a_lora_s_rank_the_width_of_a_head():
    model = build_model()
    layer, model.output_layer = model.output_layer, LoRA(model.output_layer)
    patch_model(model, softcap=0.01)(**plain_batch())
    model.output_layer = linear(model.config, layer.input_size, 8 * RANKS)
    assert model(**without(plain_batch(), "labels")).abs().max() > 0.01


def test_a_hook_on_the_wrapped_layer_that_comes_later():
    model, batch = patch_model(build_model()), plain_batch()
    model.output_layer = Wrapper(model.output_layer)
    expected = model(**batch)
    model.output_layer.to_wrap.register_forward_hook(read_logits)
    assert_same(model(**batch), expected)


def test_hidden_states_from_a_model_whose_post_process_is_switched_off():
    model, batch = patch_model(build_model(), softcap=3.0), plain_batch()
    model.post_process = False
    assert model(**batch).shape[-1] == model.config.hidden_size


def test_lazy_logits_leave_generation_with_inference_params_alone():
    model, inputs = build_model(Setup()).eval(), without(plain_batch(), "labels")
    patch_model(model, lazy_logits=True)
    with torch.no_grad():
        context = StaticInferenceContext(2, 64)
        logits = model(**inputs, inference_params=context, runtime_gather_output=True)
    assert type(logits) is torch.Tensor


def test_a_wrapped_head_that_was_widened():
    def prepare(chunk):
        chunk.output_layer = Wrapper(linear(chunk.config, chunk.config.hidden_size, 2 * VOCABULARY))

    batch = make_batch() | {"labels": make_batch(vocabulary=2 * VOCABULARY)["labels"]}
    assert_as_stock(SHARDED.but(prepare=prepare), lambda model: model(**batch))


@needs_ranks
def test_labels_that_only_the_first_rank_is_given():
    class Mixin(torch.nn.Module):
        def forward(self, input_ids, labels, **arguments):
            labels = torch.empty_like(input_ids) if labels is None else labels
            dist.broadcast(labels, 0)
            return super().forward(input_ids, labels=labels, **arguments)

    batch = plain_batch() | ({"labels": None} if dist.get_rank() else {})
    assert_as_stock(SHARDED.but(prepare=lambda it: extend(it, Mixin)), lambda it: it(**batch))


@needs_ranks
def test_a_profiler_wraps_the_product_on_one_rank():
    name = "linear_with_grad_accumulation_and_async_allreduce"
    product = getattr(layers, name)

    def timed(*args, **kwargs):
        return product(*args, **kwargs)

    timed.warned = True
    with mock.patch.object(layers, name, timed if is_last_rank() else product):
        assert_as_stock(SHARDED)


@needs_ranks
def test_one_rank_takes_the_argmax_of_mtp_s_heads():
    class Mixin(torch.nn.Module):
        def compute_language_model_loss(self, labels, logits):
            losses = super().compute_language_model_loss(labels, logits)
            if is_last_rank():
                self.likeliest = logits.argmax(-1)
            return losses

    assert_as_stock(SHARDED.but(config=MTP, prepare=lambda chunk: extend(chunk, Mixin)))
