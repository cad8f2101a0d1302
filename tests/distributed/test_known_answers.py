"""Closed-form answers, with the vocabulary sharded over every rank."""

import math

import pytest
import torch
import torch.distributed as dist

import megatron_xent as mx
from tests.support.full_size import from_every_rank, own_part
from tests.support.known_answers import (
    BASE,
    BASE_DX,
    BASE_LOSS,
    BASE_P,
    BASE_ROW_LOSSES,
    Rows,
    assert_gradient,
    assert_value,
)


class ShardedRows(Rows):
    """`z` is padded with 100s, to at least `columns`."""

    def __init__(self, device, z, labels, columns=0):
        self.group, self.vocab_size = dist.group.WORLD, len(z)
        padded = math.ceil(max(len(z), columns) / self.group.size()) * self.group.size()
        whole = torch.tensor([*z, *[100] * (padded - len(z))], dtype=torch.float32)
        super().__init__(device, own_part(whole, self.group), labels)

    def logits(self, **options):
        return super().logits(group=self.group, vocab_size=self.vocab_size, **options)

    def losses(self, **options):
        return super().losses(group=self.group, vocab_size=self.vocab_size, **options)

    def gathered(self, own):
        return torch.cat(from_every_rank(own, self.group))


def test_the_gradient_of_hidden_is_neither_partial_nor_doubled(device):
    rows = ShardedRows(device, BASE, [[3, 3]])
    losses = rows.losses()
    losses.sum().backward()
    assert_value(losses, BASE_LOSS)
    assert_gradient(rows.hidden.grad[..., 0], BASE_DX)


def test_labels_on_every_shard(device):
    rows = ShardedRows(device, BASE, [0, 1, 2, 3])
    losses = rows.losses()
    losses.sum().backward()
    assert_gradient(rows.gathered(rows.dz)[:4], [4 * p - 1 for p in BASE_P])
    assert_value(losses, [3.440190, 2.440190, 1.440190, 0.440190])


def test_a_shard_that_is_all_padding(device):
    rows = ShardedRows(device, [0, 0, 0], [2], columns=8)
    loss = rows.losses()
    loss.backward()
    dz = rows.gathered(rows.dz)
    assert_value(loss, 1.098612)
    assert_gradient(dz[:3], [1 / 3, 1 / 3, -2 / 3])
    assert not dz[3:].any()


@pytest.mark.parametrize(("options", "loss"), BASE_ROW_LOSSES)
def test_options_on_the_base_row(device, options, loss):
    assert_value(ShardedRows(device, BASE, [3]).losses(**options), loss)


def test_main_grad_is_added_to(device):
    rows = ShardedRows(device, BASE, [3])
    rows.weight.main_grad = torch.ones_like(rows.weight, dtype=torch.float32)
    for _ in range(2):
        rows.losses(accumulate_into_main_grad=True).backward()
    assert_gradient(rows.gathered(rows.weight.main_grad)[3, 0], 0.287829)


def test_a_tie_goes_to_the_lowest_id(device):
    stats = ShardedRows(device, [3, 0, 0, 3], [0, 1, 3]).stats(argmax=True)
    assert stats.argmax.tolist() == [0, 0, 0]


@pytest.mark.parametrize(("label", "columns"), [(4, 4), (-1, 4), (5, 8)])
def test_a_label_out_of_range_raises_on_every_rank(device, label, columns):
    loss = ShardedRows(device, BASE, [label], columns).losses()
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 4\).* got {label} "):
        loss.backward()
    assert loss.isnan()


def test_a_shard_at_minus_infinity(device):
    rows = ShardedRows(device, [0] * 12, [0])
    whole = torch.tensor([0, 0] + [-math.inf] * 10, device=device)
    bias = own_part(torch.nn.functional.pad(whole, (0, -12 % rows.group.size())), rows.group)
    entropy = mx.token_stats(rows.logits(bias=bias), rows.labels, entropy=True).entropy
    entropy.backward()
    assert_value(entropy, 0.693147)
    assert rows.weight.grad.abs().max() < 1e-6 and rows.hidden.grad.abs().max() < 1e-6


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_on_one_shard_shows_on_every_rank(device, value):
    rows = ShardedRows(device, BASE, [3])
    if rows.group.rank() == 0:
        rows.weight.data[0, 0] = value
    loss = rows.losses()
    loss.backward()
    assert not loss.isfinite() and not rows.hidden.grad.isfinite().all()


def test_a_support_across_shards(device):
    rows = ShardedRows(device, BASE, [3])
    support = mx.Support(*(torch.tensor(x, device=device) for x in ([1, 3], [0, 2])))
    stats = rows.stats(support=support, entropy=True)
    stats.log_prob.backward()
    assert_gradient(rows.gathered(rows.dz)[:4], [0, -0.119203, 0, 0.119203])
    assert_value(stats.log_prob, -0.126928)
    assert_value(stats.entropy, 0.947537)
