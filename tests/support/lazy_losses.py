"""Every loss on lazy logits, beside its definition on real ones.

Each takes the lazy student and teacher, the real ones and the labels, and returns both results.
"""

from functools import partial

import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.reference import make_lists, uneven


def cross_entropy(reduction, lazy, _, real, __, labels):
    options, weights = {"label_smoothing": 0.1, "z_loss": 0.01}, uneven(labels).clamp(min=0)
    ours = mx.cross_entropy(lazy, labels, loss_mask=weights, reduction=reduction, **options)
    each = reference.cross_entropy(real, labels, **options) * weights
    mean = each.sum() / weights[labels >= 0].sum()
    return ours, {"none": each, "sum": each.sum(), "mean": mean}[reduction]


def statistics(lazy, _, real, __, labels):
    counts = labels >= 0
    stats = mx.token_stats(lazy, labels, entropy=True, argmax=True)
    assert torch.equal(stats.argmax, real.argmax(-1).where(counts, -1))
    expected = [reference.log_prob(real, labels), real.logsumexp(-1), reference.entropy(real)]
    ours = torch.stack([stats.log_prob, stats.logsumexp, stats.entropy])
    return ours, torch.stack(expected) * counts


def listed_ids(lazy, _, real, teacher, labels):
    ids = teacher.topk(3).indices
    stats, top = mx.token_stats(lazy, None, log_probs_at=ids, top_k=2), real.log_softmax(-1).topk(2)
    assert torch.equal(stats.top_k.ids, top.indices)
    ours = torch.cat([stats.log_probs_at, stats.top_k.log_probs], -1)
    return ours, torch.cat([reference.log_probs_at(real, ids), top.values], -1)


def support(lazy, _, real, __, labels):
    lists, allowed = make_lists(labels, [6] * labels.numel(), real.shape[-1])
    ours = mx.token_stats(lazy, labels, support=lists).log_prob
    return ours, reference.log_prob(real, labels, allowed)


def distillation(kind, lazy, lazy_teacher, real, teacher, labels):
    options = {"kind": kind, "labels": labels, "label_weight": 0.25, "reduction": "none"}
    divergence = reference.divergence(kind, real, teacher) * (labels >= 0)
    expected = 0.75 * divergence + 0.25 * reference.cross_entropy(real, labels)
    return mx.distillation_loss(lazy, lazy_teacher, **options).loss, expected


def top_k_teacher(lazy, _, real, teacher, labels):
    log_probs, ids = teacher.detach().log_softmax(-1).float().topk(3)
    ours = mx.distillation_loss(lazy, mx.TopK(ids, log_probs), reduction="none").loss
    return ours, reference.top_k_divergence("forward_kl", real, ids, log_probs)


LOSSES = {
    **{name: partial(cross_entropy, name) for name in ("none", "sum", "mean")},
    **{loss.__name__: loss for loss in (statistics, listed_ids, support, top_k_teacher)},
    **{kind: partial(distillation, kind) for kind in reference.KINDS},
}
