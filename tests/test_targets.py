"""Records that users have stored with a release still load."""

from pathlib import Path

import torch

import megatron_xent as mx

# Written by `torch.save` with the package at 761cab7.
STORED = Path(__file__).parent / "support" / "records_761cab7.pt"


def test_records_of_the_first_release_load_and_work():
    top_k, support = torch.load(STORED, weights_only=False).values()
    assert (type(top_k), type(support)) == (mx.TopK, mx.Support)
    assert top_k.ids.tolist() == [[3, 1], [0, -1]]
    assert top_k.log_probs.tolist() == [[-0.5, -1.5], [-0.25, 0]]
    assert not support.include_label
    logits = mx.DenseLogits(torch.zeros(2, 4))
    stats = mx.token_stats(logits, torch.tensor([3, 0]), support=support)
    torch.testing.assert_close(stats.log_prob.exp(), torch.tensor([0.5, 1]))
    assert mx.distillation_loss(logits, top_k).loss > 0
