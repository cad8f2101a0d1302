"""The GEMM kernels claim their tiles as they go, and no result depends on who claims which."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent.kernels.gpu import tile_table
from megatron_xent.kernels.gpu.forward import choice
from scripts.benchmark.held_sms import with_held_sms
from tests.support.reference import ROOMY, make_problem, tight_budget, uneven


@pytest.fixture(params=["the GPU's own kernel", "the general kernel"])
def either_kernel(request, monkeypatch):
    if request.param == "the general kernel":
        monkeypatch.setattr(choice, "why_not_hopper", lambda weight: "a test")


@pytest.fixture(params=["keep", "recompute"])
def make_step(request, either_kernel):
    """Steps with several tiles for each SM."""

    def make_step(seed=0):
        problem = make_problem((2100,), 328, 20001, torch.bfloat16, "cuda", seed=seed)
        budget = ROOMY if request.param == "keep" else 16 * tight_budget(problem)
        upstream = uneven(problem.labels)

        def step():
            logits = mx.LinearLogits(*problem.inputs, memory_budget=budget)
            losses = mx.cross_entropy(logits, problem.labels, reduction="none")
            return losses.detach(), *torch.autograd.grad(losses, problem.inputs, upstream)

        return step, problem

    return make_step


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter's order of programs")
def test_late_programs_leave_their_share_to_the_first(triton_device, monkeypatch):
    """The interpreter starts a program when the one before has ended, as if its SM were held."""
    from triton.runtime.interpreter import InterpreterBuilder

    dot, multiplied_by = InterpreterBuilder.create_dot, []

    def recording_dot(builder, *operands):
        multiplied_by.append(builder.grid_idx[0])
        return dot(builder, *operands)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", recording_dot)
    problem = make_problem((5,), 16, 8 * 256, torch.float16, triton_device)
    logits = mx.LinearLogits(*problem.inputs, softcap=30.0)
    mx.cross_entropy(logits, problem.labels, label_smoothing=0.1).backward()  # which recomputes
    assert multiplied_by == [0, 0, 0, 0, 0, 0, 1, 2] * 2


@pytest.mark.gpu
def test_the_number_of_programs_changes_no_bit(make_step, monkeypatch):
    step, problem = make_step()
    expected, gpu = step(), tile_table.gpu_of(problem.weight.device)
    for sms in (1, 7, 3 * gpu.sms):
        monkeypatch.setattr(tile_table, "gpu_of", lambda device, sms=sms: gpu._replace(sms=sms))
        assert_same_bits(step(), expected)


@pytest.mark.gpu
def test_held_sms_change_no_bit(make_step):
    step, _ = make_step()
    assert_same_bits(with_held_sms(step)(), step())


@pytest.mark.gpu
def test_streams_and_graphs_at_once(make_step):
    """Graphs, because they can be queued on all streams before any starts."""
    lanes = []
    for seed in range(3):
        (step, problem), stream, graph = (
            make_step(seed),
            torch.cuda.Stream(),
            torch.cuda.CUDAGraph(),
        )
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            lanes.append((step, problem, stream, graph, step()))

    for _ in range(3):
        for _, problem, *_ in lanes:
            problem.hidden.data.copy_(problem.hidden.data.roll(1, 0))  # so no old result will do
        torch.cuda._sleep(10**7)
        for _, _, stream, graph, _ in lanes:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for step, *_, replayed in lanes:
            assert_same_bits(replayed, step())
