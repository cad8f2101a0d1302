"""The tiles of Ampere and Blackwell, on whichever GPU is here, or under the interpreter."""

import pytest
import torch

import megatron_xent as mx
from megatron_xent.kernels.gpu import tile_table
from tests.support import reference
from tests.support.interpreter import GPUS


@pytest.fixture(params=[80, 100, 120])
def sizes(request, triton_device, monkeypatch):
    """Takes that GPU's tiles, and returns N, H and V."""
    capability = request.param
    gpu, on_gpu = GPUS[capability], triton_device.type == "cuda"
    if on_gpu and tile_table.gpu_of(triton_device).shared_bytes < gpu.shared_bytes:
        pytest.skip("this GPU has less shared memory")
    monkeypatch.setattr(tile_table, "gpu_of", lambda device: gpu)
    if capability != 100:
        monkeypatch.setenv("DISABLE_MMA_V3", "1")  # makes Hopper use their `mma.sync`
    return (517, 328, 9001) if on_gpu else (9, 72, 531)


@pytest.mark.parametrize("case", ["keep", "recompute", "every option", "fp16"])
def test_matches_fp64(triton_device, sizes, case):
    tokens, hidden_size, vocab = sizes
    dtype, has_options = torch.float16 if case == "fp16" else torch.bfloat16, case == "every option"
    ours = reference.make_problem(
        (tokens,), hidden_size, vocab, dtype, triton_device, bias=has_options
    )
    exact, upstream = ours.exact(), reference.uneven(ours.labels)
    options = {"softcap": 30.0, "temperature": 0.7} if has_options else {}
    budget = reference.tight_budget(ours) if case == "recompute" else reference.ROOMY

    logits = mx.LinearLogits(*ours.inputs[:2], bias=ours.bias, memory_budget=budget, **options)
    stats = mx.token_stats(logits, ours.labels, entropy=has_options)
    actual, expected = stats.log_prob, reference.log_prob(exact.logits(**options), ours.labels)
    if has_options:
        actual = actual + stats.entropy
        expected = expected + reference.entropy(exact.logits(**options))
    actual.backward(upstream)
    expected.backward(upstream.double())
    reference.assert_values(actual, expected, dtype)
    reference.assert_gradients(ours.inputs, exact.inputs)


def test_distils_from_logits_stored_in_fp32(triton_device, sizes):
    tokens, hidden_size, vocab = sizes
    student, teacher = (
        reference.make_problem(
            (tokens,), hidden_size, vocab, torch.bfloat16, triton_device, seed=it
        )
        for it in (0, 1)
    )
    exact, upstream = student.exact(), reference.uneven(student.labels)
    logits = (mx.LinearLogits(*it.inputs) for it in (student, teacher))
    actual = mx.distillation_loss(*logits, kind="forward_kl", reduction="none").loss
    expected = reference.divergence("forward_kl", exact.logits(), teacher.exact().logits().detach())
    actual.backward(upstream)
    expected.backward(upstream.double())
    reference.assert_values(actual, expected, torch.bfloat16)
    reference.assert_gradients(student.inputs, exact.inputs)
