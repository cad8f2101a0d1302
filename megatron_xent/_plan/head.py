"""One call's logits, flattened to [tokens, columns] and ready for the kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.logits import (
    LinearLogits,
    Logits,
    shard_of,
)
from megatron_xent._inputs.main_grad import MainGrad
from megatron_xent._inputs.read_back import ReadBack
from megatron_xent._inputs.shard import Pending, Shard
from megatron_xent._inputs.tokens import Tokens, take_late_census
from megatron_xent._plan.precision import Precision
from megatron_xent._plan.signature import HeadPlan, plan_head
from megatron_xent.kernels.blocks import Block, Product, Rows, Values, as_rows
from megatron_xent.kernels.interface import Kernels
from megatron_xent.kernels.tables import Census, accumulator_dtype

_MOST_ENTRIES = 1 << 30  # they are sorted by int32 places, and listed ids join them


class Head(NamedTuple):
    source: Tensor  # hidden [tokens on this rank, H], or values [..., V]
    weight: Tensor | None  # None for dense logits
    bias: Tensor | None
    scale: Tensor  # 1 / temperature for each token; NaN where that is invalid
    shard: Shard
    plan: HeadPlan
    sequence_parallel: bool = False
    main_grad: MainGrad | None = None
    census: ReadBack | None = None  # for LARGE_OFFSET
    are_probabilities: bool = False

    @property
    def kernels(self) -> Kernels:
        return self.plan.kernels

    @property
    def precision(self) -> Precision:
        return self.plan.precision

    @property
    def needed(self) -> tuple[bool, bool, bool]:
        return self.plan.needed

    @property
    def softcap(self) -> float | None:
        return self.plan.softcap

    @property
    def samples(self) -> int:
        return self.plan.samples

    @property
    def tokens(self) -> int:
        return self.scale.shape[0]

    @property
    def slab_itemsize(self) -> int:
        """0 where backward needs no slab: there is none, or its G is dense logits' or sampled."""
        has_slab = self.weight is not None and any(self.needed) and not self.samples
        return self.precision.slab.itemsize if has_slab else 0

    def has_large_offset(self) -> bool:
        return self.census is not None and bool(self.census.own(Census.LARGE_OFFSET))

    def pick(self, rows: Rows) -> "Head":
        """The head that goes with these rows of `block`."""
        return self._replace(scale=self.scale[rows])

    def start_gather(self) -> Pending | None:
        return self.shard.start_gather(self.source) if self.sequence_parallel else None

    def block(self, gather: Pending | None = None) -> Block:
        """All tokens by this rank's real columns."""
        shared = self.scale, self.softcap, self.shard.first_id
        whole: Block
        if self.weight is None:
            values, order = as_rows(self.source.detach())
            whole = Values(values, *shared, self.are_probabilities, order)
        else:
            gather = gather or self.start_gather()
            bias = None if self.bias is None else self.bias.to(self.scale.dtype).contiguous()
            whole = Product(gather() if gather else self.source, self.weight, bias, *shared)
        columns = self.shard.columns
        return whole if columns == self.shard.width else whole.columns(slice(0, columns))


def make_head(logits: Logits, tokens: Tokens, *, exact_dw: bool = False) -> Head:
    """`tokens` may have been counted for other logits, such as a student's."""
    shard = shard_of(logits)
    plan = plan_head(logits, shard, exact_dw)
    if not isinstance(logits, LinearLogits):
        return Head(logits.values, None, None, _scale(logits, logits.values, tokens), shard, plan)
    hidden, weight = logits.hidden, logits.weight
    if plan.autocast is not None:  # as `linear` does, where autograd sees it
        hidden, weight = hidden.to(plan.autocast), weight.to(plan.autocast)
    if hidden.dim() != 2:
        hidden = hidden.reshape(-1, hidden.shape[-1])
    if (samples := plan.samples + plan.dx_samples) and samples * len(tokens.labels) > _MOST_ENTRIES:
        raise ValueError(
            f"backward_samples={samples} is too many for {len(tokens.labels)} tokens: "
            f"a call can hold {_MOST_ENTRIES} samples"
        )
    adds = logits.accumulate_into_main_grad and plan.needed[1]
    return Head(
        source=hidden,
        weight=weight,
        bias=logits.bias,
        scale=_scale(logits, hidden, tokens),
        shard=shard,
        plan=plan,
        sequence_parallel=logits.sequence_parallel and shard.ranks > 1,
        main_grad=MainGrad(logits.weight) if adds else None,
        census=take_late_census(logits, tokens) if tokens.is_early else tokens.read_back,
    )


def _scale(logits: Logits, like: Tensor, tokens: Tokens) -> Tensor:
    dtype, temperature = accumulator_dtype(like.dtype), logits.temperature
    if not isinstance(temperature, Tensor):
        if temperature == 1 and tokens.ones.dtype == dtype:
            return tokens.ones
        return torch.full_like(tokens.ones, 1 / float(temperature), dtype=dtype)
    # In fp64, so that a tensor and a number give the same scale.
    temperature = temperature.to(like.device, torch.float64).expand(tokens.shape)
    # Samplers record 0 for padding. An ignored token's row may still be computed, so it gets 1.
    scale = temperature.reciprocal().to(dtype).where(tokens.counted.view(tokens.shape), 1)
    bad = ~((scale > 0) & scale.isfinite())
    tokens.checks.add("temperature", "must be finite and greater than 0", temperature, bad)
    return scale.masked_fill(bad, math.nan).contiguous().view(-1)
