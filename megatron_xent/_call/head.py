"""One call's logits, flattened to [tokens, columns] and ready for a back end."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from megatron_xent._call.checks import ValueChecks
from megatron_xent._call.logits import (
    DEFAULT_BUDGET,
    DenseLogits,
    LinearLogits,
    Logits,
    shard_width,
    token_shape,
)
from megatron_xent._call.main_grad import MainGrad
from megatron_xent._call.shard import Pending, Shard
from megatron_xent.kernels import backend_for
from megatron_xent.kernels.blocks import Block, Product, Rows, Values, accumulator_dtype, as_rows


@dataclass(frozen=True)
class Head:
    source: Tensor  # hidden [tokens on this rank, H], or values [..., V]
    weight: Tensor | None  # None for dense logits
    bias: Tensor | None
    scale: Tensor  # 1 / temperature for each token; NaN where that is invalid
    softcap: float | None
    shard: Shard
    shape: tuple[int, ...]  # of per-token results
    sequence_parallel: bool = False
    reduce_hidden_grad: bool = True
    main_grad: MainGrad | None = None
    budget: int = DEFAULT_BUDGET
    are_probabilities: bool = False
    has_large_offset: Callable[[], int] = lambda: 0

    @property
    def tokens(self) -> int:
        return self.scale.shape[0]

    @property
    def backend(self) -> ModuleType:
        return backend_for(self.source)

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.source, self.weight, self.bias

    @property
    def needed(self) -> tuple[bool, ...]:
        """Which inputs will get a gradient. Read it before autograd turns grad mode off."""
        enabled = torch.is_grad_enabled()
        return tuple(enabled and x is not None and x.requires_grad for x in self.inputs)

    @property
    def slab_dtype(self) -> torch.dtype:
        return self.backend.slab_dtype(self.source.dtype)

    @property
    def slab_itemsize(self) -> int:
        """0 where backward needs no slab: there is none, or it writes a dense gradient."""
        return self.slab_dtype.itemsize if self.weight is not None and any(self.needed) else 0

    @property
    def defers_scale(self) -> bool:
        """Whether a row's factor can wait for the [N, H] data. fp16 lacks the range."""
        return self.weight is not None and self.slab_dtype != torch.float16

    def pick(self, rows: Rows) -> "Head":
        """The head that goes with these rows of `block`."""
        return replace(self, scale=self.scale[rows])

    def start_gather(self) -> Pending:
        if self.sequence_parallel:
            return self.shard.start_gather(self.source)
        return lambda: self.source

    def block(self, gather: Pending | None = None) -> Block:
        """All tokens by this rank's real columns."""
        shared = self.scale, self.softcap, self.shard.first_id
        whole: Block
        if self.weight is None:
            values, order = as_rows(self.source.detach())
            whole = Values(values, *shared, self.are_probabilities, order)
        else:
            bias = None if self.bias is None else self.bias.to(self.scale.dtype).contiguous()
            whole = Product((gather or self.start_gather())(), self.weight, bias, *shared)
        return whole.columns(slice(0, self.shard.columns))


def shard_of(logits: Logits) -> Shard:
    return Shard.of(logits.group, shard_width(logits), logits.vocab_size)


def make_head(logits: Logits, checks: ValueChecks) -> Head:
    shard, shape = shard_of(logits), token_shape(logits)
    softcap = None if logits.softcap is None else float(logits.softcap)
    if isinstance(logits, DenseLogits):
        values = logits.values
        return Head(values, None, None, _scale(logits, values, checks), softcap, shard, shape)

    hidden, weight = _operands(logits)
    accumulates = logits.accumulate_into_main_grad and logits.weight.requires_grad
    return Head(
        hidden.reshape(-1, hidden.shape[-1]),
        weight,
        logits.bias,
        _scale(logits, hidden, checks),
        softcap,
        shard,
        shape,
        sequence_parallel=logits.sequence_parallel and shard.ranks > 1,
        reduce_hidden_grad=logits.reduce_hidden_grad,
        main_grad=MainGrad(logits.weight) if accumulates and torch.is_grad_enabled() else None,
        budget=int(logits.memory_budget),
    )


def _operands(logits: LinearLogits) -> tuple[Tensor, Tensor]:
    """Cast as `linear` does under autocast, where autograd sees it."""
    hidden, weight = logits.hidden, logits.weight
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in (hidden.dtype, weight.dtype):
        dtype = torch.get_autocast_dtype(device)
        return hidden.to(dtype), weight.to(dtype)
    if hidden.dtype != weight.dtype:
        raise TypeError(
            f"hidden has dtype {hidden.dtype}, but weight has {weight.dtype}: "
            "cast one of them, or use torch.autocast"
        )
    return hidden, weight


def _scale(logits: Logits, like: Tensor, checks: ValueChecks) -> Tensor:
    shape, dtype = token_shape(logits), accumulator_dtype(like.dtype)
    temperature = logits.temperature
    if not isinstance(temperature, Tensor):
        return like.new_full((math.prod(shape),), 1 / float(temperature), dtype=dtype)
    # In fp64, so that a tensor and a number give the same scale.
    temperature = temperature.to(like.device, torch.float64).expand(shape)
    scale = temperature.reciprocal().to(dtype)
    bad = ~((scale > 0) & scale.isfinite())
    checks.add("temperature", "must be finite and greater than 0", temperature, bad)
    return scale.masked_fill(bad, math.nan).contiguous().view(-1)
