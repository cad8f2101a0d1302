"""Distillation against both models' logits in fp64."""

import math

import pytest
import torch

import megatron_xent as mx
from megatron_xent._plan.fp8_offer import ForcedFp8
from tests.support import reference
from tests.support.reference import (
    DTYPES,
    KINDS,
    ROOMY,
    assert_gradients,
    assert_values,
    exact_leaf,
    make_problem,
    relative_error,
    uneven,
)

TEACHERS = ["linear", "dense", "probabilities", "top_k"]
TOKENS, VOCAB = (3, 2), 700


def make_teacher(form, device, dtype=torch.bfloat16):
    """A teacher with its own hidden size and padding, and its exact divergence from a student."""
    model = make_problem(TOKENS, 32, VOCAB + 20, dtype, device, seed=5)
    options = {"temperature": 1.3, "vocab_size": VOCAB}
    z = model.exact().logits(**options).detach()
    wide = torch.promote_types(dtype, torch.float32)
    if form == "top_k":
        log_probs, ids = z.log_softmax(-1).to(wide).topk(20)
        teacher = mx.TopK(ids.int(), log_probs)
        return teacher, lambda kind, student: reference.top_k_divergence(
            kind, student, ids, log_probs, 0.3
        )
    if form == "linear":
        teacher = mx.LinearLogits(*model.inputs, **options)
    elif form == "dense":
        teacher = mx.DenseLogits(model.logits(), softcap=11.0, **options)
        z = reference.transform(teacher.values.double(), softcap=11.0, **options)
    else:
        teacher = mx.Probabilities(z.softmax(-1).to(wide))
    return teacher, lambda kind, student: reference.divergence(kind, student, z, 0.3)


def compare(
    device, kind, teacher_form, student_form, dtype=torch.bfloat16, label_weight=0.25, softcap=None
):
    problem = make_problem(TOKENS, 48, VOCAB + 4, dtype, device, bias=True, vocab_size=VOCAB)
    problem.labels[1, 1] = -100
    teacher, exact_divergence = make_teacher(teacher_form, device, dtype)
    if teacher_form == "top_k":
        problem.labels[0, 0] = teacher.ids[0, 0, 3]
    options = {"temperature": 0.9, "vocab_size": VOCAB, "softcap": softcap}
    if student_form == "dense":
        leaves = [problem.logits().detach().requires_grad_()]
        exact = [exact_leaf(leaves[0])]
        student, z = mx.DenseLogits(*leaves, **options), reference.transform(*exact, **options)
    else:
        budget, twin = 13000 if student_form == "tight" else ROOMY, problem.exact()
        leaves, exact, z = problem.inputs, twin.inputs, twin.logits(**options)
        student = mx.LinearLogits(*leaves[:2], bias=problem.bias, memory_budget=budget, **options)

    mask = torch.tensor([[1, 2], [0.5, 1], [0, 1]], device=device)
    mixing = {"labels": problem.labels, "label_weight": label_weight}
    result = mx.distillation_loss(
        student, teacher, kind=kind, beta=0.3, loss_mask=mask, reduction="none", **mixing
    )
    weights = mask * (problem.labels >= 0)
    divergence = exact_divergence(kind, z) * weights
    label_loss = reference.cross_entropy(z, problem.labels) * weights
    expected = (1 - label_weight) * divergence + label_weight * label_loss
    assert_values(result.divergence, divergence.detach(), dtype)
    assert_values(result.label_loss, label_loss.detach(), dtype)
    assert_values(result.loss, expected, dtype)
    assert not result.divergence.requires_grad and not result.label_loss.requires_grad

    for seed in (1, 2):
        upstream = uneven(expected, seed)
        ours = torch.autograd.grad(
            result.loss, leaves, upstream.to(result.loss.dtype), retain_graph=True
        )
        theirs = torch.autograd.grad(expected, exact, upstream.double(), retain_graph=True)
        limit = 5e-3 if dtype == torch.bfloat16 else reference.GRADIENT_ERROR[dtype]
        assert max(map(relative_error, ours, theirs)) < limit


