"""The FP8 backward on one rank: its error, its schedules, and when it gives way to bf16."""

import contextlib
import logging

import pytest
import torch

import megatron_xent as mx
from megatron_xent._engine import announcing
from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent.kernels import kernels_for
from tests.support import reference
from tests.support.fp8 import in_fp8
from tests.support.reference import assert_gradients, make_problem, relative_error, uneven
from tests.support.schedules import schedule_of

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("fp8_kernels", "cheap_streaming")


def logits_of(problem, **options):
    options = {"fp8_backward": True, "bias": problem.bias} | options
    return mx.LinearLogits(problem.hidden, problem.weight, **options)


def losses_of(problem, **options):
    return mx.cross_entropy(logits_of(problem, **options), problem.labels, reduction="none")


def with_exact_gradients(problem, upstream):
    exact = problem.exact()
    reference.cross_entropy(exact.logits(), exact.labels).backward(upstream.double())
    return exact


@pytest.mark.parametrize("schedule", ["keep", "recompute", "stream"])
@pytest.mark.slow_if("triton")
def test_each_schedule_keeps_forward_and_meets_fp64(device, schedule):
    problem = make_problem((300,), 40, 900, BF16, device, bias=True)
    problem.labels[5] = -100
    weights, main_grad = uneven(problem.labels), torch.zeros(900, 40, device=device)
    problem.weight.main_grad = main_grad
    itemsize = kernels_for(main_grad).slab_dtype(BF16).itemsize
    budget = (512 if schedule == "keep" else 128) * 1024 * itemsize + 260_000
    options = {"memory_budget": budget, "accumulate_into_main_grad": True}

    def loss(**more):
        if schedule == "recompute":
            return losses_of(problem, **options, **more) @ weights
        logits = logits_of(problem, **options, **more)
        return mx.cross_entropy(logits, problem.labels, loss_mask=weights, reduction="sum")

    results = []
    with in_fp8():
        assert schedule_of(lambda: results.append(loss())).startswith(schedule)
        results[0].backward()
    assert torch.equal(results[0], loss(fp8_backward=False))
    exact = with_exact_gradients(problem, weights)
    assert_gradients([problem.hidden, problem.bias], [exact.hidden, exact.bias])
    assert relative_error(main_grad, exact.weight.grad) < reference.GRADIENT_ERROR[BF16]


def test_a_part_common_to_the_weights_rows_does_not_reach_dx(device):
    problem = make_problem((40,), 32, 700, BF16, device)
    with torch.no_grad():
        problem.weight[:, :8] += 30
        problem.hidden[:, :8] = 0
    upstream = uneven(problem.labels)
    with in_fp8():
        losses_of(problem).backward(upstream)
    assert_gradients(problem.inputs, with_exact_gradients(problem, upstream).inputs)


@pytest.mark.parametrize("padding_gradient", [0.0, 1.0])
def test_a_common_label_with_an_outlying_row_does_not_spoil_other_tokens(padding_gradient):
    problem = make_problem((200,), 32, 900, BF16, "cuda" if torch.cuda.is_available() else "cpu")
    with torch.no_grad():
        problem.hidden[:, :8], problem.weight[7, :8], problem.labels[50:] = 0, 30, 7
    upstream = uneven(problem.labels)
    upstream[50:] = padding_gradient
    with in_fp8():
        losses_of(problem).backward(upstream)
    exact = with_exact_gradients(problem, upstream).hidden.grad
    assert relative_error(problem.hidden.grad[:50], exact[:50]) < reference.GRADIENT_ERROR[BF16]


