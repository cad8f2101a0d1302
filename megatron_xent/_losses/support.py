"""Log-probabilities renormalised over each token's own ids, given as a list or as a mask.

A short list costs just its own logits. A long one takes the masked GEMM, and an empty one the
plain GEMM. The choice depends on the row alone, so a token's result doesn't depend on its batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_xent._engine.autograd import differentiate
from megatron_xent._engine.picked import Picked
from megatron_xent._engine.run import run
from megatron_xent._inputs.arguments import INTEGERS, check_tensor
from megatron_xent._inputs.checks import Checks
from megatron_xent._inputs.logits import DEFAULT_BUDGET
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.head import Head
from megatron_xent._plan.precision import precision_of
from megatron_xent._plan.signature import HeadPlan
from megatron_xent._targets import Support
from megatron_xent._terms import GemmTerm, Term
from megatron_xent._terms.listed import ListedTerm
from megatron_xent._terms.masks import BoolMask, ListMask
from megatron_xent._terms.softmax import SoftmaxTerm, plan_softmax
from megatron_xent.kernels.sizes import round_up
from megatron_xent.kernels.tables import BAD, IGNORED, NO_LABEL, Results, Wanted

LONGEST_SHORT_LIST = 768  # about where gathering rows of the weight costs as much as the GEMM
_WIDTH_STEP = 16  # padded widths then all get one compiled kernel, with one order of summation

WholeTerm = Callable[[int], GemmTerm]  # the unrestricted pass, as one of so many


def restricted_to_mask(
    head: Head, tokens: Tokens, support: Tensor, whole_term: WholeTerm
) -> tuple[Tensor, Results]:
    """The log-probabilities, and the results over the whole vocabulary."""
    shard = head.shard
    shape, device = (*tokens.shape, shard.width), head.source.device
    check_tensor("support", support, (torch.bool,), shape=shape, device=device)
    tokens.require_agreement()
    unrestricted = ~shard.stack(support[..., : shard.columns].any(-1).reshape(-1)).any(0)
    mask = BoolMask(support, unrestricted, shard.first_id)
    restricted = SoftmaxTerm(plan_softmax(head, Wanted(), mask, passes=2), tokens.labels, mask=mask)
    among, whole = run(head, tokens, [restricted, whole_term(2)])
    assert among.log_prob is not None
    return among.log_prob, whole


def restricted_to_lists(
    head: Head, tokens: Tokens, support: Support, whole_term: WholeTerm | None
) -> tuple[Tensor, Results]:
    """Likewise, but nothing is computed over the whole vocabulary unless it is wanted."""
    tokens.require_agreement()
    labels, (ids, offsets) = tokens.labels, _checked_lists(head, tokens, support)
    starts, stops = offsets[:-1], offsets[1:]
    lengths = stops - starts
    is_long, is_empty = lengths > LONGEST_SHORT_LIST, lengths == 0
    if support.include_label:
        ids, starts, stops = _with_labels(ids, offsets, labels)
        lengths = lengths + 1
    # Ignored tokens give 0 on any route, so they take the cheapest.
    is_long, is_empty = is_long & (labels != IGNORED), is_empty & (labels != IGNORED)
    is_short = ~(is_long | is_empty)
    short_lengths = lengths.where(is_short & (labels != IGNORED), 0)
    longest = short_lengths.max() if head.tokens else lengths.sum()
    width, long_rows, empty_rows = torch.stack([longest, is_long.sum(), is_empty.sum()]).tolist()

    wants_whole = whole_term is not None
    passes = bool(long_rows) + bool(wants_whole or empty_rows)
    listed = _padded_lists(ids, starts, short_lengths, round_up(max(width, 1), _WIDTH_STEP))
    terms: list[Term] = [ListedTerm(listed)]
    routes: list[Tensor] = []
    if long_rows:
        terms.append(_term_for(head, labels, is_long, passes, ListMask(ids, starts, stops)))
        routes.append(is_long)
    if empty_rows:
        routes.append(is_empty)
    if empty_rows and not wants_whole:
        terms.append(_term_for(head, labels, is_empty, passes))
    whole = [] if whole_term is None else [whole_term(passes)]

    short, *others = run(head, tokens, whole, unscheduled=terms)
    assert short.listed is not None
    log_prob = _log_prob_among(short.listed, listed, labels.masked_fill(~is_short, IGNORED), head)
    for route, part in zip(routes, others, strict=False):
        assert part.log_prob is not None
        log_prob = part.log_prob.where(route, log_prob)
    return log_prob, others[-1] if wants_whole else Results()


def _checked_lists(head: Head, tokens: Tokens, support: Support) -> tuple[Tensor, Tensor]:
    checks = Checks(head.shard)
    device, vocab_size = head.source.device, head.shard.vocab_size
    check_tensor("support.ids", support.ids, INTEGERS, device=device)
    shape = (head.tokens + 1,)
    check_tensor("support.offsets", support.offsets, INTEGERS, shape=shape, device=device)
    if is_capturing(head.source):
        raise ValueError(
            "support can't be Support lists under CUDA-graph capture, because their lengths "
            "choose the kernels: pass a bool mask"
        )
    ids, offsets = support.ids.long().contiguous(), support.offsets.long().contiguous()
    out_of_range = (ids < 0) | (ids >= vocab_size)
    if head.tokens:
        out_of_range &= tokens.counted[_owners(ids, offsets)]
    checks.add("support.ids", f"must be in [0, {vocab_size})", ids, out_of_range)
    misfit = offsets != offsets.clamp(0, len(ids))
    misfit[0] |= offsets[0] != 0
    misfit[-1] |= offsets[-1] != len(ids)
    misfit[1:] |= offsets[1:] < offsets[:-1]
    checks.add("support.offsets", f"must rise from 0 to len(ids) = {len(ids)}", offsets, misfit)
    # The lengths are about to be read anyway, and bad offsets must reach no kernel.
    checks.send()
    checks.raise_if_flagged()
    return ids, offsets


def _owners(ids: Tensor, offsets: Tensor) -> Tensor:
    """The token that each id belongs to. It is some token even if the offsets are bad."""
    return torch.searchsorted(offsets[1:-1], torch.arange(len(ids), device=ids.device), right=True)


def _with_labels(ids: Tensor, offsets: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, starts and stops, with each label put after its token's list."""
    longer = ids.new_empty(len(ids) + len(labels))
    moved = offsets + torch.arange(len(offsets), device=ids.device)
    longer[torch.arange(len(ids), device=ids.device) + _owners(ids, offsets)] = ids
    longer[moved[1:] - 1] = labels
    return longer, moved[:-1], moved[1:]


