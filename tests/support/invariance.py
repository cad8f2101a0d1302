"""Checks that a token's results are the same bits, whatever else changes."""

import torch

import megatron_xent as mx
from tests.support.reference import ROOMY


def assert_invariant(hidden, weight, labels, tight_budget, **options):
    def run(rows=slice(None), budget=ROOMY, **asked):
        logits = mx.LinearLogits(
            hidden[rows], weight, memory_budget=budget, temperature=0.7, **options
        )
        return mx.token_stats(logits, labels[rows], **{"entropy": True, **asked})

    def assert_same(stats, rows=slice(None)):
        assert torch.equal(stats.log_prob, first.log_prob[rows])
        assert stats.entropy is None or torch.equal(stats.entropy, first.entropy[rows])
        if stats.log_probs_at is not None:
            at = stats.log_probs_at
            assert torch.equal(at, listed.log_probs_at[rows, : at.shape[1]])
        if stats.top_k is not None:
            for name, ours in vars(stats.top_k).items():
                assert torch.equal(ours, getattr(listed.top_k, name)[rows, : ours.shape[1]])

    first, ids = run(), (labels[:, None] * torch.arange(9, device=labels.device)) % len(weight)
    listed = run(log_probs_at=ids, top_k=12)
    assert_same(listed)
    some = torch.tensor([30, 2, 17], device=labels.device)
    assert_same(run(some, log_probs_at=ids[some, :3], entropy=False), some)
    assert_same(run(slice(3, 40), top_k=5, budget=tight_budget, entropy=False), slice(3, 40))
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for rows in (shuffled.to(labels.device), slice(5, 6), slice(3, 40)):
        assert_same(run(rows), rows)
    assert_same(run(budget=tight_budget))
    assert_same(run(entropy=False))
    assert_same(run(argmax=True))
    everything = torch.zeros(len(labels), len(weight), dtype=torch.bool, device=labels.device)
    assert_same(run(support=everything))
    with torch.no_grad():
        assert_same(run())
        assert_same(run(some, log_probs_at=ids[some], top_k=12), some)
        assert_same(run(budget=tight_budget // 64, entropy=False))
