"""add_arguments in a script's own parser: from the command line to a model that is being built."""

import argparse
import dataclasses

import pytest
import torch
import torch.distributed as dist

from tests.support.custom_heads import hook_layer, wrap_layer
from tests.support.megatron_calls import logits_of
from tests.support.megatron_models import (
    BATCH,
    LENGTH,
    PIPELINED,
    RANKS,
    SHARDED,
    VOCABULARY,
    Setup,
    build_model,
    make_batch,
    make_config,
    needs,
    needs_ranks,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    announcements,
    assert_stock_because,
    is_fused,
    watch,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)

from megatron_xent.mcore import patch_from_arguments, patch_model

pytestmark = pytest.mark.usefixtures("megatron")


def test_without_the_flag_nothing_changes(parse, capsys):
    parse("--fused-lm-head")
    parse("")
    model = build_model()
    assert not is_fused(model)
    assert announcements(capsys) == []


def test_each_flag_sets_its_option(parse):
    options = {"softcap": 4.0, "label_smoothing": 0.1, "z_loss": 0.01, "skip_masked_tokens": False}
    expected = patch_model(build_model(), **options)(**make_batch())
    parse(
        "--fused-lm-head --fused-lm-head-softcap 4 --fused-lm-head-no-skip "
        "--fused-lm-head-label-smoothing 0.1 --fused-lm-head-z-loss 0.01"
    )
    assert torch.equal(build_model()(**make_batch()), expected)


@pytest.mark.parametrize(
    "setup",
    [
        SHARDED,
        pytest.param(PIPELINED.but(vp=2), marks=needs_ranks),
        pytest.param(Setup(tp=2, sp=True, pp=2), marks=needs(RANKS % 4 == 0, "4 or 8 ranks")),
        SHARDED.but(kind="mamba"),
    ],
    ids=["tp", "pp-interleaved", "tp-sp-pp", "mamba"],
)
def test_the_first_rank_that_holds_it_says_once_that_the_head_is_fused(parse, capsys, setup):
    parse("--fused-lm-head --fused-lm-head-budget-mb 64")
    run = Trainer(setup.but(steps=2), None).train()
    assert (run.logits_made, run.warnings) == (0, [])
    lines = announcements(capsys)
    is_first_replica = parallel_state.get_data_parallel_rank() == 0
    assert len(lines) == (run.has_head and is_first_replica and dist.get_rank() % setup.tp == 0)
    assert all("is fused: keep schedule" in line and "64 MiB budget" in line for line in lines)


@pytest.mark.parametrize(
    "setup", [SHARDED, pytest.param(PIPELINED, marks=needs_ranks)], ids=["tp", "pp"]
)
@pytest.mark.parametrize(
    "obstruct",
    [lambda chunk: setattr(chunk.config, "fp8_output_proj", True), hook_layer, wrap_layer],
    ids=["option", "hook", "adapter"],
)
def test_only_the_last_stage_speaks_when_it_is_not(parse, capsys, setup, obstruct):
    parse("--fused-lm-head")
    run = Trainer(setup.but(prepare=lambda it: it.post_process and obstruct(it)), None).train()
    assert announcements(capsys) == []
    assert len(run.warnings) == run.has_head


def test_the_strict_flag(parse):
    parse("--fused-lm-head --fused-lm-head-strict")
    assert is_fused(build_model())
    with pytest.raises(RuntimeError, match="--fused-lm-head-strict.*Adapter.forward"):
        build_model(SHARDED.but(prepare=wrap_layer))(**make_batch())


def test_training_without_labels_is_told_why_nothing_is_fused(parse):
    parse("--fused-lm-head")
    model, inputs = build_model(), without(make_batch(), "labels")
    with pytest.warns(UserWarning, match="without `labels`"):
        model(**inputs)


def score_real_logits(model, batch):
    return model(**without(batch, "labels")), lambda logits: logits.logsumexp(-1)


def test_a_scoring_pass_without_gradients_is_told_too(parse):
    parse("--fused-lm-head")
    run = Trainer(SHARDED, None, call=score_real_logits).step(evaluate=True)
    assert_stock_because(run, "without `labels`")
    parse("--fused-lm-head --fused-lm-head-strict")
    trainer = Trainer(SHARDED, None, call=score_real_logits)
    with pytest.raises(RuntimeError, match="would stay stock.*without `labels`"):
        trainer.step(evaluate=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="would stay stock.*without `labels`"):
        logits_of(build_model())


def test_inference_gets_its_logits_under_strict(parse):
    parse("--fused-lm-head --fused-lm-head-strict")
    model, inputs = build_model().eval(), without(make_batch(), "labels")
    context = StaticInferenceContext(max_batch_size=BATCH, max_sequence_length=LENGTH)
    with watch(model) as generation, torch.no_grad():
        model(**inputs, inference_context=context, runtime_gather_output=True)
    with watch(model) as unknown, torch.no_grad():
        model(**inputs)
    assert (generation.logits_made, generation.warnings) == (1, [])
    assert_stock_because(dataclasses.replace(unknown, has_head=True), "without `labels`")


def test_accumulation_fusion_needs_no_apex_for_the_head(parse):
    layer_class = type(build_model().output_layer)
    config = make_config(SHARDED.but(config={"gradient_accumulation_fusion": True}))
    parse("--fused-lm-head")
    no_layers = ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules())
    model = GPTModel(config, no_layers, VOCABULARY, LENGTH).cuda()
    weight = model.output_layer.weight
    weight.main_grad = torch.zeros_like(weight)
    with watch(model) as run:
        model(**without(make_batch(), "loss_mask")).sum().backward()
    assert run.logits_made == 0 and weight.main_grad.any()
    assert type(model.output_layer) is layer_class  # which ModelOpt goes by


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--fused-lm-head-z-loss 1e-4", "--fused-lm-head-z-loss needs --fused-lm-head"),
        ("--fused-lm-head-mask-padding", "--fused-lm-head-mask-padding needs --fused-lm-head"),
        ("--fused-lm-head --fused-lm-head-budget-mb 0", "--fused-lm-head-budget-mb 0"),
        ("--fused-lm-head --fused-lm-head-softcap nan", "--fused-lm-head-softcap nan"),
        ("--fused-lm-head --fused-lm-head-softcap 1e39", "--fused-lm-head-softcap 1e+39"),
        ("--fused-lm-head-strict", "--fused-lm-head-strict needs --fused-lm-head"),
        ("--fused-lm-head --fused-lm-head-label-smoothing 2", "--fused-lm-head-label-smoothing 2"),
        ("--fused-lm-head-backward-samples 128", "-backward-samples needs --fused-lm-head"),
        ("--fused-lm-head --fused-lm-head-backward-samples 0", "-head-backward-samples 0"),
        ("--fused-lm-head --fused-lm-head-backward-samples 15", "-head-backward-samples 15"),
        (
            "--fused-lm-head --fused-lm-head-backward-samples 128 --fused-lm-head-fp8-backward",
            "--fused-lm-head-backward-samples can't be used with --fused-lm-head-fp8-backward",
        ),
    ],
)
def test_a_bad_flag_is_named(parse, capsys, line, message):
    with pytest.raises(SystemExit):
        parse(line)
    assert message in capsys.readouterr().err


def test_legacy_models_are_refused():
    arguments = argparse.Namespace(fused_lm_head=True, use_legacy_models=True)
    with pytest.raises(ValueError, match="not --use-legacy-models"):
        patch_from_arguments(build_model(), arguments)
