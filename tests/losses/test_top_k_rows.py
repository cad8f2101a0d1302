"""A teacher's top-k rows in the forms that samplers and savers write."""

import math

import pytest
import torch

import megatron_xent as mx
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels import reference as plain_torch
from megatron_xent.kernels.tables import BAD, IGNORED
from tests.support import reference
from tests.support.reference import KINDS, assert_gradients, assert_values, make_problem, uneven

FIRST, SECOND, INF = math.log(0.6), math.log(0.3), math.inf
LOWEST = torch.finfo(torch.float32).min
VOCAB, K = 200, 6


def base_row(device):
    return torch.tensor([[0.0, 1, 2, 3]], device=device, requires_grad=True)


def one_row(device, ids, log_probs):
    ids = torch.tensor([ids], device=device, dtype=torch.int64)
    return mx.TopK(ids, torch.tensor([log_probs], device=device))


SAME_TEACHER = {
    "no filler": ([3, 2], [FIRST, SECOND]),
    "TRL": ([3, 2, 0], [FIRST, SECOND, -INF]),
    "TRL, twice": ([3, 2, 0, 0], [FIRST, SECOND, -INF, -INF]),
    "Megatron": ([3, 2, 131071, 131071], [FIRST, SECOND, -1000, -1000]),
    "vLLM's server": ([3, 2, 1, 0], [FIRST, SECOND, -9999, -9999]),
    "vLLM's sampler": ([2, 3, 2], [SECOND, FIRST, SECOND]),
    "SGLang": ([3, 2, 0, 1], [FIRST, SECOND, LOWEST, LOWEST]),
    "a real id as filler": ([3, 2, 3, 2], [-INF, SECOND, FIRST, -1000]),
    "negative ids": ([-100, 3, -(2**63), 2, -1], [-INF, FIRST, -104, SECOND, math.nan]),
    "a union of lists": ([3, 2, 3, 3, 2], [FIRST, SECOND, FIRST, FIRST, SECOND]),
    "a copy in bf16": ([3, 2, 2], [FIRST, SECOND, torch.tensor(SECOND).bfloat16().item()]),
    "the teacher's padding": ([3, 2, 5, 4], [FIRST, SECOND, -25, -30]),
}


@pytest.mark.parametrize("form", SAME_TEACHER)
@pytest.mark.parametrize(("kind", "value"), [("forward_kl", 0.010918), ("reverse_kl", 0.010467)])
@pytest.mark.slow_if("triton-reverse_kl")
def test_fillers_and_copies_change_nothing(device, form, kind, value):
    values, exact = base_row(device), reference.exact_leaf(base_row(device))
    teacher, clean = (one_row(device, *SAME_TEACHER[name]) for name in (form, "no filler"))
    loss = mx.distillation_loss(mx.DenseLogits(values), teacher, kind=kind).loss
    expected = reference.top_k_divergence(kind, exact, clean.ids, clean.log_probs).sum()
    torch.autograd.backward([loss, expected])
    assert loss.item() == pytest.approx(value, abs=1e-6)
    assert_gradients([values], [exact])


def test_a_log_prob_just_over_the_limit_is_real(device):
    teacher, exact = one_row(device, [3, 2, 0], [FIRST, SECOND, -103.5]), base_row(device).double()
    loss = mx.distillation_loss(mx.DenseLogits(base_row(device)), teacher, kind="reverse_kl").loss
    expected = reference.top_k_divergence("reverse_kl", exact, teacher.ids, teacher.log_probs)
    assert_values(loss, expected[0], torch.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_if("triton-cross_entropy", "triton-forward_kl", "triton-jsd", "triton-total")
def test_a_batch_with_every_form(device, kind):
    """Labels fall on a copy, on a filler's id and on a row without a teacher."""
    problem = make_problem((8,), 32, VOCAB, torch.bfloat16, device)
    theirs = make_problem((8,), 16, VOCAB, torch.float32, device, seed=4).logits().detach()
    log_probs, ids = theirs.log_softmax(-1).topk(K)
    exact, labels = problem.exact(), problem.labels
    divergence = reference.top_k_divergence(kind, exact.logits(), ids, log_probs)

    labels[0], labels[6:] = ids[0, 2], -100
    fillers = torch.stack([labels, labels * 0, labels * 0 + 131071], 1)
    ids = torch.cat([ids[:, 2:3], ids, fillers], 1)
    log_probs = torch.cat([log_probs[:, 2:3], log_probs, log_probs.new_full((8, 3), -1e3)], 1)
    log_probs[5] = -INF
    ids[6], log_probs[6] = 0, 0  # as verl pads a sequence
    ids[7], log_probs[7] = -(2**31), math.nan  # as `torch.empty` may
    order = uneven(ids).argsort(1)
    teacher = mx.TopK(ids.gather(1, order).int(), log_probs.gather(1, order))

    student, mixing = mx.LinearLogits(*problem.inputs), {"labels": labels, "label_weight": 0.25}
    losses = mx.distillation_loss(student, teacher, kind=kind, reduction="none", **mixing).loss
    expected = 0.75 * divergence * (torch.arange(8, device=device) < 5)
    expected = expected + 0.25 * reference.cross_entropy(exact.logits(), labels)
    torch.autograd.backward([losses, expected], [uneven(losses), uneven(losses).double()])
    assert_values(losses, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("row", [([], []), ([0] * 4, [-INF] * 4), ([-1, -1], [0.0, 0.0])])
@pytest.mark.slow_if("triton-row1", "triton-row2-cross", "triton-row2-reverse")
def test_a_row_of_fillers_has_no_divergence(device, kind, row):
    values = base_row(device)
    loss = mx.distillation_loss(mx.DenseLogits(values), one_row(device, *row), kind=kind).loss
    loss.backward()
    assert loss == 0 and not values.grad.any()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.uint16, torch.uint32])
