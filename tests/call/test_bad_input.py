"""Bad input gets an error that names the argument and its value, and changes nothing."""

import math
import subprocess
import sys

import pytest
import torch

import megatron_xent as mx

HIDDEN, WEIGHT, LABELS = torch.ones(3, 8), torch.ones(600, 8), torch.tensor([0, 1, 2])
VALUES, IDS = torch.zeros(3, 600), torch.tensor([[0, 1]] * 3)


def assert_refused(call, message, **logit_options):
    weight = WEIGHT.clone().requires_grad_()
    weight.main_grad = torch.zeros_like(weight)
    options = {"hidden": HIDDEN, "weight": weight, "accumulate_into_main_grad": True}
    with pytest.raises((TypeError, ValueError), match=message):
        call(mx.LinearLogits(**options | logit_options)).sum().backward()
    assert not weight.main_grad.any() and weight.grad is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": torch.ones(3, 7)}, r"hidden has shape \(3, 7\)"),
        ({"hidden": HIDDEN.long()}, "hidden has dtype torch.int64"),
        ({"hidden": HIDDEN.to("meta")}, "weight is on device cpu, but hidden on meta"),
        ({"hidden": [1.0]}, "hidden must be a tensor, got list"),
        ({"weight": WEIGHT[0]}, r"weight has shape \(8,\)"),
        ({"weight": WEIGHT.clone().requires_grad_()}, "weight has no main_grad"),
        ({"bias": torch.ones(5)}, r"bias has shape \(5,\), expected \(600,\)"),
        ({"temperature": 0}, "temperature must be finite and greater than 0, got 0"),
        ({"temperature": math.nan}, "temperature .* got nan"),
        ({"temperature": torch.tensor([1, -2.0, 1])}, r"temperature .* got -2.0 at index \[1\]"),
        ({"temperature": torch.ones(2)}, r"temperature has shape \(2,\)"),
        ({"temperature": torch.ones(3, requires_grad=True)}, "temperature requires grad"),
        ({"temperature": 1e-39}, "temperature .* to fit fp32, got 1e-39"),
        ({"temperature": torch.tensor([1, 1e-39, 1], dtype=torch.float64)}, "temperature .* 1e-39"),
        ({"softcap": -1.0}, "softcap .* got -1.0"),
        ({"softcap": 1e39}, r"softcap .* to fit fp32, got 1e\+39"),
        ({"softcap": 1e-39}, "softcap .* to fit fp32, got 1e-39"),
        ({"vocab_size": 601}, "vocab_size must be between 1 and 600, got 601"),
        ({"vocab_size": 2.5}, "vocab_size must be an integer, got 2.5"),
        ({"group": "tp"}, "group must be .* got 'tp'"),
        ({"sequence_parallel": True, "reduce_hidden_grad": False}, "reduce_hidden_grad=False"),
        ({"memory_budget": 0}, "memory_budget .* got 0"),
        ({"memory_budget": 1000}, r"memory_budget=1000 bytes is too small .* at least \d+ bytes"),
    ],
)
def test_logits(options, message):
    assert_refused(lambda logits: mx.cross_entropy(logits, LABELS), message, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[:2]}, r"labels has shape \(2,\), expected \(3,\)"),
        ({"labels": LABELS.float()}, "labels has dtype torch.float32"),
        ({"labels": LABELS.to("meta")}, "labels is on device meta"),
        ({"labels": None}, "labels must be a tensor, got None"),
        ({"loss_mask": torch.ones(3, 1)}, r"loss_mask has shape \(3, 1\)"),
        ({"loss_mask": torch.ones(3, requires_grad=True)}, "loss_mask requires grad"),
        ({"reduction": "avg"}, "reduction .* got 'avg'"),
        ({"label_smoothing": 1.5}, "label_smoothing .* got 1.5"),
        ({"z_loss": -1}, "z_loss .* got -1"),
        ({"z_loss": 1e39}, r"z_loss .* to fit fp32, got 1e\+39"),
        ({"ignore_index": None}, "ignore_index .* got None"),
    ],
)
def test_cross_entropy(options, message):
    assert_refused(lambda logits: mx.cross_entropy(logits, **{"labels": LABELS} | options), message)


def test_a_bare_tensor_is_not_logits():
    with pytest.raises(TypeError, match="logits must be LinearLogits or DenseLogits, got Tensor"):
        mx.cross_entropy(VALUES, LABELS)


def lists(ids, offsets):
    return mx.Support(torch.tensor(ids), torch.tensor(offsets))


@pytest.mark.parametrize(
    ("support", "message"),
    [
        (lists([0, 1, 2], [0, 2, 1, 3]), r"support.offsets must rise .* got 1 at index \[2\]"),
        (lists([0, 1, 2], [0, 1, 2, 4]), r"support.offsets .* = 3, got 4 at index \[3\]"),
        (lists([0, 1, 2], [1, 1, 2, 3]), r"support.offsets .* got 1 at index \[0\]"),
        (lists([0, 1, 2], [0, 1, 3]), r"support.offsets has shape \(3,\), expected \(4,\)"),
        (lists([0, 600, 2], [0, 1, 2, 3]), r"support.ids must be in \[0, 600\), got 600"),
        (lists([0, -1, 2], [0, 1, 2, 3]), "support.ids .* got -1"),
        (torch.ones(3, 599, dtype=torch.bool), r"support has shape \(3, 599\)"),
        (VALUES, "support has dtype torch.float32"),
    ],
)
def test_support(support, message):
    assert_refused(lambda logits: mx.token_stats(logits, LABELS, support=support).log_prob, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "kl"}, "kind .* got 'kl'"),
        ({"kind": "jsd", "beta": 1}, "beta must be strictly between 0 and 1, got 1"),
        ({"label_weight": 0.5}, "label_weight=0.5 needs labels"),
        ({"labels": LABELS + 598}, "labels .* got 600"),
        ({"teacher": VALUES}, "teacher must be .* got Tensor"),
        ({"teacher": mx.DenseLogits(VALUES[:, 1:])}, "teacher's vocab_size is 599, but .* 600"),
        ({"teacher": mx.DenseLogits(VALUES[1:])}, r"teacher's tokens have shape \(2,\)"),
        ({"teacher": mx.Probabilities(VALUES[:, 1:])}, r"teacher.values has shape \(3, 599\)"),
        ({"teacher": mx.TopK(IDS + 599, IDS - 3.0)}, r"teacher.ids must be in .* got 600"),
        ({"teacher": mx.TopK(IDS * 0 + 7, IDS - 3.0)}, "teacher.ids must not be repeated.* got 7"),
        ({"teacher": mx.TopK(IDS, IDS * 2.0)}, "teacher.log_probs .* got 2.0"),
        ({"teacher": mx.TopK(IDS[1:], IDS[1:] - 3.0)}, r"teacher.ids has shape \(2, 2\)"),
    ],
)
def test_distillation(options, message):
    options = {"teacher": mx.DenseLogits(VALUES)} | options
    assert_refused(lambda logits: mx.distillation_loss(logits, **options).loss, message)


def test_importing_brings_no_megatron_and_no_cuda_context():
    code = (
        "import sys, torch, megatron_xent;"
        "assert 'megatron' not in sys.modules and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
