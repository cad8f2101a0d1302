"""A Triton that can't build the Hopper kernel costs one warning. Other errors are raised."""

import sys
import warnings
from unittest import mock

import pytest
import torch

import megatron_xent as mx
from megatron_xent.kernels.gpu import forward, fp8
from megatron_xent.kernels.gpu.forward import choice
from megatron_xent.kernels.gpu.forward.general import summarize_product
from megatron_xent.kernels.gpu.fp8 import products
from tests.support import reference

GLUON_FEATURES = "megatron_xent.kernels.gpu.gluon_features"


@pytest.fixture(autouse=True)
def hopper_untried(monkeypatch):
    monkeypatch.setattr(choice, "_build_failure", None)
    monkeypatch.setattr(choice, "_built_variants", set())
    monkeypatch.setattr(choice, "why_not_hopper", lambda weight: choice._build_failure)


def test_without_gluons_features_the_general_kernel_takes_over(triton_device, monkeypatch):
    monkeypatch.delattr(forward, "hopper", raising=False)
    monkeypatch.delitem(sys.modules, f"{forward.__name__}.hopper", raising=False)
    monkeypatch.setitem(sys.modules, GLUON_FEATURES, None)
    problem = reference.make_problem((5,), 16, 300, torch.bfloat16, triton_device)
    expected = reference.log_prob(problem.exact().logits(), problem.labels)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            stats = mx.token_stats(mx.LinearLogits(*problem.inputs), problem.labels)
            reference.assert_values(stats.log_prob, expected, torch.bfloat16)
    (message,) = (str(it.message) for it in caught if "megatron_xent:" in str(it.message))
    assert "can't build the Hopper kernel" in message and "gluon_features" in message
    assert "gluon_features" in choice.describe_forward(problem.weight)


def test_without_gluons_features_the_fp8_backward_gives_way(monkeypatch):
    monkeypatch.delattr(fp8, "hopper", raising=False)
    monkeypatch.delitem(sys.modules, f"{fp8.__name__}.hopper", raising=False)
    monkeypatch.setitem(sys.modules, GLUON_FEATURES, None)
    cause = products._build_failure.__wrapped__(torch.device("cpu"))
    assert "can't build the FP8 kernel" in cause and "gluon_features" in cause


def test_running_out_of_memory_is_not_taken_for_a_failed_build(monkeypatch):
    monkeypatch.setattr(products, "_multiply", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        products._build_failure.__wrapped__(torch.device("cpu"))


def test_an_error_after_the_build_is_raised(triton_device, monkeypatch):
    def general(block, tile, labels, *rest):
        summarize_product(block, tile, labels, None, *rest)

    hopper = mock.Mock(summarize_on_hopper=general)
    monkeypatch.setattr(forward, "hopper", hopper, raising=False)
    problem = reference.make_problem((5,), 16, 300, torch.bfloat16, triton_device)
    mx.token_stats(mx.LinearLogits(*problem.inputs), problem.labels)

    hopper.summarize_on_hopper = mock.Mock(side_effect=TimeoutError("a watchdog"))
    with pytest.raises(TimeoutError, match="a watchdog"):
        mx.token_stats(mx.LinearLogits(*problem.inputs), problem.labels)
    assert choice._build_failure is None
