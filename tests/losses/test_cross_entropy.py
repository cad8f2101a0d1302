"""Cross-entropy against the unsharded layer in fp64."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch

import megatron_xent as mx
from megatron_xent._backward import products
from megatron_xent._inputs.tokens import count_tokens
from megatron_xent._losses.cross_entropy import run_cross_entropy
from megatron_xent._plan.head import make_head
from megatron_xent.kernels.tables import Wanted
from tests.support import reference
from tests.support.reference import (
    DTYPES,
    ROOMY,
    assert_gradients,
    assert_values,
    make_problem,
    relative_error,
    tight_budget,
    uneven,
)
from tests.support.schedules import schedule_of


def compare(problem, budget=ROOMY, loss_options=None, **options):
    loss_options, exact = loss_options or {}, problem.exact()
    logits = mx.LinearLogits(
        *problem.inputs[:2], bias=problem.bias, memory_budget=budget, **options
    )
    losses = mx.cross_entropy(logits, problem.labels, reduction="none", **loss_options)
    expected = reference.cross_entropy(exact.logits(**options), problem.labels, **loss_options)
    upstream = uneven(losses)
    losses.backward(upstream.to(losses.dtype))
    expected.backward(upstream.double())
    assert_values(losses, expected, problem.weight.dtype)
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("schedule", ["keep", "recompute"])
def test_matches_fp64(device, dtype, schedule):
    problem = make_problem((45, 3), 80, 1100, dtype, device)
    problem.labels[7] = -100
    budget = ROOMY if schedule == "keep" else tight_budget(problem)
    chosen = schedule_of(partial(compare, problem, budget))
    assert chosen.startswith(schedule)


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize(
    ("options", "loss_options"),
    [
        ({"temperature": 0.6, "vocab_size": 1001}, {"z_loss": 0.01}),
        ({"softcap": 8.0, "temperature": 1.5}, {}),
        ({"vocab_size": 700}, {"label_smoothing": 0.2}),
        ({"softcap": 8.0}, {"label_smoothing": 0.1, "z_loss": 0.01}),
    ],
)
def test_options(device, options, loss_options, tight):
    vocab_size = options.get("vocab_size")
    problem = make_problem(
        (70,), 48, 1100, torch.bfloat16, device, bias=True, vocab_size=vocab_size
    )
    problem.labels[5] = -100
    compare(problem, tight_budget(problem) if tight else ROOMY, loss_options, **options)
    if vocab_size:
        assert not problem.weight.grad[vocab_size:].any()
        assert not problem.bias.grad[vocab_size:].any()


@pytest.mark.parametrize("tight", [False, True])
def test_logits_far_apart(device, tight):
    """Tiles that top the label by hundreds take their own base, and are rescaled."""
    problem = make_problem((40,), 48, 1100, torch.bfloat16, device)
    compare(problem, tight_budget(problem) if tight else ROOMY, temperature=0.05)


@pytest.mark.parametrize("tight", [False, True])
def test_a_common_offset_does_not_leak_into_the_gradient(device, tight):
    problem = make_problem((64,), 64, 1100, torch.bfloat16, device)
    problem.shift_logits(-100)
    compare(problem, tight_budget(problem) if tight else ROOMY)


@pytest.mark.parametrize(("offset", "gemms"), [(0, 2), (-100, 4)])
def test_a_large_offset_shortens_the_sums_of_dx(triton_device, monkeypatch, offset, gemms):
    problem = make_problem((16,), 64, 4200, torch.bfloat16, triton_device)
    problem.shift_logits(offset)
    spy = Mock(wraps=products.matmul_into)
    monkeypatch.setattr(products, "matmul_into", spy)
    compare(problem)
    assert spy.call_count == gemms


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
def test_loss_mask_weights_tokens(device, reduction, mask_dtype):
    problem = make_problem((4, 5), 16, 50, torch.float32, device)
    mask = (torch.arange(20, device=device).view(5, 4).T % 3 * 1.5).to(mask_dtype)
    problem.labels[0, 1] = -100
    exact = problem.exact()
    unchecked = problem.labels.masked_fill(mask == 0, 10**9)
    loss = mx.linear_cross_entropy(*problem.inputs, unchecked, loss_mask=mask, reduction=reduction)
    expected = reference.cross_entropy(exact.logits(), problem.labels) * mask
    if reduction != "none":
        weight = (mask * (problem.labels >= 0)).sum() if reduction == "mean" else 1
        expected = expected.sum() / weight
    loss.sum().backward()
    expected.sum().backward()
    assert_values(loss, expected, torch.float32)
    assert_gradients(problem.inputs, exact.inputs)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "wide rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    problem = make_problem((9, 4), 48, 700, torch.bfloat16, device)
    relaid = LAYOUTS[layout]
    problem.hidden = relaid(problem.hidden.detach()).requires_grad_()
    problem.weight = relaid(problem.weight.detach()).requires_grad_()
    before = [x.clone() for x in (*problem.inputs, problem.labels)]
    exact = problem.exact()
    labels = relaid(problem.labels.int())
    budget = tight_budget(problem)
    losses = mx.linear_cross_entropy(
        *problem.inputs, labels, reduction="none", memory_budget=budget
    )
    expected = reference.cross_entropy(exact.logits(), problem.labels)
    losses.backward(relaid(uneven(losses)))
    expected.backward(uneven(losses).double())
    assert_values(losses, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs)
    assert all(map(torch.equal, before, (*problem.inputs, labels.long())))


@pytest.mark.parametrize("tight", [False, True])
def test_second_backward(device, tight):
    problem = make_problem((30,), 32, 900, torch.bfloat16, device)
    exact, budget = problem.exact(), tight_budget(problem) if tight else ROOMY
    losses = mx.linear_cross_entropy(
        *problem.inputs, problem.labels, reduction="none", memory_budget=budget
    )
    expected = reference.cross_entropy(exact.logits(), problem.labels)
    for seed in range(3):
        upstream = uneven(losses, seed)
        ours = torch.autograd.grad(losses, problem.inputs, upstream, retain_graph=True)
        theirs = torch.autograd.grad(expected, exact.inputs, upstream.double(), retain_graph=True)
        assert max(map(relative_error, ours, theirs)) < 4e-3


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_only_one_input_is_trained(device, trained):
    problem = make_problem((30,), 32, 300, torch.bfloat16, device, bias=True)
    exact = problem.exact()
    for index, tensor in enumerate(problem.inputs):
        tensor.requires_grad_(index == trained)
    mx.linear_cross_entropy(*problem.inputs[:2], problem.labels, bias=problem.bias).backward()
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    assert_gradients([problem.inputs[trained]], [exact.inputs[trained]])


@pytest.mark.parametrize("main_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tight", [False, True])
def test_adds_into_main_grad(device, main_dtype, tight):
    problem = make_problem((30,), 32, 900, torch.bfloat16, device, vocab_size=890)
    exact, weight = problem.exact(), problem.weight
    weight.main_grad = uneven(weight).to(main_dtype) * 1e-3
    before = weight.main_grad.clone()
    loss = mx.linear_cross_entropy(
        *problem.inputs,
        problem.labels,
        vocab_size=890,
        accumulate_into_main_grad=True,
        memory_budget=tight_budget(problem) if tight else ROOMY,
    )
    assert torch.equal(weight.main_grad, before)
    loss.backward()
    reference.cross_entropy(exact.logits(vocab_size=890), problem.labels).mean().backward()
    assert relative_error(weight.main_grad, exact.weight.grad + before) < 4e-3
    assert torch.equal(weight.main_grad[890:], before[890:])
    assert weight.grad_added_to_main_grad and not weight.grad.any()


def test_autocast_trains_fp32_parameters(device):
    problem = make_problem((30,), 32, 300, torch.bfloat16, device)
    exact = problem.exact()
    masters = [x.detach().float().requires_grad_() for x in problem.inputs]
    with torch.autocast(device.type, torch.bfloat16):
        mx.linear_cross_entropy(*masters, problem.labels).backward()
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    assert_gradients(masters, exact.inputs, 4e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    problem = make_problem((30,), 32, 300, torch.bfloat16, device)
    exact = problem.exact()
    torch.utils.checkpoint.checkpoint(
        mx.linear_cross_entropy, *problem.inputs, problem.labels, use_reentrant=reentrant
    ).backward()
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    assert_gradients(problem.inputs, exact.inputs)


def test_writing_to_an_input_before_backward_is_an_error(device):
    problem = make_problem((4,), 16, 30, torch.float32, device)
    loss = mx.linear_cross_entropy(*problem.inputs, problem.labels)
    with torch.no_grad():
        problem.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_predictions_come_with_the_loss(device):
    problem = make_problem((5, 3), 16, 300, torch.float32, device)
    logits = mx.LinearLogits(*problem.inputs)
    tokens = count_tokens(logits, problem.labels, -100)
    _, results = run_cross_entropy(
        make_head(logits, tokens), tokens, Wanted(loss=True, argmax=True, shard_max=True), "none"
    )
    top, argmax = problem.exact().logits().flatten(0, 1).max(-1)
    assert torch.equal(results.argmax, argmax)
    assert torch.equal(results.shard_argmax, argmax)
    assert_values(results.shard_max, top.detach(), torch.float32)


def test_fp16_without_a_loss_scale_is_no_worse_than_stock(triton_device):
    """Most of the gradient underflows, which must not take the label's part with it."""
    problem = make_problem((8,), 32, 8192, torch.float16, triton_device)
    with torch.no_grad():
        problem.weight *= 0.2
    exact = problem.exact()
    (mx.linear_cross_entropy(*problem.inputs, problem.labels, reduction="sum") / 4096).backward()
    (reference.cross_entropy(exact.logits(), problem.labels).sum() / 4096).backward()
    stock_loss = reference.cross_entropy(problem.logits().float(), problem.labels).sum() / 4096
    stock_error = relative_error(
        *torch.autograd.grad(stock_loss, problem.hidden), exact.hidden.grad
    )
    assert relative_error(problem.hidden.grad, exact.hidden.grad) < 1.1 * stock_error