@pytest.mark.parametrize("student", ["linear", "tight", "dense"])
@pytest.mark.parametrize("teacher", TEACHERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_if(
    "triton-cross_entropy",
    "triton-reverse_kl",
    "triton-total_variation-linear",
    "triton-total_variation-prob",
)
def test_matches_fp64(device, kind, teacher, student):
    compare(device, kind, teacher, student)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("teacher", ["linear", "top_k"])
def test_dtypes_under_a_softcap(device, teacher, dtype):
    compare(device, "reverse_kl", teacher, "linear", dtype, label_weight=0.0, softcap=9.0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_student_close_to_its_teacher(device, kind):
    problem = make_problem((16,), 64, 900, torch.bfloat16, device)
    exact = problem.exact()
    z = exact.logits()
    teacher = reference.without_near_ties(z, z.detach() + 0.01 * (uneven(z) - 0.5)).float()
    loss = mx.distillation_loss(
        mx.LinearLogits(*problem.inputs), mx.DenseLogits(teacher), kind=kind
    ).loss
    expected = reference.divergence(kind, z, teacher.double()).mean()
    torch.autograd.backward([loss, expected])
    assert abs(loss.item() - expected.item()) <= 1e-7 + 1e-5 * expected.item()
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["dense", "probabilities", "top_k"])
def test_zeros_and_underflow_give_no_nan(device, kind, form):
    values = torch.tensor([[0, -300, -math.inf, 1, -2.0]], device=device, requires_grad=True)
    theirs = torch.tensor([[0, -400, -math.inf, -math.inf, 0.5]], device=device).log_softmax(1)
    teacher = {
        "dense": mx.DenseLogits(theirs),
        "probabilities": mx.Probabilities(theirs.exp()),
        "top_k": mx.TopK(
            torch.tensor([[0, 1, 2, 3, 4, -1]], device=device), theirs[:, [0, 1, 2, 3, 4, 4]]
        ),
    }[form]
    loss = mx.distillation_loss(mx.DenseLogits(values), teacher, kind=kind).loss
    loss.backward()
    exact = exact_leaf(values[:, [0, 3, 4]])
    floored = theirs[:, [0, 3, 4]].double().clamp(min=-104)
    if form == "top_k":  # there a probability of 0 is padding, so that id joins the rest
        floored[:, 1] = math.log(1e-6)
    expected = reference.divergence(kind, exact, floored).sum()
    expected.backward()
    assert_values(loss, expected, torch.float32)
    assert relative_error(values.grad[:, [0, 3, 4]], exact.grad) < 2e-5
    assert not values.grad[:, [1, 2]].any()


@pytest.mark.parametrize("masked", [-math.inf, -1e32])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["dense", "probabilities", "top_k"])
def test_a_student_that_rules_out_what_its_teacher_allows(device, form, kind, masked):
    """The teacher finds id 5 likely, unlikely or impossible. In the last row the student has ruled
    out all but the top k, so there it is the rest that the two disagree on."""
    values, theirs = (uneven(torch.empty(4, 40, device=device), seed) for seed in (1, 2))
    values[:3, 5], theirs[1, 5], theirs[2, 5] = masked, -72, -math.inf
    values[3, 8:] = masked
    log_t, ids = theirs.log_softmax(1), torch.arange(8, device=device).expand(4, 8)
    teacher = {
        "dense": mx.DenseLogits(theirs),
        "probabilities": mx.Probabilities(log_t.exp()),
        "top_k": mx.TopK(ids, log_t[:, :8]),
    }[form]
    labels, student = torch.tensor([5, 0, 5, 30], device=device), values.requires_grad_()
    result = mx.distillation_loss(
        mx.DenseLogits(student), teacher, kind=kind, labels=labels, reduction="none"
    )

    # In fp64 these stand for -inf, and make no NaN. What they scale overflows in fp32.
    z, log_t = values.detach().double().clamp(min=-1e200), log_t.double().clamp(min=-1e4)
    if form == "top_k":
        expected = reference.top_k_divergence(kind, z, ids, log_t[:, :8])
    else:
        expected = reference.divergence(kind, z, log_t)
    is_infinite = masked == -math.inf and kind in ("cross_entropy", "forward_kl")
    assert result.loss.isinf().tolist() == [is_infinite, is_infinite, False, is_infinite]
    assert_values(result.loss, expected.float().double(), torch.float32)
    assert_values(
        result.label_loss, reference.cross_entropy(z, labels).float().double(), torch.float32
    )
    result.loss.backward(torch.ones_like(result.loss))
    assert values.grad.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["dense", "top_k"])
def test_a_student_that_rules_out_every_id_has_no_distribution(device, form, kind):
    student = mx.DenseLogits(torch.full((*TOKENS, VOCAB), -math.inf, device=device))
    assert mx.distillation_loss(student, make_teacher(form, device)[0], kind=kind).loss.isnan()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_model_has_no_divergence_from_itself(device, kind):
    problem = make_problem((16,), 32, 300, torch.bfloat16, device)
    logits = mx.LinearLogits(*problem.inputs)
    log_probs, ids = problem.exact().logits().log_softmax(-1).float().topk(8)
    for teacher in (logits, mx.TopK(ids, log_probs)):
        losses = mx.distillation_loss(logits, teacher, kind=kind, reduction="none").loss
        assert losses.min() >= 0 and losses.max() < 2e-6


