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
from tests.support.reference import make_problem, uneven
from tests.support.schedules import streaming
from tests.support.sharded import Sharded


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


@pytest.mark.parametrize("first", [None, 64])
def test_numbers_of_samples_that_differ_are_refused(device, group, first):
    problem = make_problem((8,), 8, 20, torch.bfloat16, device)
    options = {"group": group, "backward_samples": 128 if group.rank() else first}
    with pytest.raises(ValueError, match=rf"backward_samples must be .* got \[{first or 0}, 128"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels, **options)


def test_an_h20_beside_an_h100_is_refused_only_with_fp8(device, group, monkeypatch):
    problem, slowdown = make_problem((8,), 8, 20, torch.bfloat16, device), 5 if group.rank() else 1
    monkeypatch.setattr("megatron_xent._inputs.agreement.tensor_core_slowdown", lambda _: slowdown)
    mx.linear_cross_entropy(*problem.inputs, problem.labels, group=group)
    with pytest.raises(ValueError, match=r"the GPU must be the same .* \[1, 5"):
        mx.linear_cross_entropy(*problem.inputs, problem.labels, group=group, fp8_backward=True)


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


def swap_two_labels(case, options):
    case.labels[[1, 2]] = case.labels[[2, 1]]


def move_the_mask(case, options):
    options["loss_mask"] = options["loss_mask"].roll(1)


def weigh_one_token_more(case, options):
    options["loss_mask"][5, 1] *= 1.01


def change_one_state(case, options):
    case.leaves[0].data[5, 1] = case.leaves[0].data[6, 0]


def drop_other_channels_out(case, options):
    case.leaves[0].data[..., ::10] = 0


def warm_one_token(case, options):
    options["temperature"] = options["temperature"].index_fill(0, case.labels.new_tensor(3), 0.8)


DIFFERENCES = [
    (swap_two_labels, "labels and loss_mask must be the same .* but they differ"),
    (move_the_mask, "labels and loss_mask must be the same"),
    (weigh_one_token_more, "loss_mask must be the same .* its values differ"),
    (change_one_state, "hidden must be the same"),
    (drop_other_channels_out, "hidden must be the same"),
    (warm_one_token, "temperature must be the same"),
    (lambda case, options: options.update(softcap=30.0), "options must be the same .* softcap="),
    (lambda case, options: options.update(z_loss=1e-4), "options must be the same .* z_loss="),
]


@pytest.mark.parametrize(("change", "complaint"), DIFFERENCES)
def test_a_rank_with_other_values_is_refused_before_anything_is_written(
    device, group, change, complaint
):
    case = Sharded(device, group)
    hidden, weight, _ = case.leaves
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    options = {"loss_mask": torch.ones_like(case.labels).float(), "accumulate_into_main_grad": True}
    options["loss_mask"][8], options["temperature"] = 0, torch.full_like(options["loss_mask"], 0.7)
    if group.rank() == group.size() - 1:
        change(case, options)
    with pytest.raises(ValueError, match=complaint):
        mx.linear_cross_entropy(hidden, weight, case.labels, group=group, **options).backward()
    assert not weight.main_grad.any()


@pytest.mark.parametrize("name", ["log_probs_at", "support.ids", "teacher.ids", "teacher.hidden"])
def test_so_is_one_with_other_ids_or_another_teacher(device, group, name):
    case, theirs = Sharded(device, group), Sharded(device, group, seed=1)
    ids = torch.stack([case.labels.clamp(min=0), torch.full_like(case.labels, 7 + group.rank())], 2)
    theirs.leaves[0].data *= 1 + group.rank()
    offsets = torch.arange(0, ids.numel() + 1, 2, device=device)
    with pytest.raises(ValueError, match=f"{name} must be the same on every rank"):
        if name == "log_probs_at":
            mx.token_stats(case.logits(), log_probs_at=ids)
        elif name == "support.ids":
            mx.token_stats(case.logits(), case.labels, support=mx.Support(ids.view(-1), offsets))
        else:
            top_k = mx.TopK(ids, torch.full_like(ids, -2).float())
            mx.distillation_loss(case.logits(), top_k if name == "teacher.ids" else theirs.logits())


def test_ranks_may_differ_by_rounding_and_in_ignored_tokens(device, group):
    case = Sharded(device, group, shape=(64, 2))
    case.labels[:8] = -100
    expected = mx.cross_entropy(case.logits(), case.labels)
    if group.rank():
        case.leaves[0].data *= 1 + 2**-7 * uneven(case.leaves[0]).sign()
        case.leaves[0].data[:8] = 100
    assert mx.cross_entropy(case.logits(), case.labels).item() == pytest.approx(
        expected.item(), 1e-2
    )


@pytest.mark.parametrize("counted", ["the last sequence", "a few tokens"])
def test_the_sample_finds_the_tokens_that_count(device, group, counted):
    case = Sharded(device, group, shape=(1056, 3), width=8)
    if counted == "a few tokens":
        case.labels[:700] = case.labels[710:] = -100
    case.leaves[0].data[:, 2] += group.rank()
    with pytest.raises(ValueError, match="hidden must be the same"):
        mx.cross_entropy(case.logits(), case.labels)
