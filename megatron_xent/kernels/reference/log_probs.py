"""Log-probabilities at listed ids, from their raw logits and a softmax's statistics."""

from functools import reduce

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.listed import CONFIDENT, Listed, Merged
from megatron_xent.kernels.reference.listed import finished_logits
from megatron_xent.kernels.tables import IGNORED, Softmax, Summary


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