@pytest.mark.parametrize("vocab", [650, 700])
def test_a_zero_head_whose_entries_all_round_one_way(device, vocab):
    problem = make_problem((130,), 32, vocab, BF16, device)
    with torch.no_grad():
        problem.weight.zero_()
        problem.hidden += 1
    upstream = uneven(problem.labels).abs()
    with in_fp8():
        losses_of(problem).backward(upstream)
    exact = with_exact_gradients(problem, upstream)
    assert not problem.hidden.grad.any()
    assert_gradients([problem.weight], [exact.weight])
    unseen = problem.labels.bincount(minlength=vocab) == 0
    ratio = problem.weight.grad[unseen].double().norm() / exact.weight.grad[unseen].norm()
    assert abs(ratio - 1) < 5e-3


def test_very_unlikely_tokens_keep_their_gradient(device):
    """A cluster of them, as a model makes of the ids that it never sees. One channel tells them
    from the others, so that channel of dX is their mass alone. In e4m3 they would round to 0."""
    problem = make_problem((100,), 32, 900, BF16, device, vocab_size=300)
    with torch.no_grad():
        problem.hidden[:] = problem.hidden[:1] + 0.1 * problem.hidden
        problem.hidden[:, 0], problem.weight[:300, 0], problem.weight[300:, 0] = 1, 0, -10
        problem.weight[300:, 1:] *= 0.3
    upstream = torch.ones(100, device=device)
    with in_fp8():
        losses_of(problem).backward(upstream)
    exact = with_exact_gradients(problem, upstream)
    assert exact.logits().softmax(1)[:, 300:].median() < 3e-8
    lengths = [it.weight.grad[300:].double().norm(dim=1) for it in (problem, exact)]
    assert abs((lengths[0] / lengths[1]).mean() - 1) < 5e-3
    assert abs(problem.hidden.grad[:, 0].double().sum() / exact.hidden.grad[:, 0].sum() - 1) < 0.02


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_the_size_of_the_upstream_gradient_does_not_matter(device, factor):
    problem = make_problem((20,), 32, 500, BF16, device)
    upstream = factor * uneven(problem.labels)
    with in_fp8():
        losses_of(problem).backward(upstream)
    assert_gradients(problem.inputs, with_exact_gradients(problem, upstream).inputs)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_reaches_both_gradients_and_no_other_token(device, bad, entropy):
    problem = make_problem((20,), 32, 500, BF16, device)
    upstream = uneven(problem.labels)
    upstream[3] = bad
    with in_fp8():
        stats = mx.token_stats(logits_of(problem), problem.labels, entropy=entropy)
        (stats.entropy if entropy else stats.log_prob).backward(upstream)
    assert problem.hidden.grad.isfinite().all(1).tolist() == [row != 3 for row in range(20)]
    assert not problem.weight.grad.isfinite().any()


def test_it_repeats_bit_for_bit_also_through_a_retained_or_offloaded_graph(device):
    sizes = ((3000,), 256, 9000) if device.type == "cuda" else ((20,), 32, 300)
    problem = make_problem(*sizes, BF16, device)
    upstream = uneven(problem.labels)
    with in_fp8():
        runs = [torch.autograd.grad(losses_of(problem), problem.inputs, upstream) for _ in range(2)]
        with torch.autograd.graph.save_on_cpu():
            losses = losses_of(problem)
        runs.append(torch.autograd.grad(losses, problem.inputs, upstream, retain_graph=True))
        losses.backward(upstream)
    assert all(torch.equal(*pair) for run in runs[1:] for pair in zip(runs[0], run, strict=True))
    assert_gradients(problem.inputs, with_exact_gradients(problem, upstream).inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [2**30, 12 << 20])
