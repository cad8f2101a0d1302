"""The blocks of docs/recipes.md, against each quantity's definition on whole logits in fp64."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.doc_samples import RECIPES, fenced_blocks, recipe
from tests.support.reference import (
    Problem,
    assert_gradients,
    assert_values,
    make_problem,
    uneven,
)

DTYPE, K = torch.bfloat16, 8
OPTIONS = {"temperature": 0.8, "vocab_size": 290}
SLOW_RANKING = pytest.mark.slow_if("triton")  # the interpreter takes seconds for a top-k


@pytest.fixture
def problem(device):
    return make_problem((2, 6), 32, 300, DTYPE, device, vocab_size=OPTIONS["vocab_size"])


@pytest.fixture
def mask(device):
    return torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]], device=device)


def fused(problem):
    return mx.LinearLogits(problem.hidden, problem.weight, **OPTIONS)


def teacher_of(problem):
    hidden = problem.hidden.detach()
    return Problem(hidden + uneven(hidden).to(DTYPE) / 3, problem.weight.detach(), None, None)


def assert_same(actual, expected, problem, exact):
    upstream = uneven(actual)
    torch.autograd.backward([actual, expected], [upstream, upstream.double()])
    assert_values(actual, expected, DTYPE)
    assert_gradients(problem.inputs, exact.inputs)


def test_every_block_is_called_here():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    called = set(re.findall(r'recipe\("(\w+)"\)', tests))
    for _, text in fenced_blocks(RECIPES):
        needs_transformers = "from transformers" in text  # test_transformers.py runs it
        assert needs_transformers or called & set(re.findall(r"^def (\w+)", text, re.M)), text


@SLOW_RANKING
def test_training_from_a_saved_top_k(problem, mask, tmp_path):
    teacher, exact = teacher_of(problem), problem.exact()
    recipe("save_top_k")(tmp_path / "top.pt", fused(teacher), mask, K)
    loss = recipe("loss_from_file")(tmp_path / "top.pt", fused(problem), mask)

    log_t, ids = teacher.exact().logits(**OPTIONS).log_softmax(-1).topk(K)
    each = reference.top_k_divergence("forward_kl", exact.logits(**OPTIONS), ids, log_t)
    assert_same(loss, each[mask == 1].mean(), problem, exact)
    assert sum(x.nbytes for x in torch.load(tmp_path / "top.pt").values()) == 8 * K * mask.numel()


@pytest.fixture
def teacher(problem, mask):
    """With masked tokens, and rows that end in either kind of padding."""
    log_t, ids = teacher_of(problem).exact().logits(**OPTIONS).detach().log_softmax(-1).topk(K)
    ids[mask == 0], log_t[mask == 0] = -1, 0
    ids[0, 1, -2:] = -1
    ids[0, 2, -3:], log_t[0, 2, -3:] = 0, -math.inf
    return mx.TopK(ids.int(), log_t.float())


def row_by_row(exact, teacher, loss):
    """`loss` gets all of a token's log-probs, and its teacher's real ids and log-probs."""
    log_probs, losses = exact.logits(**OPTIONS).log_softmax(-1), []
    rows = (x.flatten(0, 1) for x in (log_probs, teacher.ids.long(), teacher.log_probs.double()))
    for log_p, ids, log_t in zip(*rows, strict=True):
        real = (ids >= 0) & log_t.isfinite()
        losses.append(loss(log_p, ids[real], log_t[real]) if real.any() else log_p.new_zeros(()))
    return torch.stack(losses).view(exact.labels.shape)


def kl(log_a, log_b):
    return torch.nn.functional.kl_div(log_b, log_a, reduction="sum", log_target=True)


@pytest.mark.slow_if("triton--3")
@pytest.mark.parametrize("floor", [None, -3.0])
def test_truncated_kl(problem, teacher, floor):
    def definition(log_p, ids, log_t):
        return kl(*(x if floor is None else x.clamp(min=floor) for x in (log_t, log_p[ids])))

    exact = problem.exact()
    losses = recipe("truncated_kl")(fused(problem), teacher, *([floor] if floor else []))
    assert_same(losses, row_by_row(exact, teacher, definition), problem, exact)


@pytest.mark.slow_if("triton-False")
@pytest.mark.parametrize("reverse", [False, True])
def test_renormalised_kls(problem, teacher, reverse):
    def definition(log_p, ids, log_t):
        return reference.divergence("reverse_kl" if reverse else "forward_kl", log_p[ids], log_t)

    exact = problem.exact()
    losses = recipe("renormalised_kls")(fused(problem), teacher)[reverse]
    assert_same(losses, row_by_row(exact, teacher, definition), problem, exact)


@pytest.mark.slow_if("triton-False")
@pytest.mark.parametrize("reverse", [False, True])
def test_kls_to_a_renormalised_teacher(problem, teacher, reverse):
    def definition(log_p, ids, log_t):
        whole = torch.full_like(log_p, -100).scatter(0, ids, log_t.log_softmax(0))
        return kl(log_p, whole) if reverse else kl(whole, log_p)

    exact = problem.exact()
    losses = recipe("kls_to_renormalised_teacher")(fused(problem), teacher)[reverse]
    assert_same(losses, row_by_row(exact, teacher, definition), problem, exact)


@SLOW_RANKING
@pytest.mark.parametrize("dtype", [torch.float32, DTYPE], ids=str)
def test_the_sum_of_squares(device, mask, dtype):
    """Each call's gradient is rounded before they are subtracted, so each has its own allowance."""
    problem = make_problem(mask.shape, 32, 300, dtype, device, vocab_size=OPTIONS["vocab_size"])
    exact = problem.exact()
    probs = exact.logits(**OPTIONS).softmax(-1)
    actual, expected = recipe("sum_of_squares")(fused(problem), mask), probs.square().sum(-1) * mask
    assert_values(actual, expected, dtype)

    upstream = uneven(actual).double()
    ours = torch.autograd.grad(actual, problem.inputs, upstream.float())
    whole = torch.autograd.grad(expected, exact.inputs, upstream, retain_graph=True)
    first = torch.autograd.grad(2 * probs.amax(-1).log(), exact.inputs, upstream * expected)
    for gradient, both, one in zip(ours, whole, first, strict=True):
        allowance = reference.GRADIENT_ERROR[dtype] * (one.norm() + (both - one).norm())
        assert (gradient - both).norm() <= allowance


@pytest.mark.slow_if("triton")
def test_the_hugging_face_recipe_fuses_the_models_own_forward(device, mask):
    """A small model shows the arithmetic. test_transformers.py shows that real ones fit it."""
    problem = make_problem(mask.shape, 32, 300, DTYPE, device, bias=True)
    labels = problem.labels.roll(1, 1).masked_fill(mask == 0, -100)

    class Model(torch.nn.Module):
        def get_output_embeddings(self):
            return problem

        def forward(self, labels, hidden, use_cache):
            logits = torch.nn.functional.linear(hidden, problem.weight, problem.bias)
            assert isinstance(logits, mx.LazyLogits)
            logits = (torch.tanh(logits / 5) * 5)[:, :-1].float().reshape(-1, 300)
            loss = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())
            return SimpleNamespace(loss=loss)

    loss = recipe("causal_lm_loss")(Model(), labels, hidden=problem.hidden)

    exact = problem.exact()
    expected = torch.nn.functional.cross_entropy(exact.logits(softcap=5)[:, :-1].mT, labels[:, 1:])
    assert_same(loss, expected, problem, exact)
