"""Each token's likeliest ids against a stable sort of the unsharded layer in fp64."""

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
    make_problem,
    uneven,
)
from tests.support.schedules import schedule_of


def ranked(values, count):
    return values.double().argsort(dim=-1, descending=True, stable=True)[..., :count]


def top_k_of(values, count, **options):
    return mx.token_stats(mx.DenseLogits(values, **options), None, top_k=count).top_k


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("budget", [ROOMY, 40_000])
@pytest.mark.slow_if("triton-40000-dtype1", "triton-40000-dtype2")
def test_matches_fp64(device, dtype, budget):
    problem = make_problem((10, 2), 48, 1100, dtype, device, bias=True, vocab_size=1090)
    problem.labels[3] = -100
    problem.bias.data[1090:] = 100  # padding would come first
    exact, options = problem.exact(), {"temperature": 0.7, "vocab_size": 1090}
    budget *= 2 if dtype == torch.float64 else 1
    logits = mx.LinearLogits(
        *problem.inputs[:2], bias=problem.bias, memory_budget=budget, **options
    )

    def call():
        return mx.token_stats(logits, problem.labels, argmax=True, top_k=9)

    stats, z = call(), exact.logits(**options)
    assert ("keep" in schedule_of(call)) == (budget >= ROOMY)
    ids = ranked(z, 9).where(problem.labels[..., None] >= 0, -1)
    assert torch.equal(stats.top_k.ids, ids) and torch.equal(stats.argmax, ids[..., 0])
    assert_values(stats.top_k.log_probs, expected := reference.log_probs_at(z, ids), dtype)
    for log_probs in (stats.top_k.log_probs, expected):
        log_probs.backward(uneven(ids).to(log_probs.dtype))
    assert_gradients(problem.inputs, exact.inputs)


@pytest.mark.parametrize("count", [1, 64, 1024, 3000])
@pytest.mark.slow_if("triton-3000")
def test_the_likeliest_may_lie_anywhere(device, count):
    vocab = 131_071 if device.type == "cuda" else 20_011
    noise, places = uneven(torch.empty(vocab)), torch.arange(vocab)
    rows = [
        noise,
        noise - 5 * places.log1p(),  # frequent tokens first, as in a real vocabulary
        noise + 20 * (places >= vocab - count),
        noise + 20 * (places % 32 == 7),
        noise.bfloat16().float(),  # many ties
        noise.sign() * 0,  # nothing but ties, of 0 and -0
        -100 + 1e-4 * noise,  # closer than any 16-bit number could tell
        noise.masked_fill(places % 997 != 5, -math.inf),
    ]
    values = torch.stack(rows).to(device)
    top = top_k_of(values, count)
    assert torch.equal(top.ids, ranked(values, count))
    assert_values(top.log_probs, values.double().log_softmax(1).gather(1, top.ids), torch.float32)
    ties = values.gather(1, top.ids).diff() == 0
    assert not (top.log_probs.diff() > 0).any() and not top.log_probs.diff()[ties].any()


def test_it_ranks_before_the_softcap_and_the_temperature(device):
    weight = torch.tensor([[900.0], [1000.0], [0.0], [800.0]], device=device).bfloat16()
    logits = mx.LinearLogits(weight.new_ones(1, 1), weight, softcap=2.0, temperature=1e30)
    top = mx.token_stats(logits, None, top_k=3).top_k
    assert top.ids.tolist() == [[1, 0, 3]]
    assert_values(
        top.log_probs, torch.full_like(top.ids, 0.25, dtype=torch.float64).log(), weight.dtype
    )


def test_fp64_is_ranked_in_fp64():
    values = torch.tensor([1.0, 1 + 1e-12, 1 + 2e-12], dtype=torch.float64)
    assert top_k_of(values, 3).ids.tolist() == [2, 1, 0]


