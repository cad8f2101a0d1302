"""Wherever Megatron's loss can be replaced, the replacement is what the model computes."""

import functools
import importlib
from unittest import mock

import pytest

from tests.support.custom_heads import in_loss_method, loss_in_forward, smoothed
from tests.support.megatron_models import (
    MTP,
    SHARDED,
    build_model,
    make_batch,
    needs_release,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    watch,
)
from tests.support.policy_losses import policy_loss_fused, policy_loss_stock

# isort: split
from megatron.core import tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import layers, vocab_parallel_cross_entropy

from megatron_xent.mcore import patch_model
from megatron_xent.patching import unwrapped

pytestmark = pytest.mark.usefixtures("megatron")


def fill_slot(chunk, function=smoothed):
    chunk.vocab_parallel_cross_entropy = function


@needs_release(0, 20)
@pytest.mark.parametrize("late", [False, True], ids=["before-patching", "after-patching"])
@pytest.mark.parametrize("config", [{}, MTP], ids=["plain", "mtp"])
def test_a_function_in_the_models_slot(config, late):
    setup = SHARDED.but(config=config, prepare=fill_slot)
    if late:
        run = Trainer(setup.but(prepare=lambda chunk: fill_slot(patch_model(chunk))), None).train()
    else:
        run = Trainer(setup, {}).train()
    assert_stock_because(run, "vocab_parallel_cross_entropy is smoothed")
    assert_same_training(run, Trainer(setup, None).train())


@needs_release(0, 21)
def test_megatrons_own_function_with_an_argument_bound():
    def prepare(chunk):
        stock = chunk.vocab_parallel_cross_entropy
        fill_slot(chunk, functools.partial(stock, batch_invariant_tp_shards=None))

    with pytest.warns(UserWarning, match="with batch_invariant_tp_shards bound"):
        patch_model(build_model(SHARDED.but(prepare=prepare)))(**make_batch())


@needs_release(0, 20)
def test_model_logits_do_not_mind_the_slot():
    setup = SHARDED.but(prepare=fill_slot)
    stock = Trainer(setup, None, call=policy_loss_stock).train()
    run = Trainer(setup, None, call=policy_loss_fused).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)


def replace_function():
    home = importlib.import_module(vocab_parallel_cross_entropy.__module__)
    # Until some time in 0.20, the loss method looked the function up in this package.
    names = unwrapped(LanguageModule.compute_language_model_loss).__code__.co_names
    owner = tensor_parallel if "tensor_parallel" in names else home
    return mock.patch.object(owner, "vocab_parallel_cross_entropy", smoothed), "smoothed"


def replace_method():
    stock = LanguageModule.compute_language_model_loss

    @functools.wraps(stock)
    def doubled(model, labels, logits):
        return 2 * stock(model, labels, logits)

    replacement = mock.patch.object(LanguageModule, "compute_language_model_loss", doubled)
    return replacement, "replaces LanguageModule.compute_language_model_loss"


def replace_product():
    name = "linear_with_grad_accumulation_and_async_allreduce"
    stock = getattr(layers, name)

    def rounded(input, weight, **kwargs):
        return stock(input.bfloat16().float(), weight, **kwargs)

    rounded.warned = True
    return mock.patch.object(layers, name, rounded), "rounded"


@pytest.mark.parametrize("replace", [replace_function, replace_method, replace_product])
def test_a_replacement_inside_megatron(replace):
    replacement, cause = replace()
    with replacement:
        stock, run = (Trainer(SHARDED, options).train() for options in (None, {}))
    assert_stock_because(run, cause)
    assert_same_training(run, stock)


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(fill_slot, marks=needs_release(0, 20)),
        pytest.param(in_loss_method(lambda logits: logits), id="loss_method"),
        loss_in_forward,
    ],
)
def test_a_regulariser_on_another_loss_is_refused(prepare):
    model = build_model(SHARDED.but(prepare=prepare))
    with watch(model), pytest.raises(RuntimeError, match="label_smoothing cannot be applied"):
        patch_model(model, label_smoothing=0.1)(**make_batch())
