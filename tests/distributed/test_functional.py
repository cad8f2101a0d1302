"""The functional API, sharded over every rank, against the unsharded layer in fp64."""

import math

import pytest
import torch
import torch.distributed as dist

import megatron_xent as mx
from megatron_xent._backward import products
from megatron_xent.compat import miles, verl
from tests.support import reference
from tests.support.compat_cases import FAST_LLM_CALLS, check_fast_llm
from tests.support.full_size import own_part
from tests.support.invariance import assert_invariant
from tests.support.reference import (
    KINDS,
    ROOMY,
    assert_values,
    make_lists,
    make_problem,
    relative_error,
    uneven,
)
from tests.support.sharded import WIDTH, Sharded

BF16 = torch.bfloat16


@pytest.fixture(params=["default", "interpreted"])
def either_back_end(request, device):
    if request.param == "interpreted":
        if device.type == "cuda":
            pytest.skip("the kernels are the default here")
        request.getfixturevalue("triton_device")


@pytest.mark.usefixtures("either_back_end")
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("tight", [False, True])
def test_cross_entropy(device, group, sequence_parallel, tight):
    case = Sharded(device, group, sequence_parallel=sequence_parallel)
    logits = case.logits(memory_budget=case.tight_budget if tight else ROOMY)
    ours = mx.cross_entropy(logits, case.labels, reduction="none")
    case.compare(ours, reference.cross_entropy(case.exact_logits(), case.labels))


@pytest.mark.usefixtures("either_back_end")
@pytest.mark.parametrize("real", [None, 590])
def test_a_common_offset_does_not_leak_with_label_smoothing(device, group, real):
    """Each rank takes its own rounding out of dX, whether it has the label, or any real column."""
    case, smoothing = Sharded(device, group, offset=-100, vocab_size=real), {"label_smoothing": 0.5}
    ours = mx.cross_entropy(case.logits(), case.labels, reduction="none", **smoothing)
    case.compare(ours, reference.cross_entropy(case.exact_logits(), case.labels, **smoothing))


@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("real", [None, 590])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_streaming_and_skipping(device, group, monkeypatch, sequence_parallel, real):
    case = Sharded(
        device, group, shape=(240, 2), sequence_parallel=sequence_parallel, vocab_size=real
    )
    case.labels[100:130] = -100
    loss = mx.cross_entropy(case.logits(memory_budget=WIDTH * 900), case.labels)
    monkeypatch.setattr(products, "matmul_into", None)  # backward has no GEMM left
    losses = reference.cross_entropy(case.exact_logits(), case.labels)
    case.compare(loss[None], losses[case.labels >= 0].mean()[None])


def test_masks_that_differ_between_ranks_are_refused(device, group):
    if group.size() == 1:
        pytest.skip("needs two ranks")
    case = Sharded(device, group)
    case.labels[-1 - group.rank() :] = -100
    with pytest.raises(ValueError, match="must be the same on every rank"):
        mx.cross_entropy(case.logits(), case.labels)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("real", ["most", "less than a shard"])
def test_options_and_padding(device, group, dtype, real):
    vocab_size = WIDTH * group.size() - 7 if real == "most" else 3
    options = {
        "vocab_size": vocab_size,
        "temperature": 1.5,
        "softcap": 9.0,
        "sequence_parallel": True,
    }
    case, smoothing = (
        Sharded(device, group, dtype=dtype, **options),
        {"label_smoothing": 0.1, "z_loss": 0.01},
    )
    ours = mx.cross_entropy(case.logits(), case.labels, reduction="none", **smoothing)
    case.compare(ours, reference.cross_entropy(case.exact_logits(), case.labels, **smoothing))


@pytest.mark.usefixtures("either_back_end")
def test_a_common_offset_and_a_shard_at_minus_infinity(device, group):
    case = Sharded(device, group, offset=-100)
    with torch.no_grad():
        case.whole.bias[WIDTH : 2 * WIDTH] = -math.inf
    case.labels[(case.labels >= WIDTH) & (case.labels < 2 * WIDTH)] = 5
    case.exact = case.whole.exact()
    ours = mx.cross_entropy(case.logits(), case.labels, reduction="none")
    case.compare(ours, reference.cross_entropy(case.exact_logits(), case.labels))


