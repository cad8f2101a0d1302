"""Distillation from a teacher's top K ids, with all other ids as one more bucket."""

import torch
from torch import Tensor

from megatron_xent._call.arguments import FLOATS, INTEGERS, check_tensor
from megatron_xent._call.head import Head
from megatron_xent._call.masks import ListMask
from megatron_xent._call.tokens import Tokens
from megatron_xent._engine.run import run
from megatron_xent._engine.stream import Forecast
from megatron_xent._targets import TopK
from megatron_xent._terms.listed import ListedAndRestTerm, ListedTerm
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.blocks import Rows
from megatron_xent.kernels.divergences import Objective, divergence_terms
from megatron_xent.kernels.tables import NO_LABEL, Results, Wanted

_LEAST_REST = 1e-6  # rounded log-probabilities often sum to 1 or more
_LARGEST_LOG_PROB = 1e-3  # rounding may lift a certain token's above 0; logits are far above
_NO_MASS = -1e30  # unlike -inf, safe to differentiate through


def top_k_losses(
    head: Head,
    teacher: TopK,
    tokens: Tokens,
    objective: Objective,
    upstream: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's mixed loss, divergence and label loss."""
    ids, log_probs, tokens = _checked(head, teacher, tokens)
    labels, counted, dtype = tokens.labels, tokens.counted, head.scale.dtype
    is_label = ids == labels[:, None].clamp(min=0)
    # A label outside the top K needs its own logit. For the divergence, that joins the last bucket.
    extra = labels.masked_fill(is_label.any(1) | (labels < 0), -1)
    targets = _teacher_buckets(ids, log_probs, head.shard.vocab_size)

    def losses_of(results: Results, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        logits, rest = results.listed, results.logsumexp
        assert logits is not None and rest is not None
        student = torch.cat([logits, rest[:, None]], 1).double().clamp(min=_NO_MASS)
        student = student.where(counted[rows, None], 0).log_softmax(1)
        log_prob = (student[:, :-2] * is_label[rows]).sum(1).where(extra[rows] < 0, student[:, -2])
        buckets = torch.cat([student[:, :-2], student[:, -2:].logsumexp(1, keepdim=True)], 1)
        divergence = divergence_terms(objective.kind, buckets, targets[rows], objective.beta).sum(1)
        # Rounding can leave the sum just under 0. Lift the value and leave the gradient.
        divergence = divergence - divergence.detach().clamp(max=0)
        divergence, label_loss = (
            part.where(counted[rows], 0).to(dtype) for part in (divergence, 0 - log_prob)
        )
        return objective.mix(divergence, label_loss), divergence, label_loss

    term = _listed_and_rest(head, torch.cat([ids, extra[:, None]], 1), labels.clamp(max=NO_LABEL))
    forecast = Forecast(lambda results, rows: losses_of(results, rows)[0], upstream)
    return losses_of(run(head, tokens, [term], forecast)[0], slice(0, head.tokens))


def _checked(head: Head, teacher: TopK, tokens: Tokens) -> tuple[Tensor, Tensor, Tokens]:
    vocab_size, device, checks = head.shard.vocab_size, head.source.device, tokens.checks
    shape = (*tokens.shape, teacher.ids.shape[-1])
    check_tensor("teacher.ids", teacher.ids, INTEGERS, shape=shape, device=device)
    check_tensor("teacher.log_probs", teacher.log_probs, FLOATS, device=device)
    ids = teacher.ids.long().masked_fill(~tokens.counted.view(*tokens.shape, 1), -1)
    log_probs = teacher.log_probs.detach().double().masked_fill(ids == -1, -torch.inf)

    out_of_range = (ids < -1) | (ids >= vocab_size)
    checks.add("teacher.ids", f"must be in [0, {vocab_size}), or -1 as padding", ids, out_of_range)
    ordered, places = ids.sort()
    repeats = torch.zeros_like(out_of_range)
    repeats[..., 1:] = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
    repeats = repeats.gather(-1, places.argsort())
    checks.add("teacher.ids", "must not be repeated within a token", ids, repeats)
    not_a_log = ~(log_probs <= _LARGEST_LOG_PROB)
    checks.add("teacher.log_probs", "must be log-probabilities, at most 0", log_probs, not_a_log)

    bad = (out_of_range | repeats | not_a_log).any(-1, keepdim=True)
    flat = head.tokens, shape[-1]
    ids = ids.masked_fill(bad, -1).reshape(flat)
    return ids, log_probs.reshape(flat), tokens.spoiled(bad.reshape(-1))


def _listed_and_rest(head: Head, listed: Tensor, labels: Tensor) -> ListedAndRestTerm:
    bounds = torch.arange(head.tokens + 1, device=listed.device) * listed.shape[1]
    others = ListMask(listed.view(-1), bounds[:-1], bounds[1:], inverted=True)
    rest = SoftmaxTerm(plan_softmax(head, Wanted(), others), labels, mask=others)
    return ListedAndRestTerm(ListedTerm(listed), rest)


def _teacher_buckets(ids: Tensor, log_probs: Tensor, vocab_size: int) -> Tensor:
    rest = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST).log()
    covers_vocabulary = (ids >= 0).sum(1, keepdim=True) == vocab_size
    return torch.cat([log_probs, rest.masked_fill(covers_vocabulary, -torch.inf)], 1).log_softmax(1)