def test_second_derivatives_are_refused(device):
    problem = make_problem((4,), 16, 30, torch.float32, device)
    loss = mx.linear_cross_entropy(*problem.inputs, problem.labels)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(loss, problem.hidden, create_graph=True)


def test_autocast_with_main_grad(device):
    problem = make_problem((30,), 32, 300, torch.bfloat16, device)
    exact, weight = problem.exact(), problem.weight.detach().float().requires_grad_()
    weight.main_grad, weight.sparse_placeholder_grad = torch.zeros_like(weight), True
    with torch.autocast(device.type, torch.bfloat16):
        options = {"accumulate_into_main_grad": True}
        mx.linear_cross_entropy(problem.hidden, weight, problem.labels, **options).backward()
    reference.cross_entropy(exact.logits(), problem.labels).mean().backward()
    assert relative_error(weight.main_grad, exact.weight.grad) < 4e-3


def test_a_gpu_without_tma(triton_device, monkeypatch):
    """Ampere's kernels load and store through pointers."""
    from megatron_xent.kernels.gpu import tile_table
    from tests.support.interpreter import AMPERE

    monkeypatch.setattr(tile_table, "gpu_of", lambda _: AMPERE)
    problem = make_problem((131,), 80, 1001, torch.bfloat16, triton_device)
    compare(problem, tight_budget(problem))
    teacher = make_problem((131,), 48, 1001, torch.bfloat16, triton_device, seed=1)
    with torch.no_grad():
        models = (mx.LinearLogits(*model.inputs) for model in (problem, teacher))
        exact = (model.exact().logits() for model in (problem, teacher))
        expected = reference.divergence("forward_kl", *exact).mean()
        assert_values(mx.distillation_loss(*models).loss, expected, torch.bfloat16)


@pytest.mark.gpu
def test_fp32_follows_the_tf32_setting(set_tf32):
    problem = make_problem((64,), 48, 300, torch.float32, "cuda")
    expected = reference.cross_entropy(problem.exact().logits(), problem.labels)

    def worst_error(allow_tf32):
        set_tf32(allow_tf32)
        losses = mx.linear_cross_entropy(*problem.inputs, problem.labels, reduction="none")
        return (losses - expected).abs().max()

    assert worst_error(False) < 1e-4 < worst_error(True) < 5e-2


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_weight_of_an_ignored_label_may_be_nan(device, reduction):
    values = torch.arange(4.0, device=device).repeat(2, 1).requires_grad_()
    labels, mask = (torch.tensor(it, device=device) for it in ([3, -100], [1, torch.nan]))
    loss = mx.cross_entropy(mx.DenseLogits(values), labels, loss_mask=mask, reduction=reduction)
    loss.sum().backward()
    assert loss.sum().item() == pytest.approx(0.440190, abs=1e-6) and not values.grad[1].any()