@pytest.mark.usefixtures("either_back_end")
@pytest.mark.parametrize("support", [None, "lists", "mask"])
def test_token_stats(device, group, support):
    vocab_size = 200 * group.size() - 3
    case = Sharded(
        device, group, shape=(12, 1), width=200, vocab_size=vocab_size, sequence_parallel=True
    )
    lengths = [(0, 5, 1000, 2)[row % 4] for row in range(case.labels.numel())]
    lists, allowed = make_lists(case.labels, lengths, vocab_size)
    mask = own_part(torch.nn.functional.pad(allowed, (0, 3)), group, -1)
    given = {None: None, "lists": lists, "mask": mask}[support]
    stats = mx.token_stats(case.logits(), case.labels, entropy=True, argmax=True, support=given)
    z, counted = case.exact_logits(), case.labels >= 0
    log_prob = reference.log_prob(z, case.labels, allowed if support else None)
    expected = torch.stack([log_prob, reference.entropy(z) * counted])
    case.compare(torch.stack([stats.log_prob, stats.entropy]), expected, 5e-3)
    assert torch.equal(stats.argmax, z.argmax(-1).where(counted, -1))


@pytest.mark.usefixtures("either_back_end")
def test_results_are_the_same_bits_in_any_batch(device, group):
    problem = make_problem((41,), 48, 300 * group.size(), BF16, device)
    weight = own_part(problem.weight, group)
    assert_invariant(
        problem.hidden, weight, problem.labels, reference.tight_budget(problem), group=group
    )


def test_results_agree_across_tp_sizes(device, group):
    case = Sharded(device, group)
    whole = mx.LinearLogits(case.whole.hidden, case.whole.weight, bias=case.whole.bias)
    sharded, alone = (mx.token_stats(z, case.labels, entropy=True) for z in (case.logits(), whole))
    assert (sharded.log_prob - alone.log_prob).abs().max() <= 5e-5
    assert (sharded.entropy - alone.entropy).abs().max() <= 5e-5


@pytest.mark.usefixtures("either_back_end")
def test_a_tie_across_shards_goes_to_the_lowest_id(device, group):
    values, last = torch.tensor([[0.0, 3]] * 2, device=device), 2 * group.size() - 1
    labels = torch.tensor([0, last], device=device)
    assert mx.token_stats(
        mx.DenseLogits(values, group=group), labels, argmax=True
    ).argmax.tolist() == [1, 1]


@pytest.mark.parametrize("real", [None, 30])
@pytest.mark.parametrize("form", ["linear", "dense", "probabilities", "top_k"])
@pytest.mark.parametrize("kind", KINDS)
def test_distillation(device, group, kind, form, real):
    case = Sharded(device, group, sequence_parallel=True, vocab_size=real)
    model = Sharded(device, group, seed=1, sequence_parallel=True, vocab_size=real, temperature=2.0)
    z, theirs = case.exact_logits(), model.exact_logits().detach()
    padded = torch.nn.functional.pad(
        theirs, (0, WIDTH * group.size() - theirs.shape[-1]), value=-math.inf
    )
    log_probs, ids = theirs.log_softmax(-1).float().topk(10)
    teacher = {
        "linear": model.logits(),
        "dense": mx.DenseLogits(own_part(padded.float(), group, -1), vocab_size=real, group=group),
        "probabilities": mx.Probabilities(own_part(padded.softmax(-1).float(), group, -1)),
        "top_k": mx.TopK(ids, log_probs),
    }[form]
    if form == "top_k":
        divergence = reference.top_k_divergence(kind, z, ids, log_probs)
    else:
        divergence = reference.divergence(kind, z, theirs)
    student = case.logits(memory_budget=2 * case.tight_budget)
    mixing = {"labels": case.labels, "label_weight": 0.3}
    ours = mx.distillation_loss(student, teacher, kind=kind, reduction="none", **mixing).loss
    expected = 0.7 * divergence * (case.labels >= 0) + 0.3 * reference.cross_entropy(z, case.labels)
    case.compare(ours, expected, 5e-3)


