"""Arithmetic on one number a token, in fp64."""

from functools import reduce

import torch
from torch import Tensor

from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.reference.operands import add_slots
from megatron_xent.kernels.sparse import Sample
from megatron_xent.kernels.tables import (
    BAD,
    IGNORED,
    LN2,
    LOG2E,
    SAFE_SCALE,
    SLOT_RANGE,
    USUAL_UPSTREAM,
    Coefficient,
    Results,
    Softmax,
    Summary,
    Wanted,
)


def combine(
    summaries: Tensor,
    labels: Tensor,
    like: Tensor,
    wanted: Wanted,
    vocab_size: int = 1,
) -> tuple[Tensor, Results]:
    summaries = summaries if summaries.dim() == 3 else summaries[None]
    rests, tops = summaries[:, Summary.REST], summaries[:, Summary.TOP]
    rest = reduce(torch.logaddexp, rests).masked_fill(labels == BAD, torch.nan)
    label = summaries[:, Summary.LABEL].amax(0)
    logsumexp, top = torch.logaddexp(rest, label), tops.amax(0).maximum(label)
    logsumexp.masked_fill_(logsumexp == torch.inf, torch.nan)  # an overflow must reach everything
    # log p = -log(1 + rest / label), which is never positive. x - x passes a NaN on.
    log_prob = (logsumexp - logsumexp) - torch.logaddexp(rest - label, torch.zeros_like(rest))

    gap, entropy, argmax = torch.zeros_like(rest), None, None
    if wanted.entropy:
        gaps = times((rests - logsumexp).exp(), summaries[:, Summary.GAP] + (top - tops))
        gap = reduce(torch.add, gaps) + times((label - logsumexp).exp(), top - label)
        entropy = (logsumexp - top + gap).clamp(min=0)
    losses = 0 - log_prob
    if smoothing := wanted.label_smoothing:
        mean_logit = reduce(torch.add, summaries[:, Summary.TOTAL]) / vocab_size
        losses = (1 - smoothing) * losses + smoothing * (logsumexp - mean_logit)
    if wanted.z_loss:
        losses = losses + wanted.z_loss * logsumexp.square()
    if wanted.argmax:
        best = summaries[:, Summary.ARGMAX].where(tops == top, torch.inf).amin(0)
        best = best.minimum(labels.double().where((label == top) & (labels >= 0), torch.inf))
        argmax = best.where((labels != IGNORED) & logsumexp.isfinite(), -1).long()

    def finished(result: Tensor | None) -> Tensor | None:
        return None if result is None else result.masked_fill(labels == IGNORED, 0).to(like.dtype)

    loss, own = (finished(losses), None) if wanted.loss else (None, finished(log_prob))
    results = Results(loss, own, finished(logsumexp), finished(entropy), argmax)
    return torch.stack([logsumexp, rest, label, top, gap]), results


def weighted_sum(values: Tensor, weights: Tensor | None, factor: Tensor | None) -> Tensor:
    total = (values if weights is None else values * weights).sum(dtype=torch.float64)
    return (total if factor is None else total * factor).to(values.dtype)


