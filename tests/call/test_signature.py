"""A plan is cached for each signature, and no call can tell."""

import gc
import random
import weakref

import pytest
import torch

import megatron_xent as mx
from megatron_xent._plan import signature
from megatron_xent._plan.budget import Demand, Scratch, Sizes, make_plan
from tests.support.reference import make_problem, uneven


def call(problem, frozen=(), autocast=False, tokens=None, **options):
    hidden, weight = (
        it.detach().requires_grad_(name not in frozen)
        for name, it in zip(("hidden", "weight"), problem.inputs, strict=True)
    )
    smoothing = options.pop("label_smoothing", 0.0)
    with torch.autocast(hidden.device.type, torch.bfloat16, enabled=autocast):
        logits = mx.LinearLogits(hidden[:tokens], weight, **options)
        labels = problem.labels[:tokens] % options.get("vocab_size", len(weight))
        losses = mx.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    leaves = [it for it in (hidden, weight) if it.requires_grad]
    return [losses, *(torch.autograd.grad(losses, leaves, uneven(losses)) if leaves else ())]


VARIATIONS = [
    {},
    {"tokens": 5},
    {"frozen": ["hidden"]},
    {"frozen": ["weight"]},
    {"frozen": ["hidden", "weight"]},
    {"autocast": True},
    {"softcap": 5.0},
    {"softcap": 6},
    {"softcap": 5.0, "label_smoothing": 0.1},
    {"label_smoothing": 0.1},
    {"label_smoothing": 0.2},
    {"temperature": 0.5},
    {"vocab_size": 290},
    {"memory_budget": 16000},
    {"backward_samples": 16},
    {"backward_samples": 32},
]


def test_a_call_gives_the_same_bits_with_any_plans_in_the_cache():
    problems = [
        make_problem((12,), 16, vocab, dtype, "cpu")
        for vocab, dtype in ((600, torch.float32), (300, torch.float32), (600, torch.float16))
    ]
    cases, alone = [(it, options) for it in problems for options in VARIATIONS], []
    for problem, options in cases:
        signature._plans.clear()
        alone.append(call(problem, **options))
    for index in random.Random(0).choices(range(len(cases)), k=4 * len(cases)):
        problem, options = cases[index]
        torch.testing.assert_close(call(problem, **options), alone[index], rtol=0, atol=0)


def test_new_lengths_and_temperatures_need_no_new_plan():
    problem = make_problem((40,), 16, 300, torch.bfloat16, "cpu")
    misses = make_plan.cache_info().misses
    for tokens in range(1, 41):
        call(problem, tokens=tokens, temperature=1 + tokens / 100)
    assert len(signature._plans) == 1 and make_plan.cache_info().misses == misses


def test_an_option_that_keeps_changing_does_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(signature, "_MOST_PLANS", 4)
    problem = make_problem((2,), 16, 20, torch.float32, "cpu")
    for step in range(10):
        call(problem, softcap=10.0 + step)
        assert 0 < len(signature._plans) <= 4


def test_a_plan_holds_no_tensor():
    problem = make_problem((4,), 16, 20, torch.float32, "cpu")
    mx.linear_cross_entropy(*problem.inputs, problem.labels).backward()
    alive = [weakref.ref(it) for it in (*problem.inputs, problem.labels)]
    del problem
    gc.collect()
    assert signature._plans and [it() for it in alive] == [None] * 3


def _free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("before", "between", "error"),
    [
        (lambda it: _free(it.weight), None, "storage of weight has been freed"),
        (None, lambda it: _free(it.hidden), "storage of hidden has been freed"),
        (None, lambda it: it.weight.detach().mul_(2), "modified by an inplace operation"),
        (lambda it: it.labels[1:2].fill_(20), None, "labels must be in"),
        (lambda it: setattr(it.weight, "data", it.weight.data.half()), None, "but weight has"),
    ],
)
def test_faults_are_caught_after_a_call_that_had_none(before, between, error):
    problem = make_problem((4,), 16, 20, torch.float32, "cpu")
    mx.linear_cross_entropy(*problem.inputs, problem.labels).backward()
    gradient = problem.weight.grad.clone()
    with pytest.raises((ValueError, RuntimeError, TypeError), match=error):
        before and before(problem)
        loss = mx.linear_cross_entropy(*problem.inputs, problem.labels)
        between and between(problem)
        loss.backward()
    assert torch.equal(problem.weight.grad, gradient)


@pytest.mark.parametrize(
    ("option", "good", "bad"),
    [
        ("fp8_backward", True, 1),
        ("temperature", 1, True),
        ("vocab_size", 20, 20.0),
        ("z_loss", 0, False),
        ("softcap", 3.0, [3.0]),
        ("reduction", "sum", ["sum"]),
    ],
)
def test_an_option_is_not_taken_for_an_equal_one_of_another_type(option, good, bad):
    problem = make_problem((4,), 16, 20, torch.float32, "cpu")
    mx.linear_cross_entropy(*problem.inputs, problem.labels, **{option: good})
    with pytest.raises((TypeError, ValueError), match=f"{option} must be"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels, **{option: bad})


def test_calls_that_take_the_plain_path_have_a_plan_of_one_chunk():
    draw = random.Random(0)
    for _ in range(2000):
        scratch = Scratch(((12, 256),), draw.choice([1 << 14, 1 << 26]), draw.choice([1, 8]))
        columns, budget = draw.randrange(1, 50000), draw.randrange(1, 1 << draw.randrange(10, 34))
        slabs = draw.choice([0, 2, 4]), draw.random() < 0.7
        sizes = Sizes.of(Demand(0, columns, budget, scratch, *slabs))
        for rows in {min(1, sizes.most_rows), sizes.most_rows} - {0}:
            plan = make_plan(sizes.demand._replace(rows=rows))
            assert len(plan.chunks(rows, columns)) == 1 and plan.kept_columns == sizes.kept_columns
            assert plan.held_bytes <= budget
