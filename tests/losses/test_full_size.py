"""Accuracy and memory at real sizes. Run with `-rP` to see the errors."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent.compat import miles
from tests.support import full_size, reference
from tests.support.reference import KINDS, make_problem

pytestmark = pytest.mark.gpu
MIB = 1 << 20


@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("budget", [4096 * MIB, 64 * MIB])
@pytest.mark.parametrize("shape", [(2048, 4096, 128256), (4096, 1024, 151936), (2169, 896, 50257)])
def test_cross_entropy(shape, budget, offset):
    full_size.check_cross_entropy(shape, budget, offset)


@pytest.mark.parametrize("offset", [False, True])
def test_streamed_cross_entropy(offset):
    full_size.check_cross_entropy((8192, 1024, 151936), 1536 * MIB, offset, streamed=True)


@pytest.mark.parametrize("shape", full_size.RL_SHAPES)
def test_log_probs_and_entropy(shape):
    full_size.check_log_probs_and_entropy(shape)


def test_log_probs_and_entropy_with_an_offset():
    full_size.check_log_probs_and_entropy((2169, 896, 151936), offset=True)


@pytest.mark.parametrize(
    ("shape", "count"),
    [((8192, 4096, 128256), 64), ((2169, 896, 50257), 1024), ((2169, 896, 151936), 1024)],
)
def test_listed_ids(shape, count):
    full_size.check_listed_ids(shape, count)


@pytest.mark.parametrize("teacher", full_size.TEACHERS)
@pytest.mark.parametrize("kind", KINDS)
def test_distillation(kind, teacher):
    full_size.check_distillation(kind, teacher)


@pytest.mark.parametrize("teacher", full_size.TEACHERS)
def test_recomputed_total_variation(teacher):
    full_size.check_distillation("total_variation", teacher, memory_budget=64 * MIB)


def test_total_variation_recomputes_the_signs_that_it_kept():
    """Against a teacher that differs by rounding alone, any other bit would change many signs."""
    problem = full_size.random_problem((1024, 2048, 64000), None)
    teacher = mx.DenseLogits(problem.hidden.float() @ problem.weight.float().T)
    gradients = []
    for budget in (4096 * MIB, 64 * MIB):
        student = full_size.sharded_logits(problem, None, memory_budget=budget)
        losses = mx.distillation_loss(student, teacher, kind="total_variation", reduction="none")
        gradients += torch.autograd.grad(losses.loss.sum(), student.weight)
    kept, recomputed = gradients
    assert kept.any() and reference.relative_error(recomputed, kept.double()) < 4e-3


def peak_of(function):
    function()  # cuBLAS allocates its workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("budget", [8 * MIB, 100 * MIB, 300 * MIB])
@pytest.mark.parametrize("loss", ["cross_entropy", "support", "lists", "dense teacher", "top k"])
def test_the_budget_holds(loss, budget):
    tokens, hidden_size, vocab = 2048, 128, 100000
    problem = make_problem((tokens,), hidden_size, vocab, torch.bfloat16, "cuda")
    problem.weight.main_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    problem.weight.sparse_placeholder_grad = True  # so that no [V, H] gradient is returned
    logits = mx.LinearLogits(*problem.inputs, accumulate_into_main_grad=True, memory_budget=budget)
    problem.labels[::10] = -100
    mask = torch.rand(tokens, vocab, device="cuda") < 0.5
    ids = torch.arange(4, device="cuda").expand(tokens, 4)

    def step():
        if loss == "cross_entropy":
            total = mx.cross_entropy(logits, problem.labels)
        elif loss == "support":
            stats = mx.token_stats(logits, problem.labels, entropy=True, support=mask)
            total = (stats.log_prob + stats.entropy).sum()
        elif loss == "lists":
            stats = mx.token_stats(logits, problem.labels, log_probs_at=ids, top_k=2)
            total = stats.log_probs_at.sum() + stats.top_k.log_probs.sum()
        else:
            teacher = mx.TopK(ids, ids - 6.0) if loss == "top k" else logits
            total = mx.distillation_loss(logits, teacher, kind="jsd", labels=problem.labels).loss
        total.backward()

    # Three [N, H] tensors in fp32, a few hundred bytes a token, and the allocator's rounding.
    assert peak_of(step) <= budget + tokens * (12 * hidden_size + 512) + MIB


def test_nothing_large_is_allocated_for_a_frozen_weight_or_without_grad():
    problem = make_problem((256,), 1024, 100000, torch.bfloat16, "cuda")
    hidden, weight = problem.hidden, problem.weight.detach()
    frozen = peak_of(lambda: mx.linear_cross_entropy(hidden, weight, problem.labels).backward())
    assert frozen < 2 * 256 * 100000 + 8 * MIB
    with torch.no_grad():
        assert peak_of(lambda: mx.linear_cross_entropy(*problem.inputs, problem.labels)) < 4 * MIB


@pytest.mark.parametrize("masked", [False, True])
def test_dense_logits_are_not_copied(masked):
    values = torch.randn(8192, 76032, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tokens, mask = values.argmax(1) % 76000, values > 0 if masked else None

    def forward():
        options = {"true_on_policy": True, "vocab_size": 76000, "sampling_mask": mask}
        return miles.calculate_log_probs_and_entropy(values, tokens, None, True, **options)

    peak = peak_of(forward)
    print(f"dense forward, masked={masked}: peak {peak / MIB:.1f} MiB")
    assert peak < 36 * MIB  # 32 MiB of scratch, and the tables of each token
    assert (
        peak_of(lambda: torch.autograd.grad(sum(forward()).sum(), values))
        < values.nbytes + 64 * MIB
    )
    expected = reference.entropy(values[-4:, :76000].double())
    reference.assert_values(forward()[1][-4:], expected, torch.bfloat16)


def test_new_token_counts_compile_nothing(monkeypatch):
    import triton

    problem = make_problem((9000,), 256, 4096, torch.bfloat16, "cuda")

    def step(tokens):
        mx.linear_cross_entropy(
            problem.hidden[:tokens], problem.weight, problem.labels[:tokens]
        ).backward()

    step(100)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it["repr"])
    )
    for tokens in torch.linspace(1, 9000, 200).long().tolist():
        step(tokens)
    assert not compiled
