"""The planner takes FP8 only where it is faster, and within the same budget."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_xent import LinearLogits, cross_entropy
from megatron_xent._inputs.stamp import stamped
from megatron_xent._plan.budget import Demand, Scratch, make_plan, slab_shape
from megatron_xent._plan.fp8_cost import Fp8Offer
from megatron_xent._plan.fp8_offer import fp8_offer
from megatron_xent._plan.streaming import faster_stream
from megatron_xent.kernels import machine, reference
from megatron_xent.kernels.fp8 import BLOCK
from megatron_xent.kernels.sizes import MIB
from tests.support.machines import gpu


def plan(rows, hidden_size, columns, budget=4096 * MIB, needed=(True, True), **more):
    offer = Fp8Offer(hidden_size, *needed, **more)
    return make_plan(Demand(rows, columns, budget, Scratch(((12, 256),)), 2, True, fp8=offer))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.integers(1, 100000), st.integers(1, 9000), st.integers(1, 300000), st.integers(14, 36),
    st.sampled_from([(True, True), (True, False), (False, True)]), st.booleans(),
)  # fmt: skip
def test_a_plan_fits_its_budget(rows, hidden_size, columns, budget_bits, needed, is_forced):
    budget = 1 << budget_bits
    for _ in range(3):  # bf16's least budget, and then FP8's
        try:
            made = plan(rows, hidden_size, columns, budget, needed, is_forced=is_forced)
            break
        except ValueError as error:
            budget = int(str(error).split()[-2])
    assert made.is_fp8 or not is_forced
    stream = faster_stream(made, 4 * hidden_size * columns * needed[1])
    for it, held in [(made, 0)] + ([(stream.chunk, stream.sum_bytes)] if stream else []):
        height, width = slab_shape(it.demand.rows, it.slab_columns, it.is_fp8)
        scratch = max(it.scratch_bytes, it.operand_columns * hidden_size * needed[0])
        assert held + 2 * height * width + scratch <= budget
        assert it.operand_columns % BLOCK == 0
    assert stream is None or stream.chunk.kept_columns == columns


@pytest.mark.parametrize(
    ("shape", "is_fp8"),
    [
        ((8192, 4096, 128256), True),
        ((8192, 1024, 151936), True),
        ((8192, 4096, 16128), False),  # a narrow shard
        ((512, 4096, 128256), False),  # too few tokens to repay rounding W
        ((16384, 256, 128256), False),  # too small an H to repay the pass
    ],
)
def test_it_is_taken_where_it_is_faster(shape, is_fp8):
    slower = "no FP8 backward, since bf16 is faster at this size"
    assert plan(*shape).backward == ("FP8 backward" if is_fp8 else slower)


@pytest.fixture
def plan_on(monkeypatch):
    """Plans as for a head on that GPU."""

    def plan_on(properties, rows, hidden_size, columns):
        machine.tensor_core_slowdown.cache_clear()
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        on_gpu = {"is_cuda": True, "device": torch.device("cuda", 0)}
        weight = SimpleNamespace(shape=(columns, hidden_size), dtype=torch.bfloat16, **on_gpu)
        needed = True, True, False
        permits = SimpleNamespace(permits_fp8=True)
        head = SimpleNamespace(weight=weight, needed=needed, plan=permits, kernels=reference)
        return plan(rows, hidden_size, columns, slowdown=fp8_offer(head).slowdown)

    yield plan_on
    machine.tensor_core_slowdown.cache_clear()


@pytest.mark.parametrize(
    ("shape", "is_fp8"),
    [
        ((8192, 4096, 16128), True),
        ((512, 4096, 128256), True),
        ((16384, 256, 128256), True),
        ((128, 4096, 128256), False),
        ((1024, 1024, 16128), False),
    ],
)
def test_an_h20_takes_it_sooner_since_its_gemms_are_slower(plan_on, shape, is_fp8):
    assert plan_on(gpu("NVIDIA H20", 9, sms=78), *shape).is_fp8 == is_fp8


@pytest.mark.parametrize(
    ("name", "sms"),
    [("H100 80GB HBM3", 132), ("H100 PCIe", 114), ("H200", 132), ("H100 MIG 3g.40gb", 60)],
)
def test_the_other_hoppers_plan_alike(plan_on, name, sms):
    for shape in ((8192, 4096, 16128), (8192, 4096, 128256)):
        assert plan_on(gpu(f"NVIDIA {name}", 9, sms=sms), *shape) == plan(*shape)


@pytest.mark.parametrize("shape", [(32768, 4096, 128256), (16384, 1024, 151936)])
def test_a_long_call_streams_in_fp8(shape):
    assert faster_stream(plan(*shape), 4 * shape[1] * shape[2]).chunk.is_fp8


def test_the_plan_says_nothing_of_fp8_in_a_call_without_a_backward():
    weight, said = torch.ones(300, 8, dtype=torch.bfloat16, requires_grad=True), []
    logits = stamped(LinearLogits(weight[:4].detach(), weight, fp8_backward=True), said.append)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            cross_entropy(logits, torch.zeros(4).long())
    assert said[0].endswith("the head is not on a GPU") and said[1].endswith("MiB budget")


def test_a_call_that_skips_most_tokens_decides_again():
    made = plan(8192, 4096, 128256)
    assert made.is_fp8 and not made.for_rows(300).is_fp8
    assert made.for_rows(0).why_not_fp8 == "no token counts"


def test_a_budget_that_only_bf16_fits_is_no_error():
    assert plan(8, 4096, 1000, 50_000).why_not_fp8 == "the budget is too small for it"


def test_an_obstacle_leaves_the_plan_as_it_was():
    blocked = plan(32768, 4096, 128256, obstacle="of this")
    plain = make_plan(blocked.demand._replace(fp8=None))
    assert blocked.backward == "no FP8 backward, since of this" and str(blocked) == str(plain)
    assert len({str(faster_stream(it, 2004 * MIB)) for it in (blocked, plain)}) == 1