def test_a_cuda_graph_gives_the_eager_bits_on_new_inputs(budget):
    problem, other = (make_problem((2000,), 128, 9001, BF16, "cuda", seed=it) for it in (0, 1))

    def step():
        loss = mx.cross_entropy(logits_of(problem, memory_budget=budget), problem.labels)
        return torch.autograd.grad(loss, problem.inputs)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), ForcedFp8():
        step()
    with in_fp8(), torch.cuda.graph(graph, stream=stream):
        captured = step()
    with torch.no_grad():
        for name in ("hidden", "weight", "labels"):
            getattr(problem, name).copy_(getattr(other, name))
    graph.replay()
    torch.cuda.synchronize()
    with in_fp8(), torch.cuda.stream(stream):
        eager = step()
    torch.cuda.synchronize()
    assert all(map(torch.equal, captured, eager))


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("mib", [200, 1024])
def test_it_keeps_to_the_budget(mib, reduction):
    """So wide a vocabulary that W in FP8, at 64 MiB, is far more than all that is per token."""
    problem = make_problem((1024,), 256, 262144, BF16, "cuda")
    problem.weight.main_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    problem.weight.sparse_placeholder_grad = True
    logits = logits_of(problem, memory_budget=mib << 20, accumulate_into_main_grad=True)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with in_fp8():
            mx.cross_entropy(logits, problem.labels, reduction=reduction).sum().backward()
    assert torch.cuda.max_memory_allocated() - before <= (mib + 12) << 20


def test_it_runs_under_torch_compile():
    problem = make_problem((20,), 32, 500, BF16, "cuda" if torch.cuda.is_available() else "cpu")
    upstream, runs = uneven(problem.labels), []
    for function in (losses_of, torch.compile(losses_of, backend="aot_eager", fullgraph=True)):
        with in_fp8():
            runs.append(torch.autograd.grad(function(problem), problem.inputs, upstream))
    assert all(map(torch.equal, *runs))


def _top_k(logits, labels):
    return mx.token_stats(logits, labels, top_k=2).top_k.log_probs


def _distilled(logits, labels):
    return mx.distillation_loss(logits, mx.TopK(labels[:, None], -labels[:, None].float())).loss


@pytest.mark.parametrize(
    ("dtype", "loss", "is_forced", "cause"),
    [
        (BF16, mx.cross_entropy, False, "bf16 is faster at this size|the head is not on a GPU"),
        (torch.float16, mx.cross_entropy, True, "the head is in float16, not bfloat16"),
        (torch.float32, mx.cross_entropy, True, "the head is in float32, not bfloat16"),
        (BF16, _top_k, True, "it serves only cross-entropy, and log-probs with entropy"),
        (BF16, _distilled, True, "it serves only cross-entropy, and log-probs with entropy"),
    ],
)
def test_where_it_gives_way_nothing_changes_and_the_log_says_why_once(
    caplog, dtype, loss, is_forced, cause
):
    problem = make_problem((20,), 32, 500, dtype, "cuda" if torch.cuda.is_available() else "cpu")
    announcing._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "megatron_xent"), contextlib.ExitStack() as stack:
        if is_forced:
            stack.enter_context(ForcedFp8())
        runs = [
            torch.autograd.grad(
                loss(logits_of(problem, fp8_backward=it), problem.labels).sum(), problem.inputs
            )
            for it in (False, True, True)
        ]
    assert all(map(torch.equal, runs[0], runs[1]))
    assert caplog.messages in [[f"no FP8 backward, since {it}"] for it in cause.split("|")]


def test_another_gpu_gives_way(triton_device, monkeypatch, caplog):
    from tests.support import interpreter

    interpreter.route_to_kernels(monkeypatch, interpreter.AMPERE)
    problem = make_problem((5,), 32, 300, BF16, triton_device)
    announcing._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "megatron_xent"), ForcedFp8() as forced:
        losses_of(problem).sum().backward()
    assert caplog.messages == ["no FP8 backward, since the GPU is not a Hopper"]
    with pytest.raises(RuntimeError, match="did not run"):
        forced.require_a_run()


@pytest.mark.parametrize("value", [1, "false", None])
def test_the_option_is_true_or_false(value):
    with pytest.raises(TypeError, match="fp8_backward must be True or False"):
        logits_of(make_problem((2,), 4, 8, BF16, "cpu"), fp8_backward=value)
