"""Log-probabilities at listed ids, from their raw logits and a softmax's statistics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.gpu.constants import IGNORED, INF, LOG2E, SOFTMAX, SUMMARY
from megatron_xent.kernels.gpu.exponents import in_nats
from megatron_xent.kernels.gpu.jit import SAME_BITS, kernel
from megatron_xent.kernels.gpu.rows import log_add_exp
from megatron_xent.kernels.gpu.softcap import capped, caps_quickly
from megatron_xent.kernels.listed import CONFIDENT, Listed, Merged
from megatron_xent.kernels.sizes import ceil_div

_ROWS, _IDS = 8, 64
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