def test_narrow_ids_whose_filler_has_wrapped(device, dtype):
    teacher = one_row(device, [3, 2, -1], [FIRST, SECOND, -1000])
    teacher = mx.TopK(teacher.ids.to(dtype), teacher.log_probs)
    loss = mx.distillation_loss(mx.DenseLogits(base_row(device)), teacher).loss
    assert loss.item() == pytest.approx(0.010918, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_that_lifts_the_sum_over_1(kind, dtype):
    values, theirs = (8 * uneven(torch.empty(64, 12), seed) for seed in (1, 2))
    log_probs, ids = theirs.log_softmax(1).topk(K)
    log_probs = log_probs.to(dtype)
    assert (log_probs.double().exp().sum(1) > 1).any()
    sampled_first = mx.TopK(*(torch.cat([x[:, :1], x], 1) for x in (ids, log_probs)))
    result = mx.distillation_loss(
        mx.DenseLogits(values), sampled_first, kind=kind, reduction="none"
    )
    expected = reference.top_k_divergence(kind, values.double(), ids, log_probs)
    assert_values(result.loss, expected, torch.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_the_teachers_padding_is_cut_off_as_from_its_logits(kind):
    values = uneven(torch.empty(1, 5)).double()
    theirs = torch.tensor([[4, 3, 2, -5, -6, -3.5, -4]], dtype=torch.float64)
    log_probs, ids = theirs.log_softmax(1).topk(6)
    student = mx.DenseLogits(values)
    loss = mx.distillation_loss(student, mx.TopK(ids, log_probs), kind=kind).loss
    assert_values(loss, reference.divergence(kind, values, theirs[:, :5])[0], torch.float64)


@pytest.mark.parametrize("top_k", [K, 23])
def test_the_top_k_of_token_stats_is_a_teacher(device, top_k):
    """With a token that only the teacher ignored, and with more ids than there are."""
    problem, model = (make_problem((4,), 16, 24, torch.float32, device, seed=s) for s in (0, 4))
    mask, exact = torch.tensor([1, 0, 1, 1], device=device), problem.exact()
    student, teacher = (mx.LinearLogits(*it.inputs, vocab_size=20) for it in (problem, model))
    top = mx.token_stats(teacher, None, loss_mask=mask, top_k=top_k).top_k
    losses = mx.distillation_loss(student, top, reduction="none").loss
    z, theirs = exact.logits(vocab_size=20), model.exact().logits(vocab_size=20).detach()
    if top_k > 20:
        expected = reference.divergence("forward_kl", z, theirs) * mask
    else:
        log_probs, ids = theirs.log_softmax(1).topk(top_k)
        expected = reference.top_k_divergence("forward_kl", z, ids, log_probs) * mask
    torch.autograd.backward([losses, expected], [uneven(losses), uneven(losses).double()])
    assert_values(losses, expected, torch.float32)
    assert_gradients(problem.inputs, exact.inputs)
    assert top.log_probs.requires_grad and model.weight.grad is None


@pytest.mark.parametrize("row", [([3, 3], [0.0, 0.0]), ([3, 3, 2], [0.0, 0.0, -60.0])])
def test_a_sampled_token_that_is_certain(device, row):
    loss = mx.distillation_loss(mx.DenseLogits(base_row(device)), one_row(device, *row)).loss
    assert loss.item() == pytest.approx(0.440190, abs=1e-4)


@pytest.mark.parametrize(
    ("ids", "log_probs", "message"),
    [
        ([2, 3, 2], [-1.3, FIRST, SECOND], r"ids must not be repeated .* got 2 at index \[0, 2\]"),
        ([0, 0, 0], [0.0, 0, 0], "ids must not be repeated .* as a filler .* got 0"),
        ([3, 2, 0, 0], [FIRST, SECOND, 0, 0], "ids must not be repeated .* as a filler .* got 0"),
        ([3, 4], [FIRST, -6.0], r"ids must be in \[0, 4\) .* got 4"),
        ([3, -2], [FIRST, -30.0], r"ids must be in \[0, 4\) .* got -2"),
        ([3, 2], [FIRST, math.nan], "log_probs must be log-probabilities.* got nan"),
        ([3, 3, 2], [17.0, 17, 12], "log_probs must be log-probabilities.* got 17"),
    ],
)
def test_contradictions_are_refused_unless_ignored(device, ids, log_probs, message):
    values, teacher = base_row(device), one_row(device, ids, log_probs)
    loss = mx.distillation_loss(mx.DenseLogits(values), teacher).loss
    with pytest.raises(ValueError, match=message):
        loss.backward()
    assert loss.isnan() and values.grad is None
    loss = mx.distillation_loss(
        mx.DenseLogits(values), teacher, loss_mask=torch.zeros(1, device=device)
    ).loss
    loss.backward()
    assert loss == 0 and not values.grad.any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_if("triton-cross_entropy", "triton-forward_kl", "triton-reverse_kl")
def test_a_long_row_with_copies_far_apart(device, kind):
    """Longer than the kernels' tiles. The first label is listed, and the second is not."""
    problem = make_problem((3,), 32, VOCAB, torch.float32, device)
    theirs = make_problem((3,), 16, VOCAB, torch.float32, device, seed=4).logits().detach()
    (log_probs, ids), exact = theirs.log_softmax(-1).topk(70), problem.exact()
    labels = torch.stack([ids[0, 68], theirs[1].argmin(), ids[2, 0]])
    order = uneven(torch.empty(90, device=device)).argsort() % 70
    teacher, mixing = mx.TopK(ids[:, order], log_probs[:, order]), {"label_weight": 0.25}
    student = mx.LinearLogits(*problem.inputs, softcap=9.0, temperature=0.7)
    result = mx.distillation_loss(
        student, teacher, kind=kind, labels=labels, reduction="none", **mixing
    )
    z = exact.logits(softcap=9.0, temperature=0.7)
    expected = 0.75 * reference.top_k_divergence(kind, z, ids, log_probs)
    expected = expected + 0.25 * reference.cross_entropy(z, labels)
    torch.autograd.backward([result.loss, expected], [uneven(labels), uneven(labels).double()])
    assert_values(result.loss, expected, torch.float32)
    assert_gradients(problem.inputs, exact.inputs)


def test_the_kernel_finds_the_faults_that_plain_torch_does(triton_device):
    torch.manual_seed(0)
    ids = torch.rand(12, VOCAB).argsort(1)[:, :70].contiguous()
    log_probs = torch.randn(12, 71).log_softmax(1)[:, :70].contiguous()
    ids[1:5, 69], log_probs[1:3, 69] = ids[1:5, 2], log_probs[1:3, 2]
    log_probs[2, 40], log_probs[4, 2], log_probs[5, 33] = -0.1, math.nan, INF
    ids[6, 50], ids[7, 64], ids[8, 31] = VOCAB, 2**32 + ids[7, 0], -2
    log_probs[6, 50], log_probs[7, 64] = -2, -20
    ids[9:11], log_probs[9:11] = 5, 0
    labels = ids[:, 66].index_fill(0, torch.tensor([10]), IGNORED)
    given = [x.to(triton_device) for x in (ids, log_probs, labels)]
    rows, faults = kernels_for(given[1]).read_top_k(*given, VOCAB)
    expected_rows, expected_faults = plain_torch.read_top_k(*given, VOCAB)
    torch.testing.assert_close(faults, expected_faults)
    is_good = rows.rest_labels != BAD
    assert is_good.nonzero()[:, 0].tolist() == [0, 1, 7, 10, 11]
    torch.testing.assert_close(rows.pick(is_good), expected_rows.pick(is_good), rtol=0, atol=1e-14)


def test_an_overflow_shows_in_its_token_alone_unless_that_gets_no_gradient(device):
    values = uneven(torch.empty(4, 9, device=device))
    values[1, 2], values[2, 7], values[3, 2] = INF, math.nan, math.nan
    teacher = mx.TopK(*(x.expand(4, 2) for x in vars(one_row(device, [3, 2], [-1.0, -2])).values()))
    student = mx.DenseLogits(values.requires_grad_())
    losses = mx.distillation_loss(student, teacher, reduction="none").loss
    losses.backward(torch.tensor([1.0, 1, 1, 0], device=device))
    assert losses.isnan().tolist() == [False, True, True, True]
    assert values.grad.isfinite().all(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("overflow", [math.nan, INF])
def test_an_upstream_overflow_shows_where_the_student_has_masked_all_other_ids(device, overflow):
    problem = make_problem((2,), 16, 40, torch.bfloat16, device)
    bias = torch.full((40,), -INF, device=device).index_fill(0, torch.arange(2, device=device), 0)
    row = one_row(device, [0, 1], [math.log(0.75), math.log(0.25)])
    teacher = mx.TopK(row.ids.expand(2, 2), row.log_probs.expand(2, 2))
    loss = mx.distillation_loss(mx.LinearLogits(problem.hidden, problem.weight, bias=bias), teacher)
    loss.loss.backward(torch.tensor(overflow, device=device))
    assert not problem.hidden.grad.isfinite().any() and not problem.weight.grad[:2].isfinite().any()
