"""Log-probabilities at listed ids, from their raw logits and a softmax's statistics; and back."""

from functools import reduce

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.listed import CONFIDENT, Listed, Merged
from megatron_xent.kernels.reference.listed import finished_logits
from megatron_xent.kernels.slots import Replacements
from megatron_xent.kernels.tables import IGNORED, LOG2E, Results, Softmax, Summary


def listed_log_probs(
    block: Block, raw: Tensor, ids: Tensor, merged: Merged, top_k: int, trains: bool
) -> tuple[Tensor, Tensor, Listed | None]:
    labels, top = merged.labels[:, None], merged.softmax[Softmax.TOP, :, None]
    ids, top_id = ids.long().masked_fill(labels == IGNORED, -1), merged.argmax[:, None].clone()
    # A gathered logit may round unlike the GEMM's, and no log-probability may exceed 0.
    logits = top.where(ids == top_id, finished_logits(block, raw).minimum(top))
    listed = Listed(ids, logits, top_id, _top_log_prob(merged)[:, None])
    log_probs = listed.log_probs(merged.softmax).to(raw.dtype)
    log_probs = merged.log_prob[:, None].where(ids == labels, log_probs).masked_fill_(ids < 0, 0)
    ranked = slice(ids.shape[1] - top_k, None)
    log_probs[:, ranked].masked_fill_((ids[:, ranked] < 0) & (labels != IGNORED), -torch.inf)
    return log_probs, ids, listed if trains else None


def _top_log_prob(merged: Merged) -> Tensor:
    """For a confident token, 1 - p comes from a sum over the other ids."""
    summaries, softmax = merged.summaries, merged.softmax
    top, label = softmax[Softmax.TOP], softmax[Softmax.LABEL]
    has_top = summaries[:, Summary.TOP] == top
    ranks = summaries[:, Summary.BELOW_TOP].where(has_top, summaries[:, Summary.REST])
    others = reduce(torch.logaddexp, ranks, label.masked_fill(label == top, -torch.inf))
    rough = top - softmax[Softmax.LOGSUMEXP]
    return (-(others - top).exp().log1p()).where(rough > -CONFIDENT, rough)


def listed_gradient(
    listed: Listed,
    softmax: Tensor,
    labels: Tensor,
    scale: Tensor,
    softcap: float | None,
    upstream: Results,
    sampled_ids: range | None,
    may_repeat: bool,
) -> tuple[Tensor, Tensor, Replacements]:
    assert upstream.listed is not None
    # Each log-probability is its logit less the logsumexp. The label has a slot already.
    given = upstream.listed.double().where(listed.ids >= 0, 0)
    is_label = listed.ids == labels[:, None]
    of_log_prob = _plus(given.where(is_label, 0).sum(1), upstream.log_prob)
    of_logsumexp = _plus(-given.masked_fill_(is_label, 0).sum(1), upstream.logsumexp)
    ids, given = _without_repeats(listed.ids.masked_fill(is_label, -1), given)

    top, p = softmax[Softmax.TOP, :, None], listed.log_probs(softmax).exp()
    through_p = p * (of_logsumexp - of_log_prob)[:, None]
    if upstream.entropy is not None:
        surprise = listed.logits - top + softmax[Softmax.GAP, :, None]
        through_p -= upstream.entropy[:, None] * times(p, surprise)
    factor = scale[:, None].double()
    if softcap is not None:
        factor = factor * (1 - (listed.logits / (factor * softcap)).square()).clamp(min=0)
    values = (given + through_p) * factor
    restarts = (ids == listed.top_id) & (ids >= 0) & (listed.top_log_prob > -CONFIDENT)
    changes = values.where(restarts, times(given, factor)).to(scale.dtype)
    moments = None
    if sampled_ids is not None:
        own = p.where((ids >= sampled_ids.start) & (ids < sampled_ids.stop), 0)
        moments = torch.stack([own.sum(1), times(own, top - listed.logits).sum(1) * LOG2E], 1)
    slots = Replacements(
        ids=ids,
        values=values.to(scale.dtype),
        changes=changes,
        bound=changes.abs().amax(1),
        restarts=restarts.any(1),
        largest=labels.where((labels >= 0) & (of_log_prob != 0), listed.top_id[:, 0]),
        moments=moments,
    )
    return of_log_prob, of_logsumexp, slots


def _plus(gradient: Tensor, other: Tensor | None) -> Tensor:
    return gradient if other is None else gradient + other


def _without_repeats(ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    ordered, order = ids.sort(dim=1, stable=True)
    start, stop = (torch.searchsorted(ordered, ids, right=right) for right in (False, True))
    places = torch.arange(ids.shape[1], device=ids.device)
    is_first = (order.gather(1, start) == places) & (ids >= 0)
    # Differences of a running sum, since a scatter's order of summation is not fixed on a GPU.
    running = torch.nn.functional.pad(given.gather(1, order).cumsum(1), (1, 0))
    sums = running.gather(1, stop) - running.gather(1, start)
    return ids.where(is_first, -1), sums.where(is_first, 0)
