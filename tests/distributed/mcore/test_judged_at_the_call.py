"""A model is judged as it is at the call, and the ranks of its group always take the same path."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.custom_heads import (
    Halve,
    cap,
    extend,
    in_forward,
    in_layer,
    in_loss_method,
    read_logits,
)
from tests.support.megatron_models import (
    MTP,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    Setup,
    build_model,
    make_batch,
    needs_ranks,
    needs_release,
    token_weights,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    is_fused,
    watch,
)

# isort: split
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy

import megatron_xent as mx
from megatron_xent.mcore import patch_model

pytestmark = pytest.mark.usefixtures("megatron")

LAYOUTS = pytest.mark.parametrize("setup", [SHARDED, SEQUENCE_PARALLEL], ids=["tp", "sp"])
PLACES = pytest.mark.parametrize("place", [in_layer, in_forward, in_loss_method])


def is_last_rank():
    return dist.get_rank() == RANKS - 1


def losses_and_gradients(model, batch=None):
    losses = model(**(batch or without(make_batch(), "loss_mask")))
    return losses, torch.autograd.grad(losses, list(model.parameters()), token_weights(losses))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@LAYOUTS
@PLACES
@pytest.mark.parametrize("read", [torch.relu, Halve.apply], ids=["operator", "function"])
def test_a_read_that_first_comes_later_is_an_error_on_every_rank(setup, place, read):
    reads = []
    change = lambda logits: read(logits) if reads and is_last_rank() else logits  # noqa: E731
    trainer = Trainer(setup.but(prepare=place(change)), {})
    (model,), batch = trainer.models, make_batch()
    expected = model(**batch)
    reads.append(True)
    with pytest.raises(RuntimeError, match="Mixin.* needs the logits for .*its first call"):
        model(**batch)
    assert not any(parameter.main_grad.any() for parameter in model.parameters())
    reads.clear()
    assert torch.equal(model(**batch), expected)


@needs_ranks
@LAYOUTS
@pytest.mark.parametrize("late", [False, True], ids=["first-call", "later-call"])
@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_a_hook_on_one_rank_keeps_all_stock_with_one_warning(setup, late, kind):
    setup = setup.but(dtype=torch.bfloat16, prepare=torch.nn.Module.bfloat16)
    model, expected = patch_model(build_model(setup)), losses_and_gradients(build_model(setup))
    layer = model.output_layer
    with watch(model) as run:
        if late:
            losses_and_gradients(model)
        if is_last_rank() and kind == "forward":
            layer.register_forward_hook(read_logits)
        elif is_last_rank():
            layer.register_full_backward_pre_hook(lambda *_: None)
        for _ in range(2):
            torch.testing.assert_close(losses_and_gradients(model), expected, atol=0, rtol=0)
    (warning,) = run.warnings
    assert "hook" in warning and run.logits_made == 2


@needs_ranks
def test_a_pre_hook_on_one_rank_may_change_its_labels():
    model, batch = patch_model(build_model()), without(make_batch(), "loss_mask")
    expected, given = model(**batch), batch["labels"].clone()
    if is_last_rank():
        given.zero_()
        model.register_forward_pre_hook(
            lambda *_: given.data.copy_(batch["labels"]) is None or None
        )
    assert torch.equal(model(**batch | {"labels": given}), expected)


def test_a_hook_that_is_removed_leaves_the_head_fused_again():
    model, batch = patch_model(build_model()), make_batch()
    with watch(model) as run:
        with model.output_layer.register_forward_hook(read_logits):
            model(**batch)
        model(**batch)
    assert run.logits_made == len(run.warnings) == 1


def test_a_hook_that_saves_the_logits_gets_each_call_s_once():
    def saved_by(model):
        saved = []
        model.output_layer.register_forward_hook(
            lambda *it: saved.append(it[2][0].detach().clone())
        )
        with watch(model):
            for seed in range(2):
                model(**make_batch(seed))
        return torch.stack(saved)

    setup = SEQUENCE_PARALLEL
    assert_same(saved_by(patch_model(build_model(setup))), saved_by(build_model(setup)))


def test_a_model_that_hides_the_error_of_a_read_still_runs_as_stock():
    def change(logits):
        try:
            return logits.clamp(min=0)
        except RuntimeError:
            return logits

    setup = SHARDED.but(prepare=in_layer(change))
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "clamp")
    assert_same_training(run, Trainer(setup, None).train())


@PLACES
@pytest.mark.parametrize("kind", ["gpt", "mamba"])
def test_the_second_run_repeats_no_dropout_and_no_write(place, kind):
    class Writing(torch.nn.Module):
        def forward(self, input_, **arguments):
            input_.data.mul_(0.5)
            return super().forward(torch.nn.functional.dropout(input_, 0.2), **arguments)

    def prepare(chunk):
        extend(chunk.output_layer, Writing)
        place(lambda logits: logits.clamp(min=0))(chunk)
        first, forward = chunk.decoder.layers[0], chunk.decoder.layers[0].forward
        first.forward = lambda *args, **kwargs: runs.append(1) or forward(*args, **kwargs)

    runs, dropout = [], {"hidden_dropout": 0.2, "attention_dropout": 0.2}
    setup = SHARDED.but(kind=kind, config=dropout, prepare=prepare)
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "clamp")
    assert len(runs) == 2  # the micro-batches
    assert_same_training(run, Trainer(setup, None).train())


@pytest.mark.parametrize(
    "config",
    [MTP, pytest.param(MTP | {"mtp_loss_early_backward": True}, marks=needs_release(0, 21))],
)
def test_nor_does_it_train_or_log_mtp_s_heads_twice(config):
    def prepare(chunk):
        loss = chunk.compute_language_model_loss

        def reading_the_main_head(labels, logits):
            calls.append(1)
            is_main = len(calls) % (1 + config["mtp_num_layers"]) == 0
            return loss(labels, logits.clamp(min=0) if is_main else logits)

        chunk.compute_language_model_loss = reading_the_main_head

    calls, setup = [], SEQUENCE_PARALLEL.but(config=config, prepare=prepare)
    run = Trainer(setup, {}).train()
    assert_stock_because(run, "clamp")
    assert_same_training(run, Trainer(setup, None).train())


def overwriting(operand, through_data, is_on):
    class Mixin(torch.nn.Module):
        def _postprocess(self, hidden_states, labels, **_):
            hidden = hidden_states * 1
            logits, _ = self.output_layer(hidden)
            target = hidden if operand == "hidden" else self.output_layer.weight
            if is_on():
                (target.data if through_data else target.detach()).mul_(2)
            return self.compute_language_model_loss(labels, logits)

    return lambda chunk: extend(chunk, Mixin)


@pytest.mark.parametrize("operand", ["hidden", "weight"])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_between_the_layer_and_the_loss(operand, through_data):
    writes, batch = [True], without(make_batch(), "loss_mask")
    model = build_model(SHARDED.but(prepare=overwriting(operand, through_data, lambda: writes)))
    with pytest.raises(RuntimeError, match=f"the {operand} .* has been overwritten"):
        patch_model(model)(**batch)
    writes.clear()
    model(**batch)
    writes.extend([True] * is_last_rank())
    with pytest.raises(RuntimeError, match=f"the {operand} .* has been overwritten"):
        model(**batch)


def test_a_hook_on_the_weight_runs_once_beside_an_autograd_function():
    seen, setup = [], SHARDED.but(prepare=in_layer(Halve.apply))
    models = build_model(setup), patch_model(build_model(setup))
    for model in models:
        model.output_layer.weight.register_hook(
            lambda gradient: seen.append(gradient) or 2 * gradient
        )
        with watch(model):
            model(**make_batch()).sum().backward()
    assert len(seen) == 2
    assert torch.equal(*(model.output_layer.weight.grad for model in models))


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_a_shallow_copy_runs_its_own_layer(entry):
    stock, other, batch = build_model(), build_model(seed=1), without(make_batch(), "loss_mask")
    model = patch_model(build_model())
    twin = copy.copy(model)
    twin._modules = model._modules | {"output_layer": other.output_layer}
    expected = stock(**batch)
    stock.output_layer = build_model(seed=1).output_layer
    with watch(model) as run:
        results = [getattr(it, entry)(**batch) for it in (twin, model, twin)]
    assert_same(results, [stock(**batch), expected, stock(**batch)])
    assert (run.logits_made, run.warnings) == (0, [])


def test_two_threads_in_their_own_layers_at_once_are_both_fused():
    barrier, kinds, batch = threading.Barrier(2, timeout=60), [], make_batch()

    class Meeting(torch.nn.Module):
        def forward(self, *args, **kwargs):
            barrier.wait()
            output = super().forward(*args, **kwargs)
            kinds.append(type(output[0]))
            barrier.wait()
            return output

    def run(model):
        with torch.cuda.device_of(batch["labels"]):
            return model(**batch)

    models = [build_model(Setup(), seed) for seed in range(2)]
    expected = [model(**batch) for model in models]
    for model in models:
        extend(patch_model(model).output_layer, Meeting)
    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(run, models)), expected)
    assert kinds == [mx.LazyLogits] * 2
    assert torch.equal(build_model(Setup(), 0)(**batch), expected[0])


@pytest.mark.parametrize("late", [False, True], ids=["first-call", "later-call"])
@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_replaced_helper_of_megatron_s_loss_is_tried(late, factor):
    kernels = vocab_parallel_cross_entropy.__globals__["VocabParallelCrossEntropy"]
    stock, model = kernels.calculate_logits_max, patch_model(build_model())

    def scaled(logits):
        return stock(logits * factor)

    with watch(model) as run:
        if late:
            losses_and_gradients(model)
        with mock.patch.object(kernels, "calculate_logits_max", staticmethod(scaled)):
            results = [losses_and_gradients(model) for _ in range(2)]
            fused = run.logits_made == 0
            expected = losses_and_gradients(build_model())
    assert_same(results, [expected] * 2)
    assert fused == (factor == 1) and len(run.warnings) == (factor != 1)
    assert all(
        "scaled in place of VocabParallelCrossEntropy.calculate" in it for it in run.warnings
    )


@pytest.mark.parametrize("late", [False, True], ids=["before-patching", "after-patching"])
def test_a_method_that_is_wrapped_on_the_class_is_fused(late):
    stock, trainer = Trainer(SHARDED, None).train(), Trainer(SHARDED, {}) if late else None
    inner = GPTModel._postprocess
    with mock.patch.object(GPTModel, "_postprocess", lambda *args, **kw: inner(*args, **kw)):
        run = (trainer or Trainer(SHARDED, {})).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)
    assert is_fused(patch_model(build_model()))


class ValueHead(torch.nn.Linear):
    gather_output = False

    def forward(self, input_, **_):
        return 30 * super().forward(input_), None


@pytest.mark.parametrize("kind", ["linear", "column-parallel"])
@pytest.mark.parametrize("lazy_logits", [False, True])
def test_a_head_that_becomes_a_value_head_is_not_capped(kind, lazy_logits):
    stock, model = build_model(), build_model()
    options = {"softcap": 0.01, "vocab_size": VOCABULARY - 9, "strict": True}
    patch_model(model, lazy_logits=lazy_logits, **options)
    config, inputs = model.config, without(make_batch(), "labels")
    if kind == "linear":
        layer = ValueHead(config.hidden_size, 1).cuda()
    else:
        made = {"config": config, "init_method": config.init_method}
        layer = ColumnParallelLinear(config.hidden_size, RANKS, **made)
    stock.output_layer = layer
    expected, model.output_layer = stock(**inputs), layer
    with watch(model) as run:
        assert all(torch.equal(model(**inputs), expected) for _ in range(2))
    (warning,) = run.warnings
    assert "value or classification head" in warning and expected.abs().max() > 0.01


def test_a_smaller_vocabulary_that_gets_labels_is_still_capped_and_fused():
    model, batch = patch_model(build_model(), softcap=3.0), make_batch(vocabulary=VOCABULARY // 2)
    stock, config = build_model(), model.config
    made = {"config": config, "init_method": lambda it: it.data.normal_(), "bias": False}
    stock.output_layer = ColumnParallelLinear(config.hidden_size, VOCABULARY // 2, **made)
    model.output_layer = copy.copy(stock.output_layer)
    vars(model.output_layer).update(
        {name: copy.copy(it) for name, it in vars(stock.output_layer).items() if "hooks" in name}
    )
    in_layer(cap)(stock)
    with watch(model) as run:
        assert_same(model(**batch), stock(**batch))
    assert run.warnings == []


def test_a_model_that_passes_its_layer_by_is_told():
    class Mixin(torch.nn.Module):
        def _postprocess(self, hidden_states, labels, **_):
            logits = hidden_states @ self.output_layer.weight.T
            return vocab_parallel_cross_entropy(logits, labels.T.contiguous()).T

    model = build_model()
    extend(model, Mixin)
    with pytest.warns(UserWarning, match="does not call its output_layer"):
        patch_model(model)(**make_batch())
    with pytest.raises(RuntimeError, match="softcap and vocab_size cannot be applied"):
        patch_model(model, softcap=3.0)(**make_batch())


@LAYOUTS
def test_a_model_may_give_its_lazy_logits_to_a_public_loss(setup):
    class Mixin(torch.nn.Module):
        def compute_language_model_loss(self, labels, logits):
            if isinstance(logits, mx.LazyLogits):
                return mx.cross_entropy(logits, labels.T, reduction="none").T
            return super().compute_language_model_loss(labels, logits)

    setup = setup.but(prepare=lambda chunk: extend(chunk, Mixin))
    stock, run = (Trainer(setup, options).train() for options in (None, {}))
    assert_fused(run, stock)
    assert_same_training(run, stock)
