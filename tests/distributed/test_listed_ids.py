"""`log_probs_at` and `top_k`, sharded over every rank, against the unsharded layer in fp64."""

import math

import pytest
import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.full_size import from_every_rank, own_part
from tests.support.reference import ROOMY
from tests.support.sharded import Sharded


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("real", [None, 590])
def test_both_match_fp64(device, group, sequence_parallel, tight, real):
    case = Sharded(device, group, sequence_parallel=sequence_parallel, vocab_size=real, offset=-30)
    z, counted = case.exact_logits(), case.labels[..., None] >= 0
    top = z.topk(6).indices.where(counted, -1)
    edges = case.labels.flatten()[: 2 * group.size()].clamp(min=-1).expand(*case.labels.shape, -1)
    ids = torch.cat([edges, top[..., :2]], -1).where(counted, -1)
    logits = case.logits(memory_budget=case.tight_budget if tight else ROOMY)
    stats = mx.token_stats(logits, case.labels, log_probs_at=ids, top_k=6)
    ours = torch.cat([stats.log_probs_at, stats.top_k.log_probs], -1)
    case.compare(ours, reference.log_probs_at(z, torch.cat([ids, top], -1)))
    assert torch.equal(stats.top_k.ids, top)


@pytest.mark.parametrize("interpreted", [False, True])
def test_a_confident_token_keeps_its_gradient_on_every_rank(device, group, request, interpreted):
    if interpreted:
        request.getfixturevalue("triton_device")
    case = Sharded(device, group, shape=(8,), width=100)
    hidden, weight, _ = (x.data for x in case.whole.inputs)
    peaks = weight[case.labels.clamp(min=0)].float()
    hidden.copy_(40 * peaks / peaks.square().sum(1, keepdim=True))
    case.whole.shift_logits(-30)
    case.leaves = [x.detach().requires_grad_() for x in case.own(case.whole.inputs)]
    case.exact = case.whole.exact()
    top, z = mx.token_stats(case.logits(), None, top_k=1).top_k, case.exact_logits()
    lead = z.scatter(1, top.ids, -math.inf).logsumexp(1, keepdim=True) - z.gather(1, top.ids)
    case.compare(top.log_probs, -lead.exp().log1p(), 5e-3)
    assert lead.max() < -7


@pytest.mark.parametrize("short", [0, 1, 3])
def test_ties_cross_shards_in_the_order_of_their_ids(device, group, short):
    """K is more than one shard, and than the vocabulary. Some real logits are -inf."""
    size = 4 * group.size() - short
    values = torch.tensor([1, -math.inf, 1, 0], device=device).repeat(2, group.size())
    logits = mx.DenseLogits(own_part(values, group, 1), vocab_size=size, group=group)
    ids = mx.token_stats(logits, None, top_k=size + 2).top_k.ids
    everyones = from_every_rank(ids, group)
    expected = values[0, :size].argsort(descending=True, stable=True).tolist() + [-1, -1]
    assert all(theirs.tolist() == [expected] * 2 for theirs in everyones)


@pytest.mark.parametrize("name", ["top_k", "log_probs_at"])
@pytest.mark.usefixtures("several_ranks")
def test_ranks_that_ask_for_different_counts_all_raise(device, group, name):
    count, logits = 2 + group.rank(), mx.DenseLogits(torch.zeros(3, 8, device=device), group=group)
    asked = count if name == "top_k" else torch.zeros(3, count, dtype=torch.long, device=device)
    with pytest.raises(ValueError, match=rf"{name} must be the same on every rank.*\[2, 3"):
        mx.token_stats(logits, None, **{name: asked})
    with pytest.raises(ValueError, match=rf"{name} must be the same on every rank.*\[2, -1"):
        mx.token_stats(logits, None, **({} if group.rank() else {name: asked}))
