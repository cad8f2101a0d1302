"""patch_model and unpatch_model: what they take, what they leave, and when they refuse."""

import copy
import functools
import inspect
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.megatron_models import (
    BATCH,
    LENGTH,
    SHARDED,
    VOCABULARY,
    Setup,
    build_model,
    layer_spec,
    make_batch,
    make_config,
    needs_mup,
    token_weights,
    use_layout,
    without,
)
from tests.support.megatron_training import assert_close_in_norm, is_fused, watch

# isort: split
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear

import megatron_xent as mx
from megatron_xent.mcore import FusedOutputLayer, model_logits, patch_model, unpatch_model

pytestmark = pytest.mark.usefixtures("megatron")


def attribute_names(model):
    return [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("kind", ["gpt", "mamba"])
def test_unpatching_leaves_no_trace(kind):
    model = build_model(SHARDED.but(kind=kind))
    batch = without(make_batch(), "loss_mask")
    expected = model(**batch)
    names, parameters, keys = attribute_names(model), list(model.parameters()), model.state_dict()
    signature, layer_class = inspect.signature(model.forward), type(model.output_layer)

    assert patch_model(patch_model(model), softcap=3.0) is model
    assert not torch.allclose(model(**batch), expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.state_dict().keys() == keys.keys()
    assert inspect.signature(model.forward) == signature
    assert type(model.output_layer) is layer_class

    assert unpatch_model(unpatch_model(model)) is model
    assert type(model.output_layer) is layer_class
    assert attribute_names(model) == names
    assert torch.equal(model(**batch), expected)


@pytest.mark.parametrize("trains", [False, True])
def test_without_labels_the_logits_are_stock_and_training_is_told_once(trains):
    model, inputs = build_model(), without(make_batch(), "labels")
    expected = model(**inputs)
    with watch(model) as run, torch.set_grad_enabled(trains):
        results = [patch_model(model)(**inputs) for _ in range(2)]
    assert all(type(logits) is torch.Tensor and torch.equal(logits, expected) for logits in results)
    assert len(run.warnings) == trains and all("without `labels`" in it for it in run.warnings)


def test_patching_again_replaces_the_options():
    model, batch = build_model(), without(make_batch(), "loss_mask")
    expected = model(**batch)
    torch.testing.assert_close(patch_model(patch_model(model, z_loss=0.1))(**batch), expected)


def test_a_layer_built_with_options_keeps_them():
    model, batch = build_model(), without(make_batch(), "loss_mask")
    expected = patch_model(model, softcap=2.0)(**batch)
    weight, config = unpatch_model(model).output_layer.weight, model.config
    model.output_layer = FusedOutputLayer(
        config.hidden_size,
        VOCABULARY,
        config=config,
        init_method=config.init_method,
        bias=False,
        softcap=2.0,
    )
    model.output_layer.weight = weight
    assert is_fused(patch_model(model))
    torch.testing.assert_close(model(**batch), expected)
    torch.testing.assert_close(unpatch_model(model)(**batch), expected)


def test_a_deep_copy_is_fused_and_has_its_own_weights():
    model, batch = patch_model(build_model(), z_loss=0.1), without(make_batch(), "loss_mask")
    groups = {id(group): group for group in dist.distributed_c10d._world.pg_names}
    twin = copy.deepcopy(model, groups)  # process groups cannot be copied, patched or not
    twin.output_layer.weight.data.zero_()
    losses = twin(**batch)
    losses.sum().backward()

    uniform = torch.tensor(VOCABULARY).log().item()
    torch.testing.assert_close(losses, torch.full_like(losses, uniform + 0.1 * uniform**2))
    assert twin.output_layer.weight.grad.any()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert is_fused(twin) and not is_fused(unpatch_model(twin)) and is_fused(model)


def test_torch_compile_takes_the_body_and_leaves_the_head_fused():
    model, batch = patch_model(build_model(), z_loss=0.1), make_batch()
    model.decoder.forward = lambda hidden_states, **_: hidden_states.tanh()  # quick to compile
    traced = []

    def backend(graph, _):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    with torch.compiler.set_stance("default"), watch(model) as run:
        results = [forward(**batch) for forward in (torch.compile(model, backend=backend), model)]
    totals = [(x * token_weights(x) * batch["loss_mask"]).sum() for x in results]
    weights = model.embedding.word_embeddings.weight, model.output_layer.weight
    torch.testing.assert_close(*((x, torch.autograd.grad(x, weights)) for x in totals))
    assert (run.logits_made, run.warnings) == (0, [])
    assert any("tanh" in line for line in traced)
    assert not any("megatron_xent/_" in line for line in traced)


def test_a_subclass_may_pass_its_arguments_through():
    model = build_model(SHARDED.but(kind="mamba"))

    class Passing(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model.__class__ = Passing
    batch = make_batch()
    with watch(model) as run:
        patch_model(model)(batch["input_ids"], batch["position_ids"], None, None, batch["labels"])
    assert (run.logits_made, run.warnings) == (0, [])


def test_a_subclass_may_change_the_labels():
    model, batch = build_model(SHARDED.but(kind="mamba")), without(make_batch(), "loss_mask")
    expected = patch_model(model, z_loss=0.1)(**batch)

    class Copying(type(model)):
        def forward(self, *, labels, **kwargs):
            return super().forward(labels=labels.clone(), **kwargs)

    unpatch_model(model).__class__ = Copying
    assert torch.equal(patch_model(model, z_loss=0.1)(**batch), expected)
    logits = model_logits(unpatch_model(model), **batch)
    losses = mx.cross_entropy(logits, batch["labels"].T, reduction="none", z_loss=0.1)
    torch.testing.assert_close(losses.T, expected)


def test_a_loss_outside_megatrons_head_keeps_the_options_and_warns():
    model, batch = (
        patch_model(build_model(), softcap=2.0, z_loss=0.1),
        without(make_batch(), "loss_mask"),
    )
    with watch(model) as run:
        logits = model(**without(batch, "labels")).transpose(0, 1)
        losses = model.compute_language_model_loss(batch["labels"], logits)
    assert len(run.warnings) == 1
    torch.testing.assert_close(losses, model(**batch))


def test_a_wrapper_put_on_later_survives_unpatching():
    model, batch = build_model(), make_batch()
    expected = model(**batch)
    inner = patch_model(model, z_loss=0.1)._postprocess
    model._postprocess = lambda **arguments: 2 * inner(**arguments)
    assert torch.equal(unpatch_model(model)(**batch), 2 * expected)


def test_an_error_leaves_the_model_usable():
    model, batch = patch_model(build_model()), make_batch()
    with pytest.raises(ValueError, match="labels"):
        model(**{**batch, "labels": batch["labels"][:, 1:]})
    hidden = torch.ones(LENGTH, BATCH, model.config.hidden_size).cuda()
    assert type(model.output_layer(hidden)[0]) is torch.Tensor
    assert is_fused(model)


def test_a_counted_label_out_of_range_is_an_error():
    model, batch = patch_model(build_model()), make_batch()
    batch["labels"][0, 0] = VOCABULARY
    # In forward, or Megatron's check for NaN would blame the hardware first.
    with pytest.raises(ValueError, match=f"labels.*{VOCABULARY}"):
        model(**batch)


@pytest.mark.parametrize("late", [False, True], ids=["before-patching", "after-patching"])
def test_a_model_without_an_output_layer_is_left_alone(late):
    class Embedder(GPTModel):
        def _postprocess(self, hidden_states, **_):
            return hidden_states.mean(0)

    model, batch, options = build_model(), make_batch(), {"softcap": 2.0, "z_loss": 0.1}
    model.__class__ = Embedder
    with watch(model) as run:
        if late:
            patch_model(model, **options)
        model.output_layer = None
        if not late:
            patch_model(model, **options, strict=True)
        embeddings = model(**batch)
    assert run.warnings == [] and model.output_layer is None
    assert torch.equal(embeddings, unpatch_model(model)(**batch))
    with pytest.raises(TypeError, match="no output_layer"):
        model_logits(model, **batch)


def test_a_budget_too_small_is_an_error():
    with pytest.raises(ValueError, match="memory_budget"):
        patch_model(build_model(), memory_budget=16)(**make_batch())


@needs_mup
def test_base_row_with_mups_scale_of_a_half():
    config = {"use_mup": True, "mup_base_hidden_size": 16, "mup_output_mult": 0.5}
    model = patch_model(build_model(SHARDED.but(config=config)), vocab_size=4)
    norm, weight = model.decoder.final_layernorm, model.output_layer.weight
    for parameter in (norm.weight, norm.bias, weight):
        parameter.data.zero_()
    norm.bias.data[0] = 1
    if dist.get_rank() == 0:
        weight.data[:4, 0] = torch.arange(4)
    batch = without(make_batch(), "loss_mask")
    losses = model(**{**batch, "labels": torch.full_like(batch["labels"], 3)})
    torch.testing.assert_close(losses, torch.full_like(losses, 0.787339))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory_budget": 0}, ValueError, "memory_budget.*0"),
        ({"softcap": float("inf")}, ValueError, "softcap.*inf"),
        ({"softcap": 1e39}, ValueError, "softcap.*1e.39"),
        ({"softcap": 1e-39}, ValueError, "softcap.*1e-39"),
        ({"z_loss": 1e39}, ValueError, "z_loss.*1e.39"),
        ({"strict": "yes"}, TypeError, "strict.*yes"),
        ({"vocab_size": 1.5}, TypeError, "vocab_size.*1.5"),
        ({"vocab_size": VOCABULARY + 1}, ValueError, f"vocab_size={VOCABULARY + 1}"),
        ({"label_smoothing": 1.1}, ValueError, "label_smoothing.*1.1"),
        ({"z_loss": "1e-4"}, TypeError, "z_loss.*1e-4"),
        ({"soft_cap": 30}, TypeError, "soft_cap"),
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_changes_nothing(options, error, message):
    model = build_model()
    with pytest.raises(error, match=message):
        patch_model(model, **options)
    assert not is_fused(model)


@pytest.mark.parametrize("model", [torch.nn.Linear(1, 1), [], None, ["gpt"]], ids=repr)
def test_anything_but_a_megatron_model_is_refused(model):
    with pytest.raises(TypeError, match="model must"):
        patch_model(model)


def test_another_kind_of_language_model_stays_stock():
    class Bert(LanguageModule):
        pass

    use_layout(SHARDED)
    model = Bert(make_config(SHARDED))
    with pytest.raises(ValueError, match="z_loss=0.1.*Bert"):
        patch_model(model, z_loss=0.1)
    with pytest.warns(UserWarning, match="stays stock: Bert"):
        patch_model(model)


@pytest.mark.parametrize(
    ("owner", "name", "moved"),
    [
        (LanguageModule, "compute_language_model_loss", lambda self, labels, hidden: None),
        (LanguageModule, "compute_language_model_loss", lambda self, labels, logits, weight: None),
        (ColumnParallelLinear, "forward", lambda self, hidden, labels=None: None),
    ],
    ids=["renamed", "added", "layer"],
)
def test_a_release_whose_functions_have_changed_is_refused_at_once(owner, name, moved):
    model = build_model()
    moved = types.FunctionType(moved.__code__, vars(inspect.getmodule(owner)))  # Megatron's own
    with mock.patch.object(owner, name, moved), pytest.raises(RuntimeError, match=name):
        patch_model(model)
    assert not is_fused(model)


def test_a_language_model_inside_llava(monkeypatch):
    from megatron.core.models.multimodal import llava_model
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    # Without Transformer Engine, the vision tower's default norm cannot be built.
    tower = functools.partial(llava_model.CLIPViTModel, ln_post_impl=WrappedTorchNorm)
    monkeypatch.setattr(llava_model, "CLIPViTModel", tower)
    setup = Setup()
    build_model(setup)
    language, vision, projection = (make_config(setup) for _ in range(3))
    language.language_model_type, vision.vision_model_type = "llama3", "siglip"
    spec = layer_spec(setup, language)
    model = llava_model.LLaVAModel(
        language,
        spec,
        VOCABULARY,
        LENGTH + 4,
        vision,
        spec,
        False,
        projection,
        MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=None),
        vision_projection_type="affine",
        img_h=8,
        img_w=8,
        patch_dim=4,
    ).cuda()
    batch = make_batch()
    batch["input_ids"][:, 2] = llava_model.DEFAULT_IMAGE_TOKEN_INDEX
    images = torch.randn(BATCH, 3, 8, 8).cuda()

    def counted_losses_and_gradients():
        with watch(model.language_model) as run:
            losses, mask = model(images, **batch)
        losses = losses * mask
        total = (losses * token_weights(losses)).sum()
        return run, losses, torch.autograd.grad(total, list(model.parameters()))

    stock, expected, stock_gradients = counted_losses_and_gradients()
    patch_model(model)
    run, losses, gradients = counted_losses_and_gradients()
    assert (stock.logits_made, run.logits_made, run.warnings) == (1, 0, [])
    torch.testing.assert_close(losses, expected)
    for gradient, stock_gradient in zip(gradients, stock_gradients, strict=True):
        assert_close_in_norm(gradient, stock_gradient, 1e-4)
