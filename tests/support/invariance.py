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

    first = run()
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
        assert_same(run(budget=tight_budget // 64, entropy=False))
