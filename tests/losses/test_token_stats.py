"""Log-probabilities, entropy and supports against the unsharded layer in fp64."""

import weakref

import pytest
import torch

import megatron_xent as mx
from megatron_xent._losses.support import LONGEST_SHORT_LIST
from megatron_xent._terms import masks
from megatron_xent.kernels import kernels_for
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

LENGTHS = [1, 2, 0, 33, LONGEST_SHORT_LIST, LONGEST_SHORT_LIST + 1, 5, 20000, 0, 16, 900, 3]


def exact_stats(logits, labels, allowed=None):
    counted = labels >= 0
    log_prob = reference.log_prob(logits, labels, allowed)
    return log_prob, logits.logsumexp(-1) * counted, reference.entropy(logits) * counted


def compare(stats, expected, dtype):
    """Check each statistic that is there, and run backward on a mix of them."""
    ours = stats.log_prob, stats.logsumexp, stats.entropy
    pairs = [pair for pair in zip(ours, expected, strict=True) if pair[0] is not None]
    for actual, exact in pairs:
        assert_values(actual, exact, dtype)
    for side in zip(*pairs, strict=True):
        upstream = [uneven(x, seed).to(x.dtype) for seed, x in enumerate(side)]
        torch.autograd.backward(side, upstream)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tight", [False, True])
def test_matches_fp64(device, dtype, tight):
    problem = make_problem((20, 2), 48, 1100, dtype, device, vocab_size=1090)
    problem.labels[3] = -100
    exact = problem.exact()
    temperature = 0.6 + torch.arange(40, device=device).view(2, 20).T / 40
    options = {"temperature": temperature, "vocab_size": 1090}
    budget = tight_budget(problem) if tight else ROOMY
    logits = mx.LinearLogits(*problem.inputs, memory_budget=budget, **options)
    stats = mx.token_stats(logits, problem.labels, entropy=True, argmax=True)
    z = exact.logits(**options)
    assert torch.equal(stats.argmax, z.argmax(-1).where(problem.labels >= 0, -1))
    compare(stats, exact_stats(z, problem.labels), dtype)
    assert_gradients(problem.inputs, exact.inputs)


def test_entropy_under_a_softcap(device):
    problem = make_problem((20,), 48, 700, torch.bfloat16, device, bias=True)
    exact = problem.exact()
    logits = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias, softcap=8.0)
    stats = mx.token_stats(logits, problem.labels, entropy=True)
    compare(stats, exact_stats(exact.logits(softcap=8.0), problem.labels), torch.bfloat16)
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_separate_backward_passes_on_one_graph(device, order):
    problem = make_problem((30,), 48, 700, torch.bfloat16, device)
    exact = problem.exact()
    stats = mx.token_stats(
        mx.LinearLogits(*problem.inputs, temperature=0.6), problem.labels, entropy=True
    )
    log_prob, _, entropy = exact_stats(exact.logits(temperature=0.6), problem.labels)
    for index in order:
        ours, theirs = (stats.log_prob, stats.entropy)[index], (log_prob, entropy)[index]
        ours = torch.autograd.grad(ours.sum(), problem.inputs, retain_graph=True)
        theirs = torch.autograd.grad(theirs.sum(), exact.inputs, retain_graph=True)
        assert max(map(relative_error, ours, theirs)) < 5e-3