def coefficients(
    rows: SoftmaxRows,
    labels: Tensor,
    scale: Tensor,
    softcap: float | None,
    first_id: int,
    vocab_size: int,
    wanted: Wanted,
    upstream: Results,
    largest_slot: Tensor | None,
    defers_scale: bool,
    factor: Tensor | None,
) -> Tensor:
    summary, softmax, kept = rows
    assert not isinstance(kept, Sample)
    zero = torch.zeros_like(softmax[0])
    first = upstream.log_prob if upstream.loss is None else -upstream.loss
    if first is not None and factor is not None:
        first = first * factor
    of_log_prob, of_logsumexp, of_entropy = (
        zero if gradient is None else gradient.double().expand_as(zero)
        for gradient in (first, upstream.logsumexp, upstream.entropy)
    )
    logsumexp, label, gap = softmax[Softmax.LOGSUMEXP], softmax[Softmax.LABEL], softmax[Softmax.GAP]
    of_total = zero
    if wanted.z_loss:
        of_logsumexp = of_logsumexp - 2 * wanted.z_loss * times(of_log_prob, logsumexp)
    if smoothing := wanted.label_smoothing:
        of_total = of_log_prob * smoothing / vocab_size
        of_logsumexp = of_logsumexp - of_log_prob * smoothing
        of_log_prob = of_log_prob * (1 - smoothing)
    size = (of_log_prob.abs() + of_logsumexp.abs() + of_entropy.abs() + of_total.abs()) * scale
    is_live = (of_log_prob != 0) | (of_logsumexp != 0) | (of_entropy != 0) | (of_total != 0)

    hit, miss = (label - logsumexp).exp(), (softmax[Softmax.REST] - logsumexp).exp()
    slot = of_log_prob * miss + of_logsumexp * hit + of_total
    slot = (slot - of_entropy * times(hit, label - softmax[Softmax.TOP] + gap)) * scale
    if softcap is not None:
        slot = slot * (1 - (label / scale / softcap).square()).clamp(min=0)
    slot = slot.where(labels >= 0, 0)

    base = summary[Summary.BASE]
    unit = (base - logsumexp).exp().masked_fill(summary[Summary.REST] == -torch.inf, 0) * scale
    linear = (of_logsumexp - of_log_prob - of_entropy * gap) * unit
    row_scale, largest = torch.ones_like(linear), slot.abs()
    if largest_slot is not None:
        is_live, largest = is_live | (largest_slot != 0), largest.maximum(largest_slot)
        size = size + largest_slot
    excess, divisor = _excess(size), torch.ones_like(linear)
    if defers_scale and (upstream.entropy is not None or wanted.total):
        row_scale = divisor = excess
    elif defers_scale:
        # The factor on p can be 0 while the label's gradient is not, and the slot divides by it.
        mass = (summary[Summary.REST] - base).exp().nan_to_num(0).clamp(min=2.0**-32)
        # A raised scale overstates the other entries. That must stay below fp64's rounding too.
        least = largest / (mass * SLOT_RANGE ** (2 if scale.dtype == torch.float64 else 1))
        row_scale = least.where(linear.abs() < least, linear)
        linear = excess.clamp(max=1).where(row_scale.abs() < 1 / SAFE_SCALE, 1)
        linear = excess.clamp(min=1).where(row_scale.abs() > SAFE_SCALE, linear)
        row_scale = row_scale / linear
    row_scale = row_scale.where(is_live & (labels != IGNORED), 0).to(scale.dtype)

    table = scale.new_empty(len(Coefficient), len(scale))
    table[Coefficient.SCALE] = row_scale
    table[Coefficient.SLOT] = (slot / row_scale).where(row_scale != 0, 0)
    table[Coefficient.LINEAR] = linear / divisor
    table[Coefficient.LOG] = -of_entropy * LN2 * unit / divisor
    table[Coefficient.CONSTANT] = of_total * scale / divisor
    table[Coefficient.TOP] = (softmax[Softmax.TOP] - base) * LOG2E
    table[Coefficient.BASE] = base
    table[Coefficient.RESIDUAL] = 0
    table[Coefficient.TO_LOG2] = scale * LOG2E
    table[Coefficient.FLATNESS :] = 0  # these serve a 16-bit G, which no slab is here
    if kept is not None:
        kept *= table[Coefficient.LINEAR, :, None]
    if kept is not None and largest_slot is None:
        add_slots(kept, first_id, labels[:, None], table[Coefficient.SLOT, :, None], None)
    return table


def _excess(size: Tensor) -> Tensor:
    """The power of two by which an upstream gradient is beyond the usual range."""
    power = size.log2().floor().exp2()
    return (power / power.clamp(*USUAL_UPSTREAM)).where((size > 0) & size.isfinite(), 1)
