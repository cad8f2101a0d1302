"""After running out of memory, the message names the budget, and the next call is right."""

import weakref

import pytest
import torch

import megatron_xent as mx
from megatron_xent._backward import products
from megatron_xent._engine import keep
from tests.support import reference
from tests.support.reference import make_problem, uneven

MIB = 1 << 20


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_call_frees_its_slab(monkeypatch, no_cycle_collector, phase):
    device = "cuda" if torch.cuda.is_available() else "cpu"  # the interpreter makes cycles
    problem = make_problem((12,), 24, 600, torch.bfloat16, device)
    hidden, weight = problem.inputs
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    slabs, new_slab = [], keep.new_slab

    def step():
        options = {"accumulate_into_main_grad": True, "memory_budget": 64 * MIB}
        losses = mx.linear_cross_entropy(
            hidden, weight, problem.labels, reduction="none", **options
        )
        losses.backward(uneven(losses))

    def watched_slab(*args, **kwargs):
        slab = new_slab(*args, **kwargs)
        slabs.append(weakref.ref(slab.untyped_storage()))
        return slab

    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    # Autograd's CUDA thread would let go of the graph only just after the error has arrived here.
    with monkeypatch.context() as patch, torch.autograd.set_multithreading_enabled(False):
        patch.setattr(keep, "new_slab", watched_slab)
        place = (keep, "combine_ranks") if phase == "forward" else (products, "matmul_into")
        patch.setattr(*place, fail)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            step()
    message = str(caught.value)
    del caught
    assert message.startswith("CUDA out of memory.") and "--fused-lm-head-budget-mb 64" in message
    assert f"memory_budget={64 * MIB}" in message
    assert ("main_grad" in message) == (phase == "backward")
    assert [slab() for slab in slabs] == [None]

    step()
    exact = problem.exact()
    losses = reference.cross_entropy(exact.logits(), problem.labels)
    losses.backward(uneven(losses).double())
    assert reference.relative_error(weight.main_grad, exact.weight.grad) < 4e-3
    reference.assert_gradients([hidden], [exact.hidden])


@pytest.mark.gpu
def test_a_budget_larger_than_the_gpu():
    vocab = 1 << 18
    tokens = torch.cuda.get_device_properties().total_memory // (2 * vocab) + 1024
    hidden = torch.zeros(tokens, 16, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.zeros(vocab, 16, dtype=torch.bfloat16, device="cuda")
    labels = torch.zeros(tokens, dtype=torch.int64, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="memory_budget="):
        mx.linear_cross_entropy(hidden, weight, labels, memory_budget=1 << 50)
    loss = mx.linear_cross_entropy(hidden, weight, labels, memory_budget=1024 * MIB)
    loss.backward()
    assert loss.item() == pytest.approx(12.476649, abs=1e-4)
