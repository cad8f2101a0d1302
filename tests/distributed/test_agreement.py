"""Ranks start the same collectives, and say so when their inputs would make them differ."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import megatron_xent as mx
from megatron_xent._engine.stream import Stream
from megatron_xent._self_check import comparisons
from tests.support.reference import make_problem
from tests.support.schedules import streaming


@pytest.fixture
def group(several_ranks):
    return several_ranks


def test_budgets_that_differ_are_refused(device, group):
    problem = make_problem((8,), 8, 20, torch.float32, device)
    budget = (1 + group.rank()) << 32
    with pytest.raises(ValueError, match=f"memory_budget must be the same .* got {budget} here"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels, group=group, memory_budget=budget)


def test_options_for_fp8_that_differ_are_refused(device, group):
    problem, options = make_problem((8,), 8, 20, torch.bfloat16, device), {"group": group}
    with pytest.raises(ValueError, match=r"fp8_backward must be the same .* got \[0, 1"):
        mx.linear_cross_entropy(
            *problem.inputs, problem.labels, fp8_backward=group.rank() > 0, **options
        )


def test_dense_logits_whose_masks_differ_are_refused(device, group):
    labels = torch.zeros(8, dtype=torch.int64, device=device)
    labels[: group.rank()] = -100
    with pytest.raises(ValueError, match=r"must be the same on every rank .* leave \[8, 7"):
        mx.cross_entropy(mx.DenseLogits(torch.zeros(8, 4, device=device), group=group), labels)


@pytest.mark.parametrize("form", ["linear", "sequence parallel", "dense", "mask", "teacher"])
def test_lengths_that_differ_are_refused_though_as_many_tokens_count(device, group, form):
    tokens, is_split = 8 + 2 * group.rank(), form in ("sequence parallel", "teacher")
    problem = make_problem((tokens,), 8, 20, torch.float32, device)
    logits = mx.LinearLogits(*problem.inputs, group=group, sequence_parallel=is_split)
    labels = problem.labels.repeat(group.size() if is_split else 1)
    labels[8:] = -100
    with pytest.raises(ValueError, match="labels must be the same on every rank .* they have"):
        if form == "teacher":
            mx.distillation_loss(logits, logits, labels=labels)
        elif form == "mask":
            mx.token_stats(logits, labels, support=problem.logits() > 0)
        else:
            dense = mx.DenseLogits(problem.logits(), group=group)
            mx.cross_entropy(dense if form == "dense" else logits, labels)


def test_widths_either_side_of_the_offset_probe_are_refused(device, group):
    problem = make_problem((4,), 8, 2048 + group.rank(), torch.bfloat16, device)
    with pytest.raises(ValueError, match=r"as many vocabulary rows .* got \[2048, 2049"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels, group=group)


def test_a_flop_counter_on_one_rank_changes_nothing(device, group):
    problem = make_problem((32,), 8, 20, torch.float32, device)
    problem.labels[:8] = -100
    with FlopCounterMode(display=False) if group.rank() == 0 else contextlib.nullcontext():
        counted = mx.linear_cross_entropy(*problem.inputs, problem.labels, group=group)
    assert counted == mx.linear_cross_entropy(*problem.inputs, problem.labels, group=group)


@pytest.mark.usefixtures("cheap_streaming")
def test_a_streamed_student_gathers_its_teacher_once(device, group):
    tokens, options = 840 // group.size(), {"group": group, "sequence_parallel": True}
    student, teacher = (make_problem((tokens,), h, 1000, torch.float32, device) for h in (8, 24))
    with (
        mock.patch.object(
            dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor
        ) as gather,
        mock.patch.object(Stream, "forward", autospec=True, side_effect=Stream.forward) as stream,
    ):
        mx.distillation_loss(
            mx.LinearLogits(*student.inputs, memory_budget=2 << 20, **options),
            mx.LinearLogits(*teacher.inputs, **options),
        ).loss.backward()
    assert stream.called
    assert [call.args[1].shape for call in gather.call_args_list].count((tokens, 24)) == 1


def test_the_self_check_streams_on_every_rank(device, group):
    with streaming():
        comparisons(device, group)["cross-entropy, stream schedule"]()
