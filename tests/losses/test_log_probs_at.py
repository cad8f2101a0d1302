"""Log-probabilities at listed ids against the unsharded layer in fp64."""

import math

import pytest
import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.reference import (
    DTYPES,
    ROOMY,
    assert_gradients,
    assert_values,
    exact_leaf,
    make_lists,
    make_problem,
    relative_error,
    tight_budget,
    uneven,
)
from tests.support.schedules import count_logits_computed


def awkward_ids(problem, vocab_size):
    """Each token's likeliest, its label twice, a repeat, padding, and the first and last ids."""
    top = problem.exact().logits(vocab_size=vocab_size).topk(3).indices
    labels = problem.labels.clamp(min=0)[..., None]
    fixed = labels.new_tensor([-1, 0, vocab_size - 1]).expand_as(top)
    return torch.cat([top, labels, fixed, top[..., 1:2], labels], -1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("softcap", [None, 9.0])
@pytest.mark.slow_if(
    "float16", "triton-9.0-True", "triton-None-True-dtype2", "triton-9.0-False-dtype2"
)
def test_matches_fp64_beside_the_other_statistics(device, dtype, tight, softcap):
    problem = make_problem((10, 2), 48, 700, dtype, device, bias=True, vocab_size=690)
    problem.labels[3] = -100
    exact, ids, counted = problem.exact(), awkward_ids(problem, 690), problem.labels >= 0
    temperature = 0.6 + torch.arange(20, device=device).view(2, 10).T / 20
    options = {"temperature": temperature, "vocab_size": 690, "softcap": softcap}
    budget = tight_budget(problem) if tight else ROOMY
    logits = mx.LinearLogits(
        *problem.inputs[:2], bias=problem.bias, memory_budget=budget, **options
    )
    strided = ids.int().transpose(0, 2).contiguous().transpose(0, 2)
    stats = mx.token_stats(logits, problem.labels, entropy=True, log_probs_at=strided)

    z = exact.logits(**options)
    ours = stats.log_probs_at, stats.log_prob, stats.entropy
    theirs = (
        reference.log_probs_at(z, ids.where(counted[..., None], -1)),
        reference.log_prob(z, problem.labels),
        reference.entropy(z) * counted,
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert_values(actual, expected, dtype)
    assert torch.equal(stats.log_probs_at[..., 3], stats.log_prob)
    assert stats.argmax is None and stats.top_k is None
    for side in (ours, theirs):
        torch.autograd.backward(side, [uneven(x, seed).to(x.dtype) for seed, x in enumerate(side)])
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("asked", ["log_probs_at", "top_k"])
@pytest.mark.parametrize("margin", [6.0, 11.0, 25.0])
@pytest.mark.parametrize("offset", [0.0, -30.0])
@pytest.mark.slow_if("triton-0.0")
def test_a_confident_token_keeps_its_gradient_without_a_label(device, asked, margin, offset):
    problem = make_problem((8,), 64, 300, torch.bfloat16, device)
    peaks = problem.weight.detach()[problem.labels].float()
    problem.hidden.data.copy_(margin * 2 * peaks / peaks.square().sum(1, keepdim=True))
    problem.shift_logits(offset)
    exact, ids = problem.exact(), problem.labels[:, None]
    logits = mx.LinearLogits(*problem.inputs)
    if asked == "top_k":
        log_probs = mx.token_stats(logits, None, top_k=1).top_k.log_probs
    else:
        log_probs = mx.token_stats(logits, None, log_probs_at=ids).log_probs_at
    z = exact.logits()
    # log_softmax itself would cancel.
    lead = z.scatter(1, ids, -math.inf).logsumexp(1, keepdim=True) - z.gather(1, ids)
    expected = -lead.exp().log1p()
    torch.testing.assert_close(log_probs.double(), expected, rtol=5e-3, atol=0)
    log_probs.backward(uneven(log_probs))
    expected.backward(uneven(log_probs).double())
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


def test_a_close_teacher_keeps_its_gradient(device):
    """The gradient at a listed id is t - p, a hundredth of either."""
    problem = make_problem((24,), 64, 300, torch.bfloat16, device)
    exact = problem.exact()
    z = exact.logits(temperature=0.5)
    teacher, ids = (z.detach() + 0.01 * uneven(z)).softmax(1).topk(40)
    stats = mx.token_stats(
        mx.LinearLogits(*problem.inputs, temperature=0.5), None, log_probs_at=ids
    )
    stats.log_probs_at.backward(teacher.float())
    reference.log_probs_at(z, ids).backward(teacher.float().double())
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("form", ["linear", "dense"])
@pytest.mark.parametrize("support", ["lists", "mask"])
def test_a_support_does_not_reach_them(device, form, support):
    problem = make_problem((4,), 32, 900, torch.float32, device)
    lists, mask = make_lists(problem.labels, [3, 0, 800, 20], 900)
    ids, exact = awkward_ids(problem, 900), problem.exact()
    ours, theirs, logits, z = (
        problem.inputs,
        exact.inputs,
        mx.LinearLogits(*problem.inputs),
        exact.logits(),
    )
    if form == "dense":
        ours = [problem.logits().detach().requires_grad_()]
        theirs = [z := exact_leaf(ours[0])]
        logits = mx.DenseLogits(ours[0])
    asked = {"log_probs_at": ids, "top_k": 3}
    stats = mx.token_stats(
        logits, problem.labels, support=lists if support == "lists" else mask, **asked
    )
    free = mx.token_stats(logits, problem.labels, **asked)
    assert torch.equal(stats.log_probs_at, free.log_probs_at)
    assert torch.equal(stats.top_k.log_probs, free.top_k.log_probs)
    (stats.log_probs_at * uneven(ids)).sum().add(stats.log_prob.sum()).backward()
    among = reference.log_prob(z, problem.labels, mask)
    (reference.log_probs_at(z, ids) * uneven(ids)).sum().add(among.sum()).backward()
    assert_gradients(ours, theirs)


def test_they_add_no_gemm_and_ignored_tokens_cost_none(device, monkeypatch):
    problem = make_problem((16,), 32, 300, torch.bfloat16, device)
    computed = count_logits_computed(monkeypatch, problem.hidden)
    mask = torch.arange(16, device=device) % 2 * 0.25
    ids = awkward_ids(problem, 300).where(mask[:, None] > 0, 10**6)
    problem.hidden.data[0] = math.nan
    logits = mx.LinearLogits(*problem.inputs)
    stats = mx.token_stats(logits, None, loss_mask=mask, log_probs_at=ids, top_k=2)
    upstream = torch.ones_like(stats.log_probs_at).masked_fill((ids < 0) | (ids >= 300), math.nan)
    torch.autograd.backward([stats.log_probs_at, stats.top_k.log_probs.sum()], [upstream, None])
    assert computed() == 8 * 300
    assert stats.log_prob is None and (stats.top_k.ids[::2] == -1).all()
    assert not stats.log_probs_at[::2].any() and not stats.top_k.log_probs[::2].any()
    assert problem.weight.grad.isfinite().all() and not problem.hidden.grad[::2].any()
    unmasked = mx.token_stats(logits, None, log_probs_at=ids.clamp(max=299))
    assert torch.equal(stats.log_probs_at[1::2], unmasked.log_probs_at[1::2])


def test_a_long_list_with_repeats_far_apart(device):
    """Longer than the kernels' tiles. Only the first token's list repeats."""
    problem = make_problem((3,), 32, 300, torch.float32, device)
    exact, ids = problem.exact(), uneven(torch.empty(3, 300, device=device)).argsort(1)[:, :70]
    ids[0, 40::10], ids[0, 69], ids[0, 1::32] = ids[0, 3].item(), -1, problem.labels[0]
    logits = mx.LinearLogits(*problem.inputs, softcap=9.0)
    ours = mx.token_stats(logits, problem.labels, log_probs_at=ids).log_probs_at
    expected = reference.log_probs_at(exact.logits(softcap=9.0), ids)
    upstream = uneven(ids.T).T
    torch.autograd.backward([ours, expected], [upstream, upstream.double()])
    assert_values(ours, expected, torch.float32)
    assert_gradients(problem.inputs, exact.inputs)


def test_a_logit_that_was_masked_with_a_number_keeps_it(device):
    values, ids = torch.tensor([[0, -1e9]], device=device), torch.tensor([[1]], device=device)
    stats = mx.token_stats(mx.DenseLogits(values), log_probs_at=ids)
    assert stats.log_probs_at.item() == pytest.approx(-1e9)


def test_results_may_be_written_to_before_backward(device):
    problem = make_problem((6,), 32, 300, torch.float32, device)
    exact, ids = problem.exact(), awkward_ids(problem, 300)
    expected = reference.log_probs_at(exact.logits(), ids.clone()).clamp(min=-5)
    stats = mx.token_stats(mx.LinearLogits(*problem.inputs), None, log_probs_at=ids)
    ids.zero_()
    stats.log_probs_at.clamp_(min=-5).sum().backward()
    expected.sum().backward()
    assert relative_error(problem.weight.grad, exact.weight.grad) < 2e-5


@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
def test_no_tokens_or_no_ids(device, shape):
    problem = make_problem(shape[:1], 16, 40, torch.bfloat16, device)
    ids = torch.zeros(shape, dtype=torch.long, device=device)
    stats = mx.token_stats(mx.LinearLogits(*problem.inputs), None, log_probs_at=ids)
    stats.log_probs_at.sum().backward()
    assert stats.log_probs_at.shape == shape and not problem.weight.grad.any()


@pytest.mark.parametrize("bad", [-2, 290])
def test_an_id_outside_the_vocabulary_raises_before_main_grad_is_touched(device, bad):
    problem = make_problem((4,), 16, 300, torch.bfloat16, device, vocab_size=290)
    problem.weight.main_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    logits = mx.LinearLogits(*problem.inputs, vocab_size=290, accumulate_into_main_grad=True)
    ids = torch.tensor([[1, 2], [3, bad], [4, 5], [6, -1]], device=device)
    stats = mx.token_stats(logits, None, log_probs_at=ids)
    assert stats.log_probs_at.isnan().all(1).tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match=rf"log_probs_at must be in \[0, 290\).*got {bad} at"):
        stats.log_probs_at.sum().backward()
    assert not problem.weight.main_grad.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"log_probs_at": torch.zeros(4, dtype=torch.long)}, ValueError, "log_probs_at has shape"),
        ({"log_probs_at": torch.zeros(4, 2)}, TypeError, "log_probs_at has dtype"),
        ({"log_probs_at": [[0]] * 4}, TypeError, "log_probs_at must be a tensor"),
        ({"top_k": 0}, ValueError, "top_k must be"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"loss_mask": torch.ones(3)}, ValueError, "loss_mask has shape"),
        ({"support": torch.ones(4, 9, dtype=torch.bool)}, ValueError, "support .* needs labels"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        mx.token_stats(mx.DenseLogits(torch.zeros(4, 9)), None, **options)
