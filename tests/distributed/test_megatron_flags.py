"""add_arguments in a script's own parser: from the command line to a model that is being built."""

import argparse

import pytest
import torch
import torch.distributed as dist

from tests.distributed.megatron_models import (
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
from tests.distributed.megatron_training import Trainer, watch

# isort: split
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)

from megatron_xent.mcore import add_arguments, patch_model

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.fixture
def parse():
    parser = add_arguments(add_arguments(argparse.ArgumentParser()))
    yield lambda line: parser.parse_args(line.split())
    parser.parse_args([])


def announcements(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "megatron_xent" in line]


def test_without_the_flag_nothing_changes(parse, capsys):
    parse("--fused-lm-head")
    parse("")
    model = build_model()
    model(**make_batch())
    assert type(model.output_layer) is ColumnParallelLinear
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
def test_rank_0_says_once_that_the_head_is_fused(parse, capsys, setup):
    parse("--fused-lm-head --fused-lm-head-budget-mb 64")
    run = Trainer(setup.but(steps=2), None).train()
    assert (run.logits_made, run.warnings) == (0, [])
    lines = announcements(capsys)
    assert len(lines) == (dist.get_rank() == 0)
    assert all("is fused: keep schedule" in line and "64 MiB budget" in line for line in lines)


@pytest.mark.parametrize(
    "setup", [SHARDED, pytest.param(PIPELINED, marks=needs_ranks)], ids=["tp", "pp"]
)
def test_rank_0_warns_instead_when_it_is_not(parse, capsys, setup):
    parse("--fused-lm-head")
    trainer = Trainer(setup, None)
    trainer.config.fp8_output_proj = True
    run = trainer.train()
    assert announcements(capsys) == []
    assert len(run.warnings) == (run.has_head or dist.get_rank() == 0)


def test_training_without_labels_is_told_why_nothing_is_fused(parse):
    parse("--fused-lm-head")
    model, inputs = build_model(), without(make_batch(), "labels")
    with watch(model) as generation, torch.no_grad():
        model(**inputs)
    with pytest.warns(UserWarning, match="without `labels`"):
        model(**inputs)
    assert generation.warnings == []


def test_accumulation_fusion_needs_no_apex_for_the_head(parse):
    build_model()
    config = make_config(SHARDED.but(config={"gradient_accumulation_fusion": True}))
    parse("--fused-lm-head")
    no_layers = ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules())
    model = GPTModel(config, no_layers, VOCABULARY, LENGTH).cuda()
    weight = model.output_layer.weight
    weight.main_grad = torch.zeros_like(weight)
    with watch(model) as run:
        model(**without(make_batch(), "loss_mask")).sum().backward()
    assert run.logits_made == 0 and weight.main_grad.any()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--fused-lm-head-z-loss 1e-4", "--fused-lm-head-z-loss needs --fused-lm-head"),
        ("--fused-lm-head-mask-padding", "--fused-lm-head-mask-padding needs --fused-lm-head"),
        ("--fused-lm-head --fused-lm-head-budget-mb 0", "--fused-lm-head-budget-mb 0"),
        ("--fused-lm-head --fused-lm-head-softcap nan", "--fused-lm-head-softcap nan"),
        ("--fused-lm-head --fused-lm-head-label-smoothing 2", "--fused-lm-head-label-smoothing 2"),
    ],
)
def test_a_bad_flag_is_named(parse, capsys, line, message):
    with pytest.raises(SystemExit):
        parse(line)
    assert message in capsys.readouterr().err
