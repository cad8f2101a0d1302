"""Fast-LLM 0.4's functions, called as its loss layers call them."""

import pytest
import torch

from megatron_xent.compat import fast_llm
from tests.support.compat_cases import (
    ALL_CALLS,
    SCALE,
    TEMPERATURE,
    TRITON_CALLS,
    Case,
    Kind,
    TargetFormat,
    check_triton_loss,
    triton_loss,
)
from tests.support.reference import GRADIENT_ERROR, relative_error

torch_loss = fast_llm.torch_entropy_loss_forward_backward


@pytest.mark.parametrize(("kind", "form"), TRITON_CALLS)
@pytest.mark.slow_if("triton-forward_kl", "triton-reverse_kl", "probabilities")
def test_triton_loss(device, kind, form):
    check_triton_loss(device, kind, form)


@pytest.mark.parametrize(("kind", "form"), ALL_CALLS)
@pytest.mark.slow_if("triton-")
def test_torch_loss_weights_its_rows(device, kind, form):
    case = Case(device, kind, form)
    inputs, options = (case.logits, case.target, case.weights), (SCALE, form, kind, None, 2.0)
    loss, gradient = torch_loss(*inputs, 5.0, *options)
    expected = (case.losses * case.weights).mean()
    assert not loss.requires_grad and relative_error(loss, expected) < 2e-5
    assert relative_error(gradient, case.gradient(5 * expected)) < 2e-5
    assert torch_loss(*inputs, None, *options) == (loss, None)


def test_defaults_in_bf16_and_a_mask_that_labels_override(device):
    case = Case(device, "cross_entropy", "labels", torch.bfloat16)
    loss, z_loss, gradient = triton_loss(
        case.logits, case.target, 0 * case.weights, grad_output=1.0, logits_scale_factor=SCALE
    )
    expected = case.counted_sum(case.losses) / 6
    assert loss.dtype == torch.float32 and relative_error(loss, expected) < 2e-5
    assert z_loss is None and gradient.dtype == torch.bfloat16
    assert relative_error(gradient, case.gradient(expected)) < GRADIENT_ERROR[torch.bfloat16]


@pytest.mark.parametrize("kind", Kind)
def test_a_masked_label_may_be_beyond_the_vocabulary(kind):
    case = Case("cpu", kind, "labels")

    def results(target):
        inputs = case.logits, target, case.weights
        yield torch_loss(*inputs, 1.0, SCALE, "labels", kind)
        if kind != "reverse_kl":
            yield triton_loss(*inputs, grad_output=1.0, entropy_loss_type=kind, z=(0.3,))

    beyond = case.target.masked_fill(case.weights == 0, 60)
    torch.testing.assert_close([*results(beyond)], [*results(case.target)], atol=0, rtol=0)


@pytest.mark.parametrize("grad_output", [None, 5.0])
@pytest.mark.parametrize("z_grad_output", [None, 0.3])
def test_a_loss_of_weight_zero_is_reported_without_a_gradient(grad_output, z_grad_output):
    case = Case("cpu", "forward_kl", "logits")
    loss, z_loss, gradient = triton_loss(
        case.logits, case.target, None, None, grad_output, None, SCALE, TEMPERATURE, "logits",
        "forward_kl", z=(z_grad_output,),
    )  # fmt: skip
    expected, expected_z = case.losses.mean(), case.z_losses.mean()
    assert relative_error(loss, expected) < 2e-5 and relative_error(z_loss, expected_z) < 2e-5
    if grad_output is None and z_grad_output is None:
        assert gradient is None
    else:
        total = (grad_output or 0) * expected + (z_grad_output or 0) * expected_z
        assert relative_error(gradient, case.gradient(total)) < 2e-5


def test_an_earlier_gradient_is_passed_on_without_grad_output():
    case, buffer = Case("cpu", "cross_entropy", "labels"), torch.ones(2, 3, 60)
    assert triton_loss(case.logits, case.target, None, buffer)[2] is buffer
    assert (buffer == 1).all()


@pytest.mark.parametrize("rows", [0, 3])
def test_no_counted_row_gives_zeros_even_from_nan(device, rows):
    logits, mask = torch.full((rows, 8), torch.nan, device=device), torch.zeros(rows, device=device)
    results = triton_loss(logits, logits, mask, grad_output=1.0, target_format="logits", z=(1.0,))
    assert [x.shape for x in results] == [(), (), (rows, 8)]
    assert not any(x.any() for x in results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entropy_loss_type": "jsd"}, "entropy_loss_type"),
        ({"entropy_loss_type": Kind.reverse_kl}, "target_format"),
        ({"divisor": 0}, "divisor"),
        ({"temperature": 0.0}, "temperature"),
        ({"z": 0.3}, "z must"),
        ({"grad_logits": torch.ones(4, 2, 8)}, "grad_logits"),
        ({"target": torch.tensor([0, 8])}, "labels"),
    ],
)
def test_bad_input_is_named_and_leaves_the_earlier_gradient(options, message):
    arguments = {"target": torch.tensor([0, 7]), "grad_logits": torch.ones(2, 8), **options}
    with pytest.raises((TypeError, ValueError), match=message):
        triton_loss(torch.zeros(2, 8), loss_mask=None, grad_output=1.0, **arguments)
    assert (arguments["grad_logits"] == 1).all()


@pytest.mark.parametrize("sequence_parallel_logits", [False, True])
def test_the_old_reverse_kl_as_its_head_calls_it(sequence_parallel_logits):
    case = Case("cpu", "reverse_kl", "logits")
    loss, gradient = fast_llm.reverse_kl_forward_backward(
        case.logits,
        case.target,
        case.weights != 0,
        grad_output=5.0,
        group=None,
        logits_scale_factor=SCALE,
        teacher_softmax_temperature=TEMPERATURE,
        target_format=TargetFormat.logits,
        sequence_parallel_logits=sequence_parallel_logits,
    )
    expected = case.counted_sum(case.losses) / 6
    assert relative_error(loss, expected) < 2e-5
    assert relative_error(gradient, case.gradient(5 * expected)) < 2e-5
