"""The sampled backward over a sharded vocabulary."""

import pytest
import torch

import megatron_xent as mx
from tests.support.draws import LOSSES, Draws
from tests.support.full_size import from_every_rank, own_part
from tests.support.reference import GRADIENT_ERROR, make_problem, uneven
from tests.support.sharded import Sharded
from tests.support.traffic import Wire

BF16 = torch.bfloat16
WIDTH = 100
either_layout = pytest.mark.parametrize("sequence_parallel", [False, True])


def assert_unbiased(device, group, name, change=lambda problem: None, **more):
    loss, options = LOSSES[name]
    dtype = BF16 if device.type == "cuda" else torch.float32
    draws = Draws(device, dtype, group=group, width=WIDTH, repeats=96, **options | more)
    with torch.no_grad():
        change(draws.whole)
    draws.assert_unbiased(loss, calls=12)


@pytest.mark.parametrize(
    "name",
    [
        *("cross-entropy", "smoothing", "all options", "three statistics", "no labels"),
        *("listed ids", "top k", "mask, entropy", "lists"),
        *("linear teacher, forward_kl", "probabilities teacher, jsd", "top k teacher, reverse_kl"),
        "dense teacher, total_variation",
    ],
)
def test_it_is_unbiased(device, group, name):
    assert_unbiased(device, group, name, vocab_size=WIDTH * group.size() - 7)


@pytest.mark.parametrize("name", ["all options", "dense teacher, forward_kl"])
def test_it_is_unbiased_under_sequence_parallelism(device, group, name):
    assert_unbiased(device, group, name, sequence_parallel=True)


@pytest.mark.parametrize("name", ["smoothing", "entropy, softcap", "linear teacher, jsd"])
def test_it_is_unbiased_when_one_rank_has_all_real_columns(device, several_ranks, name):
    assert_unbiased(device, several_ranks, name, vocab_size=WIDTH - 7)


def test_it_is_unbiased_under_a_zero_head(device, group):
    assert_unbiased(device, group, "cross-entropy", lambda problem: problem.weight.zero_())


def test_it_is_unbiased_when_one_rank_has_little_mass(device, several_ranks):
    """Its share of the samples is less than one."""
    assert_unbiased(
        device, several_ranks, "weighted sum, bias", lambda problem: problem.bias[:WIDTH].sub_(5)
    )


@pytest.mark.parametrize("back_end", ["default", "triton"])
def test_the_ranks_share_the_samples_and_one_step(device, group, request, back_end):
    if back_end == "triton":
        request.getfixturevalue("triton_device")
    problem, ranks = make_problem((1,), 16, 2000 * group.size(), BF16, device), group.size()
    problem.hidden.data[0, 0] = 1  # so that column 0 of dW is G
    weight = own_part(problem.weight, group).detach().requires_grad_()
    options = {"group": group, "backward_samples": 64, "temperature": 8.0}
    mx.linear_cross_entropy(problem.hidden, weight, problem.labels, **options).backward()
    entries = 8 * torch.cat(from_every_rank(weight.grad[:, 0], group)).double()
    exact = problem.exact().logits(temperature=8.0).softmax(1)[0].detach()
    exact[problem.labels] -= 1
    step, error = -exact[problem.labels] / 64, 3 * GRADIENT_ERROR[BF16]
    # Each rank rounds its share up or down, and has one entry that makes its sum exact.
    assert entries.count_nonzero() <= 64 + 2 * ranks
    assert ((entries / step - 1).abs() < error).sum() >= 64 - 2 * ranks
    sums, expected = (x.view(ranks, -1).sum(1) for x in (entries, exact))
    torch.testing.assert_close(sums, expected, rtol=0, atol=error)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_part_common_to_the_weights_rows_does_not_reach_dx(device, group, entropy):
    case = Sharded(device, group, backward_samples=32)
    hidden, weight, _ = case.leaves
    weight.data[:, :8], hidden.data[..., :8] = 1000, 0
    stats = mx.token_stats(case.logits(), case.labels, entropy=entropy)
    (stats.entropy if entropy else stats.log_prob).backward(uneven(case.labels))
    common, others = hidden.grad.double().split([8, 40], -1)
    assert common.norm() < GRADIENT_ERROR[BF16] * others.norm()


@either_layout
def test_forward_keeps_its_bits_and_no_collective_is_added(device, group, sequence_parallel):
    case, runs = Sharded(device, group, sequence_parallel=sequence_parallel), []
    for samples in (None, 32):
        with Wire(case.leaves[0].shape[-1]) as wire:
            logits = case.logits(backward_samples=samples)
            losses = mx.cross_entropy(logits, case.labels, reduction="none")
            losses.backward(uneven(losses))
        runs.append((losses.tolist(), wire.collectives, wire.sent["X"], wire.sent["dX"]))
    assert runs[0] == runs[1]


def test_dx_depends_on_neither_layout_nor_budget(device, group):
    def hidden_grad(is_tight=False, **options):
        case = Sharded(device, group, shape=(150, 2), backward_samples=32, **options)
        logits = case.logits(**{"memory_budget": case.tight_budget} if is_tight else {})
        mx.cross_entropy(logits, case.labels, reduction="none").backward(uneven(case.labels))
        return case.leaves[0].grad.double()

    whole, split = hidden_grad(), hidden_grad(sequence_parallel=True)
    # Only the order of the sum over ranks may differ. Another draw would be off by a tenth.
    for ours, expected in ((hidden_grad(is_tight=True), whole), (split, own_part(whole, group))):
        assert (ours - expected).norm() < GRADIENT_ERROR[BF16] * expected.norm()


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_on_one_rank_reaches_the_gradients_of_all(device, group, bad):
    case = Sharded(device, group, backward_samples=32)
    if group.rank() == group.size() - 1:
        case.leaves[2].data[77] = bad
    mx.cross_entropy(case.logits(), case.labels).backward()
    assert not any(leaf.grad.isfinite().all() for leaf in case.leaves)
