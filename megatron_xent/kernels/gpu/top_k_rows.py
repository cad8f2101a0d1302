"""Reads a teacher's top-k rows as samplers and savers write them, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels import divergences, listed
from megatron_xent.kernels.gpu.constants import BAD, FAULT, IGNORED, INF, NO_LABEL
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.listed import new_faults
from megatron_xent.kernels.listed import Fault, Faults, TopKRows
from megatron_xent.kernels.sizes import ceil_div

_ROWS, _IDS = 2, 32
_KINDS_OF_FAULT = tl.constexpr(len(Fault))
_LOG_OF_ZERO = tl.constexpr(divergences.LOG_OF_ZERO)
_LEAST_REST, _BF16_ROUNDING = tl.constexpr(listed.LEAST_REST), tl.constexpr(listed.BF16_ROUNDING)
_LARGEST_LOG_PROB = tl.constexpr(listed.LARGEST_LOG_PROB)
_LARGEST_SUM = tl.constexpr(listed.LARGEST_SUM)
_MOST_ON_PADDING = tl.constexpr(listed.MOST_ON_PADDING)


@triton.jit
def _entries(
    ids: tl.tensor, log_probs: tl.tensor, at: tl.tensor, present: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Ids and log-probabilities, with -1 and -inf for every kind of filler."""
    own_ids = tl.load(ids + at, present, other=0).to(tl.int64)
    logs = tl.load(log_probs + at, present, other=0.0).to(tl.float64)
    is_filler = ~present | (own_ids == -1) | (logs <= _LOG_OF_ZERO)
    return tl.where(is_filler, -1, own_ids), tl.where(is_filler, -INF, logs)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 1, keep_dims=True) != 0


@kernel(**SAME_BITS)
def _read_top_k(
    given_ids: tl.tensor,
    log_probs: tl.tensor,
    labels: tl.tensor,
    out_ids: tl.tensor,
    buckets: tl.tensor,
    rest_labels: tl.tensor,
    faults: tl.tensor,
    flags: tl.tensor,
    vocab_size: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    lanes, first, out_first = tl.arange(0, BK)[None, :], rows * K, rows * (K + 1)
    label = tl.load(labels + rows, rows < N, other=IGNORED)
    counted = label != IGNORED

    # 1. Find each id's latest earlier copy, whose place waits in `out_ids`, and sum the rows.
    first_id, _ = _entries(given_ids, log_probs, first, counted & (K > 0))
    real, on_padding = tl.zeros((BM, BK), tl.float64), tl.zeros((BM, BK), tl.float64)
    distinct, varied = tl.zeros((BM, BK), tl.int32), tl.zeros((BM, BK), tl.int32)
    for start in range(0, K, BK):
        places = start + lanes
        ids, logs = _entries(given_ids, log_probs, first + places, counted & (places < K))
        earlier = tl.full((BM, BK), -1, tl.int32)
        for before in range(0, start + BK, BK):
            along = before + lanes
            others, _logs = _entries(given_ids, log_probs, first + along, counted & (along < K))
            same = ids[:, :, None] == others[:, None, :]
            same &= along[:, None, :] < places[:, :, None]
            earlier = tl.maximum(earlier, tl.max(tl.where(same, along[:, None, :], -1), 2))
        earlier = tl.where(ids >= 0, earlier, -1)
        tl.store(out_ids + out_first + places, earlier, (rows < N) & (places < K))
        probabilities = tl.where(earlier < 0, tl.exp(logs), 0.0)
        real += tl.where(ids < vocab_size, probabilities, 0.0)
        on_padding += tl.where(ids < vocab_size, 0.0, probabilities)
        distinct += ((ids >= 0) & (ids < vocab_size) & (earlier < 0)).to(tl.int32)
        varied |= ((places < K) & ((ids != first_id) | (logs != 0))).to(tl.int32)
    real_sum, padding_sum = tl.sum(real, 1, keep_dims=True), tl.sum(on_padding, 1, keep_dims=True)
    listed_sum = real_sum + padding_sum
    # verl and NeMo-RL pad sequences with rows of one id and zeros. A row of two may be real.
    allows_no_copy = (listed_sum > _LARGEST_SUM) | (~_any(varied) & (K > 2))
    # What the teacher gave to its padding is in no bucket, as if `vocab_size` had cut it off.
    rest = tl.where(1.0 - listed_sum < _LEAST_REST, _LEAST_REST, 1.0 - listed_sum)
    rest = tl.where(tl.sum(distinct, 1, keep_dims=True) == vocab_size, 0.0, rest)
    log_total = tl.log(real_sum + rest)
    tl.debug_barrier()

    # 2. Judge each entry, and write the buckets.
    found, has_label = tl.zeros((BM, BK), tl.int32), tl.zeros((BM, BK), tl.int32)
    for start in range(0, K, BK):
        places = start + lanes
        inside = (rows < N) & (places < K)
        ids, logs = _entries(given_ids, log_probs, first + places, counted & (places < K))
        copied = tl.load(out_ids + out_first + places, inside, other=-1)
        is_copy, is_beyond = copied >= 0, ids >= vocab_size
        theirs = tl.load(log_probs + first + copied, is_copy, other=0.0).to(tl.float64)
        gap, allowed = tl.abs(logs - theirs), _LEAST_REST + _BF16_ROUNDING * tl.abs(theirs)
        is_close = (logs == theirs) | ((gap <= allowed) & (gap < INF))
        out_of_range = (ids < -1) | (is_beyond & (padding_sum > _MOST_ON_PADDING))
        bits = out_of_range.to(tl.int32) << FAULT.OUT_OF_RANGE
        bits |= (~(logs <= _LARGEST_LOG_PROB)).to(tl.int32) << FAULT.NOT_A_LOG
        bits |= (is_copy & (~is_close | allows_no_copy)).to(tl.int32) << FAULT.CONTRADICTS
        tl.store(faults + first + places, bits, inside)
        found |= bits
        is_dropped = is_copy | is_beyond
        has_label |= (ids == label).to(tl.int32)
        tl.debug_barrier()  # several threads may read a place, and one writes the id over it
        tl.store(out_ids + out_first + places, tl.where(is_dropped | (ids < 0), -1, ids), inside)
        tl.store(buckets + out_first + places, tl.where(is_dropped, -INF, logs - log_total), inside)
    for kind in tl.static_range(_KINDS_OF_FAULT):
        tl.store(flags + kind, 1, tl.max(found & (1 << kind)) != 0)
    tl.store(out_ids + out_first + K, tl.where(_any(has_label) | (label < 0), -1, label), rows < N)
    tl.store(buckets + out_first + K, tl.log(rest) - log_total, rows < N)
    tl.store(rest_labels + rows, tl.where(_any(found), BAD, tl.minimum(label, NO_LABEL)), rows < N)


def read_top_k(
    ids: Tensor, log_probs: Tensor, labels: Tensor, vocab_size: int
) -> tuple[TopKRows, Faults]:
    rows, count = labels.shape[0], ids.shape[-1]
    buckets = labels.new_empty(rows, count + 1, dtype=torch.float64)
    out = TopKRows(labels.new_empty(rows, count + 1), buckets, labels, labels.new_empty(rows))
    faults = new_faults(ids, labels, len(Fault))
    if rows:
        _read_top_k(
            ceil_div(rows, _ROWS), ids.contiguous(), log_probs.contiguous(), labels, out.ids,
            buckets, out.rest_labels, *faults, vocab_size, rows, count, _ROWS, _IDS,
        )  # fmt: skip
    return out, faults
