"""dX is summed over ranks once in each backward, in fp32, whatever the schedule."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_xent as mx
from megatron_xent._engine import run
from tests.support.reference import relative_error
from tests.support.schedules import streaming, watching_streams
from tests.support.traffic import Call, Wire

pytestmark = pytest.mark.usefixtures("cheap_streaming")
either_layout = pytest.mark.parametrize("sequence_parallel", [False, True])


@pytest.fixture
def group(several_ranks):
    return several_ranks


def one_sum_in_fp32(call):
    return 4 * call.tokens * call.hidden_size * (1 if call.options["sequence_parallel"] else 2)


@either_layout
@pytest.mark.parametrize("real", [None, 590], ids=["all ranks", "one rank has columns"])
@pytest.mark.parametrize(
    "name",
    [
        *("keep", "recompute", "two_terms", "stream", "stream_per_token", "stream_and_miss"),
        *("stream_top_k_teacher", "stream_dense_teacher"),
    ],
)
def test_skipped_tokens_and_padding_add_nothing(device, group, name, real, sequence_parallel):
    options = {"sequence_parallel": sequence_parallel, "vocab_size": real}
    call = Call(device, group, frozen=name == "stream_per_token", skips=True, **options)
    wire, _ = call.run(name)
    assert wire.sent["dX"] == one_sum_in_fp32(call)
    assert name != "stream_and_miss" or call.on_miss.called


@either_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_second_backward_sends_as_much_and_spares_the_first(
    device, group, dtype, sequence_parallel
):
    call, gradients = Call(device, group, dtype=dtype, sequence_parallel=sequence_parallel), []
    with streaming():
        loss, exact, _ = call.stream()
    for factor in (2, -5):
        with Wire(call.hidden_size) as wire:
            gradients.append(torch.autograd.grad(factor * loss, call.leaves, retain_graph=True))
        assert wire.sent["dX"] == one_sum_in_fp32(call)
    exact.backward()
    for factor, own in zip((2, -5), gradients, strict=True):
        for leaf, gradient in zip(call.leaves, own, strict=True):
            leaf.grad = (gradient.double() / factor).to(dtype)
        call.assert_gradients()


@either_layout
def test_streaming_rounds_dx_no_more_often_than_keeping(device, group, sequence_parallel):
    call = Call(device, group, sequence_parallel=sequence_parallel)
    with streaming():
        streamed, exact, upstream = call.stream()
    kept = mx.cross_entropy(call.logits(), call.labels, loss_mask=call.weights, reduction="sum")
    exact.backward(upstream.double())
    expected, *_ = call.own([x.grad for x in call.exact.inputs])
    streamed_error, kept_error = (
        relative_error(*torch.autograd.grad(loss, call.leaves[0], upstream), expected)
        for loss in (streamed, kept)
    )
    assert streamed_error < 1.1 * kept_error


def test_a_sum_that_is_left_to_the_caller_is_not_sent(device, group):
    call = Call(device, group, reduce_hidden_grad=False)
    with streaming(), Wire(call.hidden_size) as wire:
        loss, exact, upstream = call.stream()
        loss.backward(upstream)
    assert not wire.sent["dX"]
    dist.all_reduce(call.leaves[0].grad)
    exact.backward(upstream.double())
    call.assert_gradients()


@either_layout
@pytest.mark.parametrize("name", ["stream", "stream_top_k_teacher"])
def test_the_planner_is_told_what_is_sent(device, group, name, sequence_parallel):
    call = Call(device, group, skips=True, sequence_parallel=sequence_parallel, vocab_size=590)
    with mock.patch.object(run, "faster_stream", wraps=run.faster_stream) as planner:
        wire, chunks = call.run(name)
    traffic, ranks = planner.call_args.args[-1], group.size()
    assert traffic.hidden_grad_bytes == wire.sent["dX"] * (ranks - 1) // ranks
    # The census, dX, X's gather, and the checks on a teacher's ids.
    once = 2 + sequence_parallel + ("teacher" in name)
    assert chunks > 1 and wire.collectives == once + chunks * traffic.collectives


def test_slow_collectives_stop_only_a_sharded_head_from_streaming(device, group, monkeypatch):
    monkeypatch.setattr("megatron_xent._plan.streaming._FLOPS_PER_COLLECTIVE", 1e12)
    call = Call(device, group)
    with watching_streams() as streams:
        call.stream()
    assert not streams
    alone = mx.LinearLogits(*call.leaves[:2], memory_budget=call.short_budget)
    with streaming():
        mx.cross_entropy(alone, call.labels % len(alone.weight))


@pytest.mark.gpu
def test_a_cuda_graph_streams_under_sequence_parallelism(device, group):
    call = Call(device, group, sequence_parallel=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        loss = mx.cross_entropy(call.logits(memory_budget=call.short_budget), call.labels)
        return torch.autograd.grad(loss, call.leaves)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    # NCCL's watchdog polls events from a thread of its own.
    with streaming(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        gradients = step()
    for _ in range(2):
        graph.replay()
        assert max(map(relative_error, gradients, (x.double() for x in expected))) < 1e-4