def forbid(monkeypatch, logits, *primitives):
    backend = kernels_for(logits.hidden)
    for name in primitives:
        monkeypatch.setattr(backend, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran"))


def test_entropy_that_is_only_logged_adds_nothing_to_backward(device, monkeypatch):
    problem = make_problem((30,), 48, 700, torch.bfloat16, device)
    logits = mx.LinearLogits(*problem.inputs)
    forbid(monkeypatch, logits, "softmax_gradient", "gradient_from_kept")
    with_entropy, without = (
        torch.autograd.grad(
            mx.token_stats(logits, problem.labels, entropy=wanted).log_prob.sum(), problem.inputs
        )
        for wanted in (True, False)
    )
    assert all(map(torch.equal, with_entropy, without))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_dense_logits(device, dtype, layout):
    problem = make_problem((7,), 16, 4501, torch.float32, device, vocab_size=4490)
    problem.labels[2] = -100
    values = problem.logits().detach().to(dtype)
    values = (values.T.contiguous().T if layout == "transposed" else values).requires_grad_()
    exact, before = exact_leaf(values), values.detach().clone()
    options = {
        "temperature": 0.8,
        "vocab_size": 4490,
        "softcap": 9.0 if layout == "plain" else None,
    }
    stats = mx.token_stats(mx.DenseLogits(values, **options), problem.labels, entropy=True)
    compare(stats, exact_stats(reference.transform(exact, **options), problem.labels), dtype)
    assert_gradients([values], [exact])
    assert not values.grad[:, 4490:].any() and torch.equal(values, before)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("form", ["lists", "mask"])
@pytest.mark.parametrize("source", ["linear", "tight", "dense"])
@pytest.mark.slow_if("triton-linear-lists", "triton-tight")
def test_support(device, source, form, entropy):
    vocab = 1100 if source == "tight" else 300
    problem = make_problem(
        (4, 3), 48, vocab + 10, torch.bfloat16, device, bias=True, vocab_size=vocab
    )
    problem.labels[3, 1] = -100
    lists, allowed = make_lists(problem.labels, LENGTHS, vocab)
    mask = torch.nn.functional.pad(allowed, (0, 10), value=True)
    options = {"temperature": 1.5, "vocab_size": vocab, "softcap": 12.0 if entropy else None}
    if source == "dense":
        leaves = [problem.logits().detach().requires_grad_()]
        exact = [exact_leaf(leaves[0])]
        logits, z = mx.DenseLogits(*leaves, **options), reference.transform(*exact, **options)
    else:
        budget, twin = 2 * tight_budget(problem) if source == "tight" else ROOMY, problem.exact()
        leaves, exact, z = problem.inputs, twin.inputs, twin.logits(**options)
        logits = mx.LinearLogits(*leaves[:2], bias=problem.bias, memory_budget=budget, **options)

    support = lists if form == "lists" else mask
    stats = mx.token_stats(logits, problem.labels, entropy=entropy, support=support)
    assert (stats.logsumexp is None) == (form == "lists" and not entropy)
    compare(stats, exact_stats(z, problem.labels, allowed), torch.bfloat16)
    assert_gradients(leaves, exact, 5e-3)


def test_short_lists_take_no_gemm_and_add_into_main_grad(device, monkeypatch):
    problem = make_problem((12,), 48, 200, torch.bfloat16, device)
    exact, weight = problem.exact(), problem.weight
    weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    support, allowed = make_lists(problem.labels, [20] * 12, 200)
    monkeypatch.setattr("megatron_xent._backward.products.matmul_into", None)
    # No slab would fit this budget.
    logits = mx.LinearLogits(*problem.inputs, accumulate_into_main_grad=True, memory_budget=1)
    mx.token_stats(logits, problem.labels, support=support).log_prob.sum().backward()
    reference.log_prob(exact.logits(), problem.labels, allowed).sum().backward()
    assert relative_error(weight.main_grad - 1, exact.weight.grad) < 1e-5


@pytest.mark.gpu
def test_short_lists_stay_exact_under_tf32(set_tf32):
    problem = make_problem((64,), 1032, 300, torch.float32, "cuda")
    ids = (problem.labels[:, None] + torch.arange(20, device="cuda")) % 300
    lists = mx.Support(ids.flatten(), 20 * torch.arange(65, device="cuda"))
    expected = problem.exact().logits().gather(1, ids).log_softmax(1)[:, 0]
    set_tf32(True)
    stats = mx.token_stats(mx.LinearLogits(*problem.inputs), problem.labels, support=lists)
    assert (stats.log_prob - expected).abs().max() < 2e-5


def test_no_tokens(device):
    problem = make_problem((0,), 16, 30, torch.bfloat16, device)
    lists = mx.Support(problem.labels, problem.labels.new_zeros(1))
    for support in (lists, torch.ones(0, 30, dtype=torch.bool, device=device)):
        stats = mx.token_stats(
            mx.LinearLogits(*problem.inputs), problem.labels, entropy=True, support=support
        )
        (stats.log_prob + stats.entropy).sum().backward()
        assert stats.log_prob.shape == (0,) and not problem.weight.grad.any()


@pytest.mark.parametrize("view", ["shifted", "transposed", "expanded"])
@pytest.mark.parametrize("form", ["lists", "mask"])
def test_dense_logits_and_masks_are_read_in_place(device, view, form):
    def relaid(x):
        views = {
            "shifted": x[:, :-1],
            "transposed": x.transpose(0, 1),
            "expanded": x[:1].expand_as(x),
        }
        return views[view]

    whole = (3 * uneven(torch.empty(3, 4, 50, device=device))).requires_grad_()
    exact, values, saved = exact_leaf(whole), relaid(whole), []
    allowed = relaid(uneven(whole, 2) > 0)
    labels = allowed.int().argmax(-1)
    offsets = torch.nn.functional.pad(allowed.sum(-1).flatten().cumsum(0), (1, 0))
    support = allowed if form == "mask" else mx.Support(allowed.nonzero()[:, -1], offsets)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        stats = mx.token_stats(mx.DenseLogits(values), labels, entropy=True, support=support)
    storages = {x.untyped_storage().data_ptr() for x in saved if x.shape[-1:] == (50,)}
    assert storages and storages <= {x.untyped_storage().data_ptr() for x in (whole, allowed)}
    compare(stats, exact_stats(relaid(exact), labels, allowed), torch.float32)
    assert_gradients([whole], [exact])


def test_fp64_logsumexp_of_a_certain_token_has_an_fp64_gradient():
    weight = torch.tensor([[0.0], [50.0]], dtype=torch.float64, requires_grad=True)
    logits = mx.LinearLogits(torch.ones(1, 1, dtype=torch.float64), weight)
    mx.token_stats(logits, torch.tensor([1])).logsumexp.backward()
    torch.testing.assert_close(weight.grad, weight.detach().softmax(0), atol=1e-15, rtol=0)


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("loss", ["entropy", "smoothing"])
@pytest.mark.slow_if("triton")
def test_a_common_offset_does_not_leak_where_backward_rewrites_what_was_kept(device, loss, tight):
    """The exponentials are then rounded twice, and neither rounding may reach dX."""
    problem = make_problem((64,), 64, 1100, torch.bfloat16, device)
    problem.shift_logits(-100)
    budget = tight_budget(problem) if tight else ROOMY
    logits, exact = mx.LinearLogits(*problem.inputs, memory_budget=budget), problem.exact()
    if loss == "entropy":
        actual = mx.token_stats(logits, problem.labels, entropy=True).entropy
        expected = reference.entropy(exact.logits())
    else:
        actual = mx.cross_entropy(logits, problem.labels, reduction="none", label_smoothing=0.5)
        expected = reference.cross_entropy(exact.logits(), problem.labels, label_smoothing=0.5)
    actual.backward(uneven(actual))
    expected.backward(uneven(actual).double())
    assert_gradients(problem.inputs, exact.inputs)


def test_the_mask_is_held_as_bits_for_one_chunk_at_a_time(monkeypatch):
    problem = make_problem((512,), 16, 1100, torch.float32, "cpu")
    made, new_bits = [], masks._new_bits

    def only_bits(block):
        assert all(earlier() is None for earlier in made)
        bits = new_bits(block)
        made.append(weakref.ref(bits))
        return bits

    monkeypatch.setattr(masks, "_new_bits", only_bits)
    logits = mx.LinearLogits(*problem.inputs, memory_budget=16 << 10)
    with torch.no_grad():
        mx.token_stats(logits, problem.labels, support=torch.ones(512, 1100, dtype=torch.bool))
    assert len(made) > 1


def test_a_support_that_includes_its_label(device):
    values = torch.arange(4.0, device=device).expand(4, 4)
    labels = torch.tensor([3, 3, 3, -100], device=device)
    ids, offsets = (torch.tensor(it, device=device) for it in ([1, 3, 1, 99], [0, 1, 1, 3, 4]))

    def log_probs(**options):
        support = mx.Support(ids, offsets, **options)
        return mx.token_stats(mx.DenseLogits(values), labels, support=support).log_prob

    with_label, without = log_probs(include_label=True), log_probs()
    assert with_label.tolist() == pytest.approx([-0.126928, -0.440190, -0.126928, 0], abs=1e-6)
    assert without[0] == -torch.inf and torch.equal(with_label[1:], without[1:])
    with pytest.raises(TypeError, match="include_label"):
        log_probs(include_label=labels)
