"""Hopper's own forward kernel gives the bits of the general one, which stands in for it."""

import warnings

import pytest
import torch

import megatron_xent as mx
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.forward import choice, summary
from tests.support.interpreter import LACKS_GLUON_FEATURES
from tests.support.reference import make_problem

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0) or LACKS_GLUON_FEATURES:
        pytest.skip("needs Hopper and Triton 3.6 or later")
    monkeypatch.setattr(choice, "_build_failure", None)


def results(problem, loss="log_prob", **options):
    logits = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, **options)
    if loss == "smoothed":
        values = (mx.cross_entropy(logits, problem.labels, label_smoothing=0.1, reduction="none"),)
    elif loss == "teacher":
        teacher = mx.LinearLogits(problem.inputs[0].roll(1, 0), problem.inputs[1], **options)
        values = (mx.distillation_loss(logits, teacher, reduction="none").loss,)
    elif loss == "top_k":
        stats = mx.token_stats(logits, problem.labels, entropy=True, top_k=8)
        values = stats.entropy, stats.top_k.log_probs.sum(1), stats.top_k.ids
    else:
        wanted = loss == "entropy"
        stats = mx.token_stats(logits, problem.labels, entropy=wanted, argmax=wanted)
        values = stats.log_prob, stats.entropy, stats.argmax
    total = sum(it for it in values if it is not None and it.requires_grad)
    return *values, *torch.autograd.grad(total.sum(), problem.inputs)


def assert_same_bits(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.delattr(summary, "summarize_product")  # so that only the Hopper kernel can run
        specialised = run()
    monkeypatch.setattr(choice, "why_not_hopper", lambda weight: "a test")
    torch.testing.assert_close(specialised, run(), rtol=0, atol=0)


@pytest.mark.parametrize("loss", ["log_prob", "entropy", "top_k", "teacher"])
@pytest.mark.parametrize("hidden_size", [64, 208, 1024, 1032, 2048])
@pytest.mark.parametrize(("tokens", "vocab"), [(1, 8), (2100, 9001)])
def test_matches_the_general_kernel(monkeypatch, tokens, vocab, hidden_size, loss):
    problem = make_problem((tokens,), hidden_size, vocab, torch.bfloat16, "cuda")
    assert_same_bits(monkeypatch, lambda: results(problem, loss))


@pytest.mark.parametrize("loss", ["log_prob", "entropy", "smoothed", "top_k", "teacher"])
@pytest.mark.parametrize(
    ("bias", "softcap"), [(True, None), (False, 2.0), (False, 30.0), (True, 30.0), (False, 1e4)]
)
def test_a_bias_and_a_softcap_match_too(monkeypatch, bias, softcap, loss):
    problem = make_problem((2100,), 1024, 9001, torch.bfloat16, "cuda", bias=bias)
    assert_same_bits(monkeypatch, lambda: results(problem, loss, softcap=softcap))


@pytest.mark.parametrize(
    ("loss", "options"),
    [("log_prob", {}), ("entropy", {"softcap": 30.0}), ("log_prob", {"backward_samples": 32})],
)
def test_fp16_matches_too(monkeypatch, loss, options):
    problem = make_problem((2100,), 1024, 9001, torch.float16, "cuda")
    assert_same_bits(monkeypatch, lambda: results(problem, loss, **options))


def test_a_kernel_that_cannot_be_built_gives_way_with_one_warning(monkeypatch):
    problem = make_problem((300,), 128, 1000, torch.bfloat16, "cuda")
    expected, weight = results(problem), problem.inputs[1]
    assert choice.describe_forward(weight).startswith("the Hopper kernel")
    too_deep = tile_table.HOPPER_TILE.warpgroups._replace(stages=8)  # for the shared memory
    tile = tile_table.HOPPER_TILE._replace(warpgroups=too_deep)
    monkeypatch.setattr(tile_table, "HOPPER_TILE", tile)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(
            [results(problem), results(problem)], [expected] * 2, rtol=0, atol=0
        )
    (message,) = (str(it.message) for it in caught if "megatron_xent" in str(it.message))
    assert "can't build the Hopper kernel" in message and "shared memory" in message
    assert choice.describe_forward(weight).startswith("the general kernel")
