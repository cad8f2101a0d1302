"""A call's tokens: their labels and weights, and their census on its way to the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.agreement import Shared, numbers, send_census, shared_of
from megatron_xent._inputs.arguments import (
    FLOATS,
    INTEGERS,
    check_integer,
    check_no_gradient,
    check_tensor,
)
from megatron_xent._inputs.checks import Checks, Rule
from megatron_xent._inputs.logits import (
    LinearLogits,
    Logits,
    budget_of,
    operands_of,
    per_token_input,
    permits_fp8,
    samples_of,
    shard_of,
    token_shape,
)
from megatron_xent._inputs.read_back import ReadBack
from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.stamp import listener_of, mark_overwritten, stamped_among
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.matmul import SHORT_SUM
from megatron_xent.kernels.tables import BAD, IGNORED, NO_LABEL, Census, accumulator_dtype

REDUCTIONS = ("none", "sum", "mean")
MASK_DTYPES = (torch.bool, *FLOATS, *INTEGERS)


class Tokens(NamedTuple):
    labels: Tensor  # [N] int64: a global id, NO_LABEL, IGNORED or BAD
    ones: Tensor  # [N], the scale at temperature 1
    mean_factor: Tensor  # 1 over the summed weight of the counted tokens, or 0 if there is none
    census: Tensor
    weights: Tensor | None
    masked: Tensor | None  # [N]: tokens that count, but are expected to get no gradient
    shape: tuple[int, ...]
    shard: Shard
    read_back: ReadBack  # of the census
    checks: Checks
    is_early: bool = False  # counted ahead of the model, so the census knows nothing of the logits
    may_wait: bool = True  # if not, forward never reads the census, and so skips no token
    on_plan: Callable[[str], None] | None = None  # is told the schedule that runs, in words

    @property
    def counted(self) -> Tensor:
        return self.labels != IGNORED

    def require_agreement(self) -> None:
        """Raise if the ranks' arguments differ, or if logits have been overwritten.

        Call it before any collective that the arguments size.
        """
        if self.may_wait:
            self.read_back.raise_if_faulty()

    def send_checks(self) -> None:
        """Start reading the flags of the checks that have been added since the census."""
        if self.checks.has_unsent:
            self.require_agreement()  # ranks whose arguments differ may not all have as many
            self.checks.send()

    def raise_without_backward(self) -> None:
        """Raise for bad values now, in a call that has no backward to do so."""
        if self.may_wait:
            self.checks.raise_if_flagged()

    def upstream(self, reduction: str) -> Tensor | None:
        """Each token's share of the reduced loss. None where that is up to the caller."""
        if reduction == "none":
            return None
        return times_shares(self.ones, self.weights, self.factor(reduction))

    def factor(self, reduction: str) -> Tensor | None:
        """What the weighted sum of the losses is multiplied by."""
        return self.mean_factor if reduction == "mean" else None

    def shaped(self, result: Tensor) -> Tensor:
        return result if len(self.shape) == 1 else result.view(self.shape)


def times_shares(gradient: Tensor, weights: Tensor | None, factor: Tensor | None) -> Tensor:
    """Carry a gradient from a reduced loss back to its tokens."""
    gradient = gradient if factor is None else gradient * factor
    return gradient if weights is None else gradient * weights


