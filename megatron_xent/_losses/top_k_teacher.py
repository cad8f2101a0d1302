"""Distillation from a teacher's top K ids, with all other ids as one more bucket."""

import torch
from torch import Tensor

from megatron_xent._engine.run import run
from megatron_xent._engine.stream import Forecast
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._losses.top_k_rows import read_top_k, without_shared_mask
from megatron_xent._plan.head import Head
from megatron_xent._targets import TopK
from megatron_xent._terms.listed import ListedAndRestTerm
from megatron_xent._terms.masks import ListMask
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.blocks import Rows
from megatron_xent.kernels.divergences import Objective, divergence_terms
from megatron_xent.kernels.tables import NO_LABEL, Results, Wanted

_NO_MASS = -1e30  # unlike -inf, safe to differentiate through


def top_k_losses(
    head: Head,
    teacher: TopK,
    tokens: Tokens,
    objective: Objective,
    upstream: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's mixed loss, divergence and label loss."""
    ids, targets, bad = read_top_k(teacher, tokens)
    tokens = tokens.spoiled(bad)
    labels, counted, dtype = tokens.labels, tokens.counted, head.scale.dtype
    is_label = ids == labels[:, None].clamp(min=0)
    # A label outside the top K needs its own logit. For the divergence, that joins the last bucket.
    extra = labels.masked_fill(is_label.any(1) | (labels < 0), -1)

    def losses_of(results: Results, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        logits, rest = results.listed, results.logsumexp
        assert logits is not None and rest is not None
        student = torch.cat([logits, rest[:, None]], 1)
        student = student.masked_fill(student < _NO_MASS, _NO_MASS)  # clamp's gradient drops a NaN
        student = student.where(counted[rows, None], 0).log_softmax(1)
        log_prob = (student[:, :-2] * is_label[rows]).sum(1).where(extra[rows] < 0, student[:, -2])
        buckets = torch.cat([student[:, :-2], student[:, -2:].logsumexp(1, keepdim=True)], 1)
        theirs = without_shared_mask(targets[rows], buckets[:, -1])
        divergence = divergence_terms(objective.kind, buckets, theirs, objective.beta).sum(1)
        # Rounding can leave the sum just under 0. Lift the value and leave the gradient.
        divergence = divergence - divergence.detach().clamp(max=0)
        divergence, label_loss = (
            part.where(counted[rows], 0).to(dtype) for part in (divergence, 0 - log_prob)
        )
        return objective.mix(divergence, label_loss), divergence, label_loss

    term = _listed_and_rest(head, torch.cat([ids, extra[:, None]], 1), labels.clamp(max=NO_LABEL))
    forecast = Forecast(lambda results, rows: losses_of(results, rows)[0], upstream)
    return losses_of(run(head, tokens, [term], forecast)[0], slice(0, head.tokens))


def _listed_and_rest(head: Head, listed: Tensor, labels: Tensor) -> ListedAndRestTerm:
    bounds = torch.arange(head.tokens + 1, device=listed.device) * listed.shape[1]
    others = ListMask(listed.view(-1), bounds[:-1], bounds[1:], inverted=True)
    rest = SoftmaxTerm(plan_softmax(head, Wanted(), others), labels, mask=others)
    return ListedAndRestTerm(listed, rest)