def _padded_lists(ids: Tensor, starts: Tensor, lengths: Tensor, width: int) -> Tensor:
    """[N, width]: each list's distinct ids in falling order, and then -1."""
    if not len(ids):
        return ids.new_full((len(starts), width), -1)
    places = torch.arange(width, device=ids.device)
    padded = ids[(starts[:, None] + places).clamp_(max=len(ids) - 1)]
    padded = padded.masked_fill_(places >= lengths[:, None], -1).sort(descending=True).values
    padded[:, 1:].masked_fill_(padded[:, 1:] == padded[:, :-1], -1)
    return padded.sort(descending=True).values


def _term_for(
    head: Head, labels: Tensor, route: Tensor, passes: int, mask: ListMask | None = None
) -> Term:
    if head.weight is None:  # dense logits get a gradient in every row, so picking saves nothing
        plan = plan_softmax(head, Wanted(), mask, passes=passes)
        return SoftmaxTerm(plan, labels.masked_fill(~route, IGNORED), mask=mask)
    rows = route.nonzero()[:, 0]
    plan = plan_softmax(head, Wanted(), mask, rows=len(rows), passes=passes)
    return Picked(SoftmaxTerm(plan, labels, mask=mask).pick(rows, plan), rows)


def _log_prob_among(logits: Tensor, listed: Tensor, labels: Tensor, head: Head) -> Tensor:
    """The listed logits are dense logits of their own, on every rank."""
    is_listed, place = (listed == labels[:, None]).max(1)
    has_no_label = (labels == IGNORED) | (labels == BAD)
    places = labels.where(has_no_label, place.masked_fill(~is_listed, NO_LABEL))
    shard = Shard.of(None, logits.shape[1], None)
    precision = precision_of(head.kernels, logits.dtype, False)
    plan = HeadPlan(head.kernels, precision, (logits.requires_grad, False, False), DEFAULT_BUDGET)
    among = Head(logits, None, None, head.scale, shard, plan)
    term = SoftmaxTerm(plan_softmax(among, Wanted()), places)
    (results,) = differentiate(among, (term,), Checks(shard))
    assert results.log_prob is not None
    return results.log_prob