def count_tokens(
    logits: Logits,
    labels: Tensor | None,
    ignore_index: int,
    loss_mask: Tensor | None = None,
    *,
    masked: Tensor | None = None,
    budget: int | None = None,
    shared: Callable[[], Shared] = Shared,
    named: dict[str, object] | None = None,
) -> Tokens:
    """Check the labels against the logits, and take their census.

    Args:
        masked: Bools in the labels' shape, for `Tokens.masked`. They change speed alone.
        budget: Overrides the logits'.
        shared: Gives the loss's own arguments that all ranks must share.
        named: The call's logits by their arguments' names, unless that is just `logits`.
    """
    source, shape, shard = per_token_input(logits), token_shape(logits), shard_of(logits)
    check_integer("ignore_index", ignore_index)
    has_labels = labels is not None
    if labels is None:
        labels, ignore_index = source.new_zeros(shape, dtype=torch.int64), -1
    check_tensor("labels", labels, INTEGERS, shape=shape, device=source.device)
    if loss_mask is not None:
        check_tensor("loss_mask", loss_mask, MASK_DTYPES, shape=shape, device=source.device)
        check_no_gradient("loss_mask", loss_mask)
    has_weights = loss_mask is not None and loss_mask.dtype != torch.bool
    given = Shared()
    if shard.ranks > 1:
        weights = {"loss_mask": numbers(loss_mask if has_weights else None)}
        backward = {"fp8_backward": permits_fp8(logits), "backward_samples": samples_of(logits)}
        given = Shared(backward, {}, weights)
        given = given.also(shared_of(logits)).also(shared())
    tokens = take_census(
        source,
        shard,
        budget_of(logits) if budget is None else budget,
        labels,
        int(ignore_index),
        given,
        loss_mask=loss_mask,
        masked=None if samples_of(logits) else masked,  # or their gradient would be exact
        weight=weight_to_sample(logits, shard),
        stamped=stamped_among(named or {"logits": logits}),
    )
    if (on_plan := listener_of(logits)) is not None:
        tokens = tokens._replace(on_plan=on_plan)
    if not has_labels:
        tokens = tokens._replace(labels=tokens.labels.clamp(max=NO_LABEL))
    if tokens.weights is None or not has_weights:
        return tokens
    return tokens._replace(weights=tokens.weights.where(tokens.counted, 0))  # it may be NaN there


def take_census(
    like: Tensor,
    shard: Shard,
    budget: int,
    labels: Tensor,
    ignore_index: int,
    shared: Shared,
    *,
    loss_mask: Tensor | None = None,
    masked: Tensor | None = None,
    weight: Tensor | None = None,
    stamped: dict[str, LinearLogits] | None = None,
    note: int = 0,
) -> Tokens:
    """Needs no logits, so it can run ahead of the model. `like` has their device and dtype.

    Every rank's `note` can be read from the result's `read_back`, even if the ranks disagree.
    """
    dtype, shape, weights = accumulator_dtype(like.dtype), tuple(labels.shape), None
    if loss_mask is not None:
        weights = loss_mask.to(dtype, copy=loss_mask.is_inference()).contiguous().view(-1)
    if masked is not None:
        masked = masked.contiguous().view(-1)
    flat = labels.contiguous() if len(shape) == 1 else labels.contiguous().view(-1)
    with torch.cuda.device_of(like):
        read = kernels_for(like).read_labels(
            flat, weights, masked, ignore_index, shard.vocab_size, dtype, weight
        )
    for name, logits in (stamped or {}).items():
        mark_overwritten(name, logits, read.census[Census.OVERWRITTEN])
    ids, checks = read.ids, Checks(shard)
    read_back = send_census(read.census, ids, shape, shard, budget, shared, bool(stamped), note)
    demand = f"must be in [0, {shard.vocab_size}) or equal ignore_index ({ignore_index})"
    rule = Rule("labels", demand, labels, lambda: ids.view(shape) == BAD)
    checks.add_sent(rule, read_back, Census.ANY_BAD)
    return Tokens(*read, weights, masked, shape, shard, read_back, checks)


def take_late_census(logits: LinearLogits, tokens: Tokens) -> ReadBack | None:
    """Of the logits, for tokens that were counted ahead of the model. Only backward reads it."""
    shard, weight = tokens.shard, weight_to_sample(logits, tokens.shard)
    operands = operands_of(logits).values()
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    is_stamped = trains and logits._stamp is not None
    compares_hidden = trains and shard.ranks > 1 and not logits.sequence_parallel
    if weight is None and not (is_stamped or compares_hidden):
        return None
    kernels, no_labels = kernels_for(logits.weight), tokens.labels[:0]
    with torch.cuda.device_of(logits.weight):
        census = kernels.read_labels(no_labels, None, None, 0, 1, tokens.ones.dtype, weight).census
    if is_stamped:
        mark_overwritten("logits", logits, census[Census.OVERWRITTEN])
    shared = shared_of(logits) if shard.ranks > 1 else Shared()
    read_back = send_census(census, tokens.labels, tokens.shape, shard, 0, shared, is_stamped)
    tokens.checks.add_census(read_back)
    return read_back


def weight_to_sample(logits: Logits, shard: Shard) -> Tensor | None:
    """This rank's real rows of W, or None if a large offset in them could not harm dX."""
    if not isinstance(logits, LinearLogits) or shard.most_columns <= SHORT_SUM:
        return None
    if not (logits.hidden.requires_grad and torch.is_grad_enabled()):
        return None
    return logits.weight if shard.columns == shard.width else logits.weight[: shard.columns or 1]