@pytest.mark.parametrize("budget", [ROOMY, 13000])
def test_total_variation_has_no_gradient_at_a_tie(device, budget):
    problem = make_problem(TOKENS, 48, VOCAB, torch.bfloat16, device, bias=True)
    options = {"temperature": 0.7, "softcap": 20.0}
    linear = mx.LinearLogits(
        *problem.inputs[:2], bias=problem.bias, memory_budget=budget, **options
    )
    for logits in (linear, mx.DenseLogits(problem.logits(), **options)):
        loss = mx.distillation_loss(logits, logits, kind="total_variation").loss
        assert loss == 0 and not any(it.any() for it in torch.autograd.grad(loss, problem.inputs))


@pytest.mark.parametrize("hidden_size", [48, pytest.param(1100, marks=pytest.mark.slow)])
def test_every_pass_finds_the_same_signs_of_total_variation(device, hidden_size):
    """The teacher differs by rounding alone, so any sign would do. But a gradient whose signs are
    not those of forward's row sum no longer sums to 0, and depends on the budget."""
    # The last slab has three columns, and they are likely.
    problem = make_problem(TOKENS, hidden_size, 515, torch.float32, device, bias=True)
    with torch.no_grad():
        problem.bias[-3:] += 5
    teacher = mx.DenseLogits(problem.exact().logits().detach().float())
    gradients = []
    for budget in (ROOMY, 14000):
        student = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, memory_budget=budget)
        loss = mx.distillation_loss(student, teacher, kind="total_variation").loss
        gradients += torch.autograd.grad(loss, problem.bias)
    kept, recomputed = gradients
    assert kept.abs().sum() > 0.01 and kept.sum().abs() < 1e-6
    assert relative_error(recomputed, kept.double()) < reference.GRADIENT_ERROR[torch.float32]


@pytest.mark.parametrize("kind", KINDS)
def test_a_teachers_nan_reaches_the_gradient(device, kind):
    values, theirs = (uneven(torch.empty(2, 9, device=device), seed) for seed in (1, 2))
    theirs[0, 4] = math.nan
    pair = mx.DenseLogits(values.requires_grad_()), mx.DenseLogits(theirs)
    losses = mx.distillation_loss(*pair, kind=kind, reduction="none").loss
    losses.sum().backward()
    assert losses.isnan().tolist() == values.grad.isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("form", ["linear", "top_k"])
@pytest.mark.parametrize("kind", ["forward_kl", "total_variation"])
@pytest.mark.slow_if("triton")
def test_permitting_fp8_leaves_the_backward_exact(device, kind, form):
    problem = make_problem(TOKENS, 48, VOCAB, torch.bfloat16, device)
    exact, (teacher, exact_divergence) = problem.exact(), make_teacher(form, device)
    with ForcedFp8() as forced:
        student = mx.LinearLogits(*problem.inputs, fp8_backward=True)
        loss = mx.distillation_loss(student, teacher, kind=kind).loss
        torch.autograd.backward([loss, exact_divergence(kind, exact.logits()).mean()])
    assert not forced.slabs
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


def test_the_rest_of_a_confident_student_is_not_lost(device):
    """As 1 - sum it would be 0, and the divergence infinite."""
    student = mx.DenseLogits(torch.tensor([[200.0, 0, 0]], device=device))
    teacher = mx.TopK(
        torch.tensor([[0]], device=device), torch.tensor([[0.5]], device=device).log()
    )
    expected = 0.5 * (200 - math.log(2)) - math.log(2)
    assert mx.distillation_loss(student, teacher).loss.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", ["cross_entropy", "forward_kl", "total_variation"])
def test_probabilities_that_do_not_sum_to_1(device, kind):
    values = uneven(torch.empty(3, 9, device=device)).requires_grad_()
    exact, mass = exact_leaf(values), torch.tensor([[0.5], [1.0], [0.0]], device=device)
    normalised = uneven(values, 3).softmax(1)
    losses = mx.distillation_loss(
        mx.DenseLogits(values), mx.Probabilities(normalised * mass), kind=kind, reduction="none"
    ).loss
    expected = reference.divergence(kind, exact, normalised.double().log())
    expected = expected * (mass if kind == "cross_entropy" else mass > 0)[:, 0]
    torch.autograd.backward([losses.sum(), expected.sum()])
    assert_values(losses, expected, torch.float32)
    assert_gradients([values], [exact])


