"""A KL at one temperature and a cross-entropy at another, from one set of GEMMs, as in MTP."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent._inputs.tokens import count_tokens
from megatron_xent._losses.distillation import run_with_hard_labels
from megatron_xent.kernels.tables import Wanted
from tests.support import reference
from tests.support.reference import ROOMY, assert_gradients, assert_values, make_problem, uneven

SMALL = (24,), 32, 700
BF16 = torch.bfloat16


def compare(problem, *, heat=2.0, weight=0.7, budget=ROOMY, terms=None, **formula):
    """Returns the plan that ran."""
    dtype, terms, plans = problem.hidden.dtype, terms or {}, []
    problem.labels[3] = -100
    exact = problem.exact()
    theirs = (problem.hidden.detach().roll(1, 0) + problem.hidden.detach()) / 2
    student, teacher = (
        mx.LinearLogits(hidden, problem.weight, bias=problem.bias, memory_budget=budget, **formula)
        for hidden in (problem.hidden, theirs)
    )
    tokens = count_tokens(student, problem.labels, -100)._replace(on_plan=plans.append)
    wanted = Wanted(loss=True, argmax=True, shard_max=True, **terms)
    out = run_with_hard_labels(student, teacher, heat, tokens, wanted, weight)

    logits = exact.logits(**formula)
    raw = torch.nn.functional.linear(theirs.double(), exact.weight, exact.bias)
    kl = reference.divergence(
        "forward_kl", logits / heat, reference.transform(raw, **formula) / heat
    )
    label_loss = reference.cross_entropy(logits, problem.labels, **terms)
    upstream = uneven(kl).index_fill(0, problem.labels.new_tensor([5]), 0)
    out.loss.backward(upstream.to(out.loss.dtype))
    (kl + weight * label_loss).backward(upstream.double())
    assert_values(out.divergence, kl, dtype)
    assert_values(out.label_loss, label_loss, dtype)
    assert_values(out.loss, kl + weight * label_loss, dtype)
    assert torch.equal(out.argmax, logits.argmax(-1).where(problem.labels >= 0, -1))
    assert torch.equal(out.shard_argmax, logits.argmax(-1))
    assert_gradients(problem.inputs, exact.inputs)
    return plans[0]


@pytest.mark.slow_if("dtype2-triton", "keep-dtype1-triton")
@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("schedule", ["keep", "recompute"])
def test_matches_fp64(device, dtype, schedule):
    problem = make_problem(*SMALL, dtype, device)
    budget = ROOMY if schedule == "keep" else 24_000 * dtype.itemsize
    plan = compare(problem, budget=budget)
    assert plan.startswith(schedule) or dtype == torch.float16  # whose gradient is never kept


@pytest.mark.slow_if("triton")
@pytest.mark.parametrize(
    "options",
    [
        {"heat": 1.0},
        {"heat": 0.5, "weight": 30.0},
        {"weight": 0.0},
        {"softcap": 5.0, "temperature": 0.8, "vocab_size": 690},
        {"terms": {"label_smoothing": 0.1, "z_loss": 0.01}},
    ],
    ids=str,
)
def test_options(device, options):
    problem = make_problem(*SMALL, BF16, device, bias=True, vocab_size=options.get("vocab_size"))
    compare(problem, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "schedule"), [(4 << 30, "keep"), (256 << 20, "recompute")])
def test_at_a_real_vocabulary(budget, schedule):
    problem = make_problem((1500,), 1024, 151936, BF16, "cuda")
    assert compare(problem, budget=budget).startswith(schedule)
