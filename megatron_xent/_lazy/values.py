"""Real logits from a description, in plain torch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_xent._inputs.logits import LinearLogits, shard_of, token_shape
from megatron_xent._inputs.main_grad import MainGrad
from megatron_xent._inputs.shard import Shard
from megatron_xent.kernels.tables import accumulator_dtype

# Finite even after a model has scaled it, since backward multiplies logits by gradients of 0.
_NO_PROBABILITY = -1e30


def real_logits(linear: LinearLogits, autocast: torch.dtype | None, dtype: torch.dtype) -> Tensor:
    shard, hidden, weight = shard_of(linear), linear.hidden, linear.weight
    if shard.ranks > 1 and linear.reduce_hidden_grad:
        hidden = OnEveryRank.apply(hidden, shard, linear.sequence_parallel)
    if linear.accumulate_into_main_grad and weight.requires_grad and torch.is_grad_enabled():
        weight = _IntoMainGrad.apply(weight)
    bias = None if linear.bias is None else linear.bias.to(hidden.dtype)
    with torch.autocast(hidden.device.type, autocast, enabled=autocast is not None):
        logits = torch.nn.functional.linear(hidden, weight, bias)
    logits = logits.view(*token_shape(linear), shard.width)
    logits = logits.to(torch.promote_types(logits.dtype, dtype))
    if linear.softcap is not None:
        logits = linear.softcap * torch.tanh(logits / linear.softcap)
    if isinstance(linear.temperature, Tensor):
        logits = logits / linear.temperature.to(accumulator_dtype(logits.dtype))[..., None]
    elif linear.temperature != 1:
        logits = logits / linear.temperature
    logits = logits.to(dtype)
    return logits if linear.vocab_size is None else mask_padding(logits, shard)


def mask_padding(logits: Tensor, shard: Shard) -> Tensor:
    is_padding = torch.arange(shard.width, device=logits.device) >= shard.columns
    return logits.masked_fill(is_padding, max(_NO_PROBABILITY, torch.finfo(logits.dtype).min))


class OnEveryRank(torch.autograd.Function):
    """Gives each rank all tokens' hidden states, and sums their gradients over the ranks."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, shard: Shard, is_sliced: bool) -> Tensor:
        ctx.start_sum = shard.start_sum_and_scatter if is_sliced else shard.start_sum
        return shard.start_gather(hidden)() if is_sliced else hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        dtype, layout = accumulator_dtype(gradient.dtype), torch.contiguous_format
        total = ctx.start_sum(gradient.to(dtype, copy=True, memory_format=layout))()
        return total.to(gradient.dtype), None, None


class _IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.main_grad = MainGrad(weight)
        return weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if not ctx.main_grad.is_accumulated_now(gathers_hidden=False):
            return gradient
        ctx.main_grad.writable_buffer().add_(gradient)
        return ctx.main_grad.mark_added(gradient)