def test_places_beyond_the_vocabulary_are_blank_and_serve_a_teacher(device):
    values = torch.tensor([[0.0, 2.0, 1.0, 9.0]] * 2, device=device, requires_grad=True)
    logits, mask = mx.DenseLogits(values, vocab_size=3), torch.tensor([1, 0], device=device)
    top = mx.token_stats(logits, None, loss_mask=mask, top_k=5).top_k
    assert top.ids.tolist() == [[1, 2, 0, -1, -1], [-1] * 5]
    expected = [[-0.407606, -1.407606, -2.407606, -math.inf, -math.inf], [0.0] * 5]
    torch.testing.assert_close(top.log_probs, torch.tensor(expected, device=device))
    assert mx.distillation_loss(logits, top, loss_mask=mask).loss.abs() < 1e-6
    top.log_probs.exp().sum().backward()
    assert values.grad.abs().max() < 1e-6  # the probabilities sum to 1 whatever the logits are


@pytest.mark.parametrize("masked", [-math.inf, -1e9, -1e4])
@pytest.mark.parametrize("count", [3, 4])
def test_a_model_with_masked_ids_is_at_no_distance_from_its_own_top_k(device, masked, count):
    values = torch.tensor([[0, 1, masked, 3]], device=device, requires_grad=True)
    loss = mx.distillation_loss(mx.DenseLogits(values), top_k_of(values, count)).loss
    loss.backward()
    assert loss < 1e-5 and values.grad.abs().max() < 1e-5


@pytest.mark.parametrize("overflow", [math.nan, math.inf])
def test_an_overflow_shows_in_its_token_alone(device, overflow):
    values = uneven(torch.empty(3, 300, device=device))
    values[1, 77] = overflow
    top = top_k_of(values.requires_grad_(), 4)
    top.log_probs.sum().backward()
    assert top.log_probs.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]
    assert top.ids[1, 0] == 77 and values.grad.isfinite().all(1).tolist() == [True, False, True]


def test_dense_logits_in_any_strides(device):
    values = uneven(torch.empty(600, 3, 2, device=device)).bfloat16().permute(2, 1, 0)[:, ::2]
    assert torch.equal(top_k_of(values, 7).ids, ranked(values, 7))


def test_no_tokens(device):
    problem = make_problem((0, 2), 16, 40, torch.bfloat16, device)
    top = mx.token_stats(mx.LinearLogits(*problem.inputs), None, top_k=3).top_k
    top.log_probs.sum().backward()
    assert top.ids.shape == (0, 2, 3) and not problem.weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_both_routes_to_an_id_agree_and_repeat(set_tf32, dtype):
    set_tf32(True)
    problem = make_problem((700,), 1032, 9001, dtype, "cuda", bias=True)
    problem.shift_logits(-100)
    logits = mx.LinearLogits(*problem.inputs[:2], bias=problem.bias)
    top = mx.token_stats(logits, None, top_k=70).top_k

    def run():
        at = mx.token_stats(logits, None, log_probs_at=top.ids.repeat(1, 2)).log_probs_at
        return at, *torch.autograd.grad(at, problem.inputs, uneven(at))

    torch.testing.assert_close(run()[0][:, :70], top.log_probs, rtol=0, atol=0)
    assert all(map(torch.equal, run(), run()))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [64, 1024])
def test_it_keeps_to_the_budget(count):
    problem, budget = make_problem((16384,), 64, 32000, torch.bfloat16, "cuda"), 64 << 20
    logits = mx.LinearLogits(*problem.inputs, memory_budget=budget)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        mx.token_stats(logits, None, top_k=count)
    assert torch.cuda.max_memory_allocated() - before < budget + 16384 * (64 * count + 400)


@pytest.mark.gpu
def test_a_cuda_graph_ranks_new_inputs():
    problem = make_problem((40,), 64, 3000, torch.bfloat16, "cuda")
    ids, graph, stream = (
        problem.labels[:, None].repeat(1, 2),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def step():
        stats = mx.token_stats(mx.LinearLogits(*problem.inputs), None, log_probs_at=ids, top_k=5)
        both = torch.cat([stats.log_probs_at, stats.top_k.log_probs], 1)
        return stats.top_k.ids, both.detach(), *torch.autograd.grad(both.sum(), problem.inputs)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    problem.hidden.detach().neg_()
    ids[:, 1] = 7
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