def test_verl_leaves_the_hidden_gradient_partial(device, group):
    problem = make_problem((20,), 32, 50 * group.size(), torch.float32, device)
    exact = problem.exact()
    weight = own_part(problem.weight, group)
    log_prob, entropy = verl.linear_cross_entropy(
        problem.hidden, weight, problem.labels, 1.5, "none", group
    )
    (log_prob + entropy).sum().backward()
    dist.all_reduce(problem.hidden.grad)
    z = exact.logits(temperature=1.5)
    (reference.log_prob(z, problem.labels) + reference.entropy(z)).sum().backward()
    assert relative_error(problem.hidden.grad, exact.hidden.grad) < 2e-5


def test_miles_cuts_padding_that_the_mask_keeps(device, group):
    values = 3 * uneven(torch.empty(4, 5 * group.size(), device=device)).double()
    tokens, mask = torch.arange(4, device=device), torch.ones(4, 5, dtype=torch.bool, device=device)
    options = {"true_on_policy": True, "vocab_size": 4, "sampling_mask": mask}
    log_prob, _ = miles.calculate_log_probs_and_entropy(
        own_part(values, group, 1), tokens, group, **options
    )
    assert_values(log_prob, reference.log_prob(values[:, :4], tokens), torch.float64)


@pytest.mark.parametrize(("kind", "form"), FAST_LLM_CALLS)
def test_fast_llm(device, group, kind, form):
    shard = slice(2500 * group.rank(), 2500 * (group.rank() + 1))
    check_fast_llm(device, kind, form, 2500 * group.size(), shard, group)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_reduction_of_dx_starts_before_the_dw_gemm(
    device, group, monkeypatch, sequence_parallel
):
    if group.size() == 1:
        pytest.skip("nothing to reduce")
    case, events = Sharded(device, group, sequence_parallel=sequence_parallel), []

    def record(module, name):
        inner = getattr(module, name)

        def recorded(*args, **kwargs):
            events.append((name, kwargs.get("async_op")))
            return inner(*args, **kwargs)

        monkeypatch.setattr(module, name, recorded)

    loss = mx.linear_cross_entropy(*case.leaves[:2], case.labels, group=group, **case.options)
    collective = "reduce_scatter_tensor" if sequence_parallel else "all_reduce"
    record(dist, collective)
    record(products, "matmul_into")
    loss.backward()
    assert events == [("matmul_into", None), (collective, True), ("matmul_into", None)]


@pytest.mark.parametrize("tokens", [0, 2])
def test_nothing_to_learn_from_hangs_no_rank(device, group, tokens):
    problem = make_problem((tokens,), 16, 20, BF16, device)
    labels = problem.labels.new_full((tokens * group.size(),), -100)
    loss = mx.linear_cross_entropy(*problem.inputs, labels, group=group, sequence_parallel=True)
    loss.backward()
    assert loss == 0 and not problem.weight.grad.any() and not problem.hidden.grad.any()


@pytest.mark.parametrize("where", ["everywhere", "last rank"])
def test_a_bad_label_raises_on_every_rank(device, group, where):
    case = Sharded(device, group)
    weight = case.leaves[1]
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    if where == "everywhere" or group.rank() == group.size() - 1:
        case.labels[0, 0] = WIDTH * group.size()
    is_alone = where == "last rank" and group.size() > 1
    with pytest.raises(ValueError, match="but they differ" if is_alone else "labels must be in"):
        mx.cross_entropy(case.logits(accumulate_into_main_grad=True), case.labels).backward()
    assert not weight.main_grad.any()


def test_shards_or_groups_that_differ_are_refused(device, group):
    if group.size() == 1:
        pytest.skip("needs two ranks")
    values = torch.zeros(2, 4 + group.rank(), device=device)
    with pytest.raises(ValueError, match=r"as many vocabulary rows .* got \[4, 5"):
        mx.cross_entropy(mx.DenseLogits(values, group=group), values[:, 0].long())
    uneven_sizes = mx.DenseLogits(values[:, :4], group=group, vocab_size=1 + group.rank())
    with pytest.raises(ValueError, match=r"vocab_size must be the same on every rank, got \[1, 2"):
        mx.cross_entropy(uneven_sizes, values[:, 0].long())
    with pytest.raises(ValueError, match="teacher's group has ranks None"):
        mx.distillation_loss(mx.DenseLogits(values, group=group), mx.DenseLogits(values))