@pytest.mark.parametrize("form", ["linear", "probabilities"])
def test_a_teacher_may_rule_the_label_out_or_be_certain_of_it(device, form):
    problem = make_problem((3,), 16, 300, torch.bfloat16, device)
    exact, labels = problem.exact(), torch.tensor([0, 299, 7], device=device)
    rows = torch.eye(3, 16, device=device).bfloat16()
    weight = uneven(torch.empty(300, 16, device=device)).bfloat16()
    weight[0, 0], weight[299, 1] = -400, 400
    z = rows.double() @ weight.double().T
    teacher = mx.LinearLogits(rows, weight)
    if form == "probabilities":
        teacher = mx.Probabilities(z.softmax(1).float())
    loss = mx.distillation_loss(
        mx.LinearLogits(*problem.inputs), teacher, labels=labels, reduction="none"
    ).loss
    expected = reference.divergence("forward_kl", exact.logits(), z)
    upstream = uneven(expected)
    torch.autograd.backward([loss, expected], [upstream.float(), upstream.double()])
    assert_values(loss, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_parts_are_reduced_like_the_loss(device, reduction):
    problem = make_problem(TOKENS, 48, VOCAB, torch.bfloat16, device)
    problem.labels[1, 1] = -100
    exact, (teacher, exact_divergence) = problem.exact(), make_teacher("linear", device)
    mask = torch.tensor([[1, 2], [0.5, 1], [0, 3]], device=device)
    mixing = {"labels": problem.labels, "label_weight": 0.25}
    result = mx.distillation_loss(
        mx.LinearLogits(*problem.inputs), teacher, loss_mask=mask, reduction=reduction, **mixing
    )
    z, weights = exact.logits(), mask.double() * (problem.labels >= 0)
    weights /= weights.sum() if reduction == "mean" else 1
    divergence = (exact_divergence("forward_kl", z) * weights).sum()
    label_loss = (reference.cross_entropy(z, problem.labels) * weights).sum()
    assert_values(result.divergence, divergence.detach(), torch.bfloat16)
    assert_values(result.label_loss, label_loss.detach(), torch.bfloat16)
    assert not result.divergence.requires_grad and not result.label_loss.requires_grad
    expected = 3 * (0.75 * divergence + 0.25 * label_loss)
    torch.autograd.backward([result.loss.mul_(3), expected])
    assert_values(result.loss, expected, torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs, 5e-3)


@pytest.mark.parametrize("form", TEACHERS)
def test_the_budget_changes_no_result(device, form):
    problem = make_problem(TOKENS, 48, VOCAB, torch.bfloat16, device)
    teacher, _ = make_teacher(form, device)
    roomy, tight = (
        mx.distillation_loss(
            mx.LinearLogits(*problem.inputs, memory_budget=budget),
            teacher,
            kind="jsd",
            reduction="none",
        )
        for budget in (ROOMY, 13000)
    )
    assert torch.equal(roomy.loss, tight.loss) and roomy.label_loss is None


@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("form", ["linear", "top_k"])
def test_masked_tokens_can_hold_anything(device, tokens, form):
    problem = make_problem((tokens,), 16, 30, torch.bfloat16, device)
    with torch.no_grad():
        problem.hidden.fill_(math.nan)
    logits = mx.LinearLogits(*problem.inputs, softcap=5.0)
    garbage = mx.TopK(problem.labels.new_full((tokens, 2), 99), problem.hidden[:, :2])
    mask = torch.zeros_like(problem.labels)
    loss = mx.distillation_loss(
        logits, logits if form == "linear" else garbage, loss_mask=mask
    ).loss
    loss.backward()
    assert loss == 0 and not problem.weight.grad.any() and not problem.hidden.grad.any()


def test_a_strided_teacher_and_a_mask_from_inference_mode(device):
    problem = make_problem((3, 2), 16, 40, torch.float32, device)
    exact = problem.exact()
    with torch.inference_mode():
        theirs = uneven(torch.empty(2, 3, 40, device=device)).transpose(0, 1)
        mask = torch.tensor([[1.0, 2], [0, 1], [1, 1]], device=device)
    student = mx.LinearLogits(*problem.inputs)
    loss = mx.distillation_loss(
        student, mx.DenseLogits(theirs), loss_mask=mask, reduction="sum"
    ).loss
    divergence = reference.divergence("forward_kl", exact.logits(), theirs.double())
    torch.autograd.backward([loss, (divergence * mask.double()).sum()])
    assert_gradients(problem.inputs, exact.inputs)
