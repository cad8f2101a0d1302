"""The FP8 backward in Megatron's models: the flag, the option, and the start-up line."""

import pytest
import torch
import torch.distributed as dist

from tests.support.fp8 import in_fp8
from tests.support.megatron_calls import lazy_model, logits_of
from tests.support.megatron_models import (
    ON_GPU,
    SEQUENCE_PARALLEL,
    SHARDED,
    VOCABULARY,
    build_model,
    make_batch,
    make_config,
    needs_ranks,
    use_layout,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    announcements,
    assert_fused,
    assert_same_training,
)

# isort: split
import megatron_xent as mx
from megatron_xent.mcore import FusedOutputLayer, model_logits, patch_model

pytestmark = pytest.mark.usefixtures("megatron", "fp8_kernels")

BF16 = SHARDED.but(dtype=torch.bfloat16, prepare=torch.nn.Module.bfloat16)
UNFORCED = "bf16 is faster at this size" if ON_GPU else "the head is not on a GPU"


def assert_says(capsys, ending):
    lines = announcements(capsys)
    assert len(lines) == (dist.get_rank() == 0) and all(it.endswith(ending) for it in lines), lines


@pytest.mark.parametrize(
    "setup", [BF16, SEQUENCE_PARALLEL.but(dtype=torch.bfloat16, tied=True)], ids=["tp", "sp-tied"]
)
def test_the_flag_trains_as_stock(parse, capsys, setup):
    stock = Trainer(setup, None).train()
    parse("--fused-lm-head --fused-lm-head-fp8-backward")
    with in_fp8():
        run = Trainer(setup, None).train()
    assert_same_training(run, stock, setup.dtype)
    assert_fused(run, stock)
    assert_says(capsys, "MiB budget; FP8 backward")


@pytest.mark.parametrize(
    ("setup", "cause"), [(BF16, UNFORCED), (SHARDED, "the head is in float32, not bfloat16")]
)
def test_the_first_call_with_a_backward_says_why_not(capsys, setup, cause):
    expected = patch_model(build_model(setup))(**without(make_batch(), "loss_mask"))
    model = patch_model(build_model(setup), fp8_backward=True)
    with torch.no_grad():
        model(**make_batch())
    assert_says(capsys, "MiB budget")
    for _ in range(2):
        assert torch.equal(model(**without(make_batch(), "loss_mask")), expected)
    assert_says(capsys, f"budget; no FP8 backward, since {cause}")


@pytest.mark.parametrize("route", ["model_logits", "lazy logits"])
def test_a_loss_of_the_callers_own_gets_it_too(capsys, route):
    labels = make_batch()["labels"]
    with in_fp8():
        if route == "model_logits":
            model = patch_model(build_model(BF16), fp8_backward=True)
            logits = model_logits(model, **without(make_batch(), "labels", "loss_mask"))
            stats = mx.token_stats(logits, labels.t(), entropy=True)
        else:
            stats = mx.token_stats(
                logits_of(lazy_model(BF16, fp8_backward=True)), labels, entropy=True
            )
        (stats.log_prob + stats.entropy).sum().backward()
    assert_says(capsys, "MiB budget; FP8 backward")


def test_the_layer_takes_the_option(device):
    use_layout(BF16)
    build_model(BF16)  # seeds the initialisation
    config = make_config(BF16)
    options = {"config": config, "init_method": config.init_method, "fp8_backward": True}
    layer = FusedOutputLayer(config.hidden_size, VOCABULARY, **options)
    labels = make_batch()["labels"]
    hidden = torch.ones(*labels.t().shape, config.hidden_size, dtype=torch.bfloat16, device=device)
    with in_fp8():
        layer(hidden, labels=labels).sum().backward()
    assert layer.weight.grad.any()


def test_the_flag_needs_the_main_one(parse, capsys):
    with pytest.raises(SystemExit):
        parse("--fused-lm-head-fp8-backward")
    assert "--fused-lm-head-fp8-backward needs --fused-lm-head" in capsys.readouterr().err


@needs_ranks
def test_ranks_that_disagree_are_refused():
    """They could stream in different chunks, and so wait in different collectives."""
    model = patch_model(build_model(BF16), fp8_backward=dist.get_rank() == 0)
    with pytest.raises(ValueError, match="fp8_backward must be the same on every rank"):
        model(**make_batch())
