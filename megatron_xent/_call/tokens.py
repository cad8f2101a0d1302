"""A call's tokens: their labels and weights, and their census on its way to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._call.arguments import (
    FLOATS,
    INTEGERS,
    check_integer,
    check_no_gradient,
    check_tensor,
)
from megatron_xent._call.checks import Checks, Rule
from megatron_xent._call.logits import (
    LinearLogits,
    Logits,
    budget_of,
    per_token_input,
    permits_fp8,
    shard_of,
    token_shape,
)
from megatron_xent._call.precision import SHORT_SUM
from megatron_xent._call.read_back import ReadBack, is_capturing
from megatron_xent._call.shard import Shard
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.tables import BAD, IGNORED, NO_LABEL, Census, accumulator_dtype

REDUCTIONS = ("none", "sum", "mean")
MASK_DTYPES = (torch.bool, *FLOATS, *INTEGERS)


class Tokens(NamedTuple):
    labels: Tensor  # [N] int64: a global id, NO_LABEL, IGNORED or BAD
    ones: Tensor  # [N], the scale at temperature 1
    mean_factor: Tensor  # 1 over the summed weight of the counted tokens, or 0 if there is none
    census: Tensor
    weights: Tensor | None
    shape: tuple[int, ...]
    shard: Shard
    read_back: ReadBack  # of the census
    checks: Checks
    has_sampled_weight: bool
    may_wait: bool = True  # if not, forward never reads the census, and so skips no token

    @property
    def counted(self) -> Tensor:
        return self.labels != IGNORED

    def require_agreement(self) -> None:
        """Raise if the ranks' arguments differ. Call it before any collective that they size."""
        if self.shard.ranks > 1 and self.may_wait:
            self.read_back.by_rank()

    def spoiled(self, bad: Tensor) -> "Tokens":
        """The same tokens, with NaN results for the counted ones among `bad`."""
        return self._replace(labels=self.labels.masked_fill(bad & self.counted, BAD))

    def upstream(self, reduction: str) -> Tensor | None:
        """Each token's share of the reduced loss. None where that is up to the caller."""
        if reduction == "none":
            return None
        weights = self.ones if self.weights is None else self.weights
        return weights * self.mean_factor if reduction == "mean" else weights

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        """Weight and reduce `losses`, which are 0 for ignored tokens."""
        if self.weights is not None:
            losses = losses * self.weights
        if reduction == "none":
            return losses.view(self.shape)
        return losses.sum() * self.mean_factor if reduction == "mean" else losses.sum()


def count_tokens(
    logits: Logits,
    labels: Tensor | None,
    ignore_index: int,
    loss_mask: Tensor | None = None,
    budget: int | None = None,
    sizes: dict[str, int] | None = None,
) -> Tokens:
    """Check the labels against the logits, and take their census.

    `budget` overrides the logits'. `sizes` names more numbers that all ranks must share.
    """
    source, shape, shard = per_token_input(logits), token_shape(logits), shard_of(logits)
    check_integer("ignore_index", ignore_index)
    if labels is None:
        zeros = source.new_zeros(shape, dtype=torch.int64)
        tokens = count_tokens(logits, zeros, -1, loss_mask, budget, sizes)
        return tokens._replace(labels=tokens.labels.clamp(max=NO_LABEL))
    check_tensor("labels", labels, INTEGERS, shape=shape, device=source.device)
    if loss_mask is not None:
        check_tensor("loss_mask", loss_mask, MASK_DTYPES, shape=shape, device=source.device)
        check_no_gradient("loss_mask", loss_mask)
    budget = budget_of(logits) if budget is None else budget
    sizes = {"fp8_backward": permits_fp8(logits), **(sizes or {})}
    weight = weight_to_sample(logits, shard)
    tokens = take_census(source, shard, budget, labels, int(ignore_index), loss_mask, weight, sizes)
    if tokens.weights is None or loss_mask is None or not loss_mask.is_floating_point():
        return tokens
    return tokens._replace(weights=tokens.weights.where(tokens.counted, 0))  # it may be NaN there


def take_census(
    like: Tensor, shard: Shard, budget: int, labels: Tensor, ignore_index: int,
    loss_mask: Tensor | None, weight: Tensor | None = None, sizes: dict[str, int] | None = None,
) -> Tokens:  # fmt: skip
    """Needs no logits, so it can run ahead of the model. `like` has their device and dtype."""
    dtype, shape, weights = accumulator_dtype(like.dtype), tuple(labels.shape), None
    if loss_mask is not None:
        weights = loss_mask.to(dtype, copy=loss_mask.is_inference()).contiguous().view(-1)
    flat = labels.contiguous() if len(shape) == 1 else labels.contiguous().view(-1)
    with torch.cuda.device_of(like):
        read = kernels_for(like).read_labels(
            flat, weights, ignore_index, shard.vocab_size, dtype, weight
        )
    read_back, checks, ids = (
        _send(read.census, shard, flat.shape[0], budget, sizes),
        Checks(shard),
        read.ids,
    )
    demand = f"must be in [0, {shard.vocab_size}) or equal ignore_index ({ignore_index})"
    rule = Rule("labels", demand, labels, lambda: ids.view(shape) == BAD)
    checks.add_sent(rule, read_back, Census.ANY_BAD)
    return Tokens(*read, weights, shape, shard, read_back, checks, weight is not None)


def weight_to_sample(logits: Logits, shard: Shard) -> Tensor | None:
    """This rank's real rows of W, or None if a large offset in them could not harm dX."""
    if not isinstance(logits, LinearLogits) or shard.most_columns <= SHORT_SUM:
        return None
    if not (logits.hidden.requires_grad and torch.is_grad_enabled()):
        return None
    return logits.weight if shard.columns == shard.width else logits.weight[: shard.columns or 1]


def _send(
    census: Tensor, shard: Shard, tokens: int, budget: int, sizes: dict[str, int] | None
) -> ReadBack:
    """Ranks that differ in any of these would start different collectives, or shift the ids."""
    if shard.ranks == 1 or is_capturing(census):
        return ReadBack(census)
    same = "must be the same on every rank of group"
    arguments = {
        "every rank of group must hold as many vocabulary rows (of weight, or columns of values), "
        "got {}: pad them and pass vocab_size": shard.width,
        "vocab_size must be the same on every rank, got {}": shard.vocab_size,
        f"labels {same}, but they have {{}} tokens": tokens,
        f"memory_budget {same}, got {budget} here": min(budget, 2**62),
        **{f"{name} {same}, got {{}}": int(size) for name, size in (sizes or {}).items()},
    }
    counts = f"labels and loss_mask {same}, but they leave {{}} tokens that are not ignored"
    agreements = [*enumerate(arguments, len(census)), (Census.COUNT, counts)]
    numbers = torch.tensor([*arguments.values()], device="cpu", pin_memory=census.is_cuda)
    numbers = torch.cat([census, numbers.to(census.device, non_blocking=True)])
    return ReadBack(numbers, shard, agreements)
