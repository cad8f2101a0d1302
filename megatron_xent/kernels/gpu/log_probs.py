"""Log-probabilities at listed ids, from their raw logits and a softmax's statistics; and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.gpu.constants import IGNORED, INF, LOG2E, SOFTMAX, SUMMARY
from megatron_xent.kernels.gpu.exponents import in_nats
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.rows import log_add_exp, times
from megatron_xent.kernels.gpu.softcap import capped, caps_quickly
from megatron_xent.kernels.listed import CONFIDENT, Listed, Merged
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.slots import Replacements
from megatron_xent.kernels.tables import Results

_ROWS, _IDS = 8, 64
_COMPARED_ROWS, _COMPARED_IDS = 2, 32
_CONFIDENT = tl.constexpr(CONFIDENT)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what rounding took from 1 + x."""
    rounded = 1.0 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1.0)))


@kernel(**SAME_BITS)
def _listed_log_probs(
    raw: tl.tensor,
    given_ids: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    summaries: tl.tensor,
    labels: tl.tensor,
    softmax: tl.tensor,
    label_log_probs: tl.tensor,
    argmaxes: tl.tensor,
    rank_stride: tl.tensor,
    ranks: tl.tensor,
    out: tl.tensor,
    out_ids: tl.tensor,
    out_logits: tl.tensor,
    top_ids: tl.tensor,
    top_log_probs: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    top_k: tl.tensor,
    QUICK_CAP: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    N = count.to(tl.int64)
    # Lanes past the end repeat the last row, which spares every load and store a mask.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)[:, None]
    label, top_id = tl.load(labels + rows), tl.load(argmaxes + rows)
    logsumexp = tl.load(softmax + SOFTMAX.LOGSUMEXP * N + rows)
    top = tl.load(softmax + SOFTMAX.TOP * N + rows)

    # For a confident token, 1 - p comes from a sum over the other ids.
    others = tl.load(softmax + SOFTMAX.LABEL * N + rows)
    others, summary = tl.where(others == top, -INF, others), summaries + rows
    for _ in range(ranks):
        has_top = tl.load(summary + SUMMARY.TOP * N) == top
        field = tl.where(has_top, SUMMARY.BELOW_TOP, SUMMARY.REST)
        others = log_add_exp(others, tl.load(summary + field * N))
        summary += rank_stride
    rough = top - logsumexp
    top_log_prob = tl.where(rough > -_CONFIDENT, _log1p(tl.exp(others - top)) * -1.0, rough)
    if out_logits is not None:
        tl.store(top_ids + rows, top_id)
        tl.store(top_log_probs + rows, top_log_prob)

    to_log2, at_label = tl.load(scales + rows) * LOG2E, tl.load(label_log_probs + rows)
    for start in range(0, K, BK):
        places = start + tl.arange(0, BK)[None, :]
        at, inside = rows * K + places, places < K
        ids = tl.load(given_ids + at, inside & (label != IGNORED), other=-1).to(tl.int64)
        logits = in_nats(capped(tl.load(raw + at, inside, other=0.0), softcap, QUICK_CAP), to_log2)
        # A gathered logit may round unlike the GEMM's, and no log-probability may exceed 0.
        logits = tl.where((ids == top_id) | (logits > top) | (top != top), top, logits)
        log_probs = tl.where(logits == top, top_log_prob, logits - logsumexp).to(tl.float32)
        blank = tl.where((places >= K - top_k) & (label != IGNORED), -INF, 0.0)
        log_probs = tl.where(ids < 0, blank, tl.where(ids == label, at_label, log_probs))
        tl.store(out + at, log_probs, inside)
        if out_ids is not None:
            tl.store(out_ids + at, ids, inside)
        if out_logits is not None:
            tl.store(out_logits + at, logits, inside)


def listed_log_probs(
    block: Block, raw: Tensor, ids: Tensor, merged: Merged, top_k: int, trains: bool
) -> tuple[Tensor, Tensor, Listed | None]:
    (rows, count), labels, softmax = raw.shape, merged.labels, merged.softmax
    raw, ids = raw.contiguous(), ids.contiguous()
    out, out_ids = torch.empty_like(raw), labels.new_empty(rows, count) if top_k else None
    final_ids, listed = ids if out_ids is None else out_ids, None
    if trains:
        of_top = labels.new_empty(rows, 1), softmax.new_empty(rows, 1)
        listed = Listed(final_ids, softmax.new_empty(rows, count), *of_top)
    if rows:
        _listed_log_probs(
            ceil_div(rows, _ROWS), raw, ids, block.scale, block.softcap, *merged,
            merged.summaries.stride(0), merged.summaries.shape[0], out, out_ids,
            *((None, None, None) if listed is None else listed[1:]), rows, count, top_k,
            caps_quickly(block), _ROWS, _IDS,
        )  # fmt: skip
    return out, final_ids, listed


@triton.jit
def _without_repeats(
    row_ids: tl.tensor,
    upstream: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    places: tl.tensor,
    K: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether these places have their id's first copy, and the gradient of all its copies.

    Copies are looked for in the row's first K places, pair by pair.
    """
    BK: tl.constexpr = ids.shape[1]
    lanes, narrow = tl.arange(0, BK)[None, :], ids.to(tl.int32)[:, :, None]
    copies = tl.zeros(ids.shape, tl.int32)  # 2 if one comes earlier, or else 1 if one comes later
    for start in range(0, K, BK):
        along = (start + lanes)[:, None, :]
        others = tl.load(row_ids[:, :, None] + along, along < K, other=-1).to(tl.int32)
        side = tl.where(along < places[:, :, None], 2, (along > places[:, :, None]).to(tl.int32))
        copies = tl.maximum(copies, tl.max(tl.where(narrow == others, side, 0), 2))
    is_first = (ids >= 0) & (copies < 2)
    sums = tl.load(upstream + places * stride, is_first & (copies == 0), other=0.0).to(tl.float64)
    # Most lists have no repeats, and skip the sums in fp64.
    is_summed = is_first & (copies == 1)
    for start in range(0, K * tl.max(is_summed.to(tl.int32)), BK):
        along = (start + lanes)[:, None, :]
        others = tl.load(row_ids[:, :, None] + along, along < K, other=-1).to(tl.int32)
        theirs = tl.load(upstream[:, :, None] + along * stride, along < K, other=0.0)
        is_copy = is_summed[:, :, None] & (narrow == others)
        sums += tl.sum(tl.where(is_copy, theirs.to(tl.float64), 0.0), 2)
    return is_first, sums


@kernel(**SAME_BITS)
def _listed_gradient(
    listed_ids: tl.tensor,
    listed_logits: tl.tensor,
    top_ids: tl.tensor,
    top_log_probs: tl.tensor,
    softmax: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    softcap: tl.tensor,
    upstream: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    given_log_probs: tl.tensor,
    given_logsumexps: tl.tensor,
    given_entropies: tl.tensor,
    of_log_probs: tl.tensor,
    of_logsumexps: tl.tensor,
    out_ids: tl.tensor,
    out_values: tl.tensor,
    out_changes: tl.tensor,
    bounds: tl.tensor,
    out_restarts: tl.tensor,
    largest: tl.tensor,
    moments: tl.tensor,
    first_id: tl.tensor,
    stop_id: tl.tensor,
    compared: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    N = count.to(tl.int64)
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), N - 1)[:, None]
    lanes, first, label = tl.arange(0, BK)[None, :], rows * K, tl.load(labels + rows)
    upstream, stride = upstream + rows * row_stride, stride.to(tl.int64)

    # 1. Each log-probability is its logit less the logsumexp. The label has a slot already.
    zero = tl.zeros((BM, 1), tl.float64)
    of_log_prob, of_logsumexp = zero, zero
    for start in range(0, K, BK):
        places = start + lanes
        ids = tl.load(listed_ids + first + places, places < K, other=-1)
        given = tl.load(upstream + places * stride, ids >= 0, other=0.0).to(tl.float64)
        of_log_prob += tl.sum(tl.where(ids == label, given, 0.0), 1, keep_dims=True)
        of_logsumexp -= tl.sum(tl.where(ids == label, 0.0, given), 1, keep_dims=True)
    if given_log_probs is not None:
        of_log_prob += tl.load(given_log_probs + rows)
    if given_logsumexps is not None:
        of_logsumexp += tl.load(given_logsumexps + rows)
    top_id, top_log_prob = tl.load(top_ids + rows), tl.load(top_log_probs + rows)
    tl.store(of_log_probs + rows, of_log_prob)
    tl.store(of_logsumexps + rows, of_logsumexp)
    tl.store(largest + rows, tl.where((label >= 0) & (of_log_prob != 0), label, top_id))

    # 2. Each other id's whole gradient.
    logsumexp = tl.load(softmax + SOFTMAX.LOGSUMEXP * N + rows)
    top, gap = tl.load(softmax + SOFTMAX.TOP * N + rows), tl.load(softmax + SOFTMAX.GAP * N + rows)
    scale = tl.load(scales + rows).to(tl.float64)
    bound, restarts, mass, depth = zero.to(tl.float32), zero.to(tl.int32), zero, zero
    for start in range(0, K, BK):
        places = start + lanes
        at, inside = first + places, places < K
        ids = tl.load(listed_ids + at, inside, other=-1)
        ids = tl.where(ids == label, -1, ids)
        is_first, given = _without_repeats(
            listed_ids + first, upstream, stride, ids, places, compared
        )
        logits = tl.load(listed_logits + at, inside, other=0.0)
        p = tl.exp(tl.where(logits == top, top_log_prob, logits - logsumexp))
        through_p = p * (of_logsumexp - of_log_prob)
        if given_entropies is not None:
            through_p -= tl.load(given_entropies + rows) * times(p, logits - top + gap)
        factor = scale
        if softcap is not None:
            tanh = logits / (scale * softcap)
            factor = scale * tl.where(tanh * tanh > 1, 0.0, 1.0 - tanh * tanh)
        values = (given + through_p) * factor
        is_restart = is_first & (ids == top_id) & (top_log_prob > -_CONFIDENT)
        changes = tl.where(is_restart, values, times(given, factor)).to(tl.float32)
        tl.store(out_ids + at, tl.where(is_first, ids, -1), inside)
        tl.store(out_values + at, values, inside)
        tl.store(out_changes + at, changes, inside)
        sizes = tl.where(changes == changes, tl.abs(changes), INF)  # or `max` would drop a NaN
        bound = tl.maximum(bound, tl.max(sizes, 1, keep_dims=True))
        restarts |= tl.max(is_restart.to(tl.int32), 1, keep_dims=True)
        if moments is not None:
            own = tl.where(is_first & (ids >= first_id) & (ids < stop_id), p, 0.0)
            mass += tl.sum(own, 1, keep_dims=True)
            depth += tl.sum(times(own, top - logits), 1, keep_dims=True)
    tl.store(bounds + rows, bound)
    tl.store(out_restarts + rows, restarts != 0)
    if moments is not None:
        tl.store(moments + 2 * rows, mass)
        tl.store(moments + 2 * rows + 1, depth * LOG2E)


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
    (rows, count), given = listed.ids.shape, upstream.listed
    assert given is not None
    of_log_prob, of_logsumexp = softmax.new_empty(rows), softmax.new_empty(rows)
    slots = Replacements(
        ids=labels.new_empty(rows, count),
        values=scale.new_empty(rows, count),
        changes=scale.new_empty(rows, count),
        bound=scale.new_empty(rows),
        restarts=labels.new_empty(rows, dtype=torch.bool),
        largest=labels.new_empty(rows),
        moments=None if sampled_ids is None else softmax.new_empty(rows, 2),
    )
    others = upstream.log_prob, upstream.logsumexp, upstream.entropy
    own = (0, 0) if sampled_ids is None else (sampled_ids.start, sampled_ids.stop)
    _listed_gradient(
        ceil_div(rows, _COMPARED_ROWS), *listed, softmax, labels, scale, softcap, given,
        *given.stride(), *[None if other is None else other.contiguous() for other in others],
        of_log_prob, of_logsumexp, *slots[:-1], *own, count * may_repeat, rows, count,
        _COMPARED_ROWS, _COMPARED_IDS,
    )  # fmt: skip
    return of_log_prob, of_logsumexp, slots
