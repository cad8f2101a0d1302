"""Reduces a loss and its detached parts in one autograd node, with one launch for each."""

from typing import Any

import torch
from torch import Tensor

from megatron_xent._engine.running import Running
from megatron_xent._inputs.tokens import Tokens
from megatron_xent._plan.head import Head


def reduce_with_parts(
    head: Head,
    tokens: Tokens,
    reduction: str,
    shares: Tensor | None,
    loss: Tensor,
    parts: list[Tensor],
) -> tuple[Tensor, ...]:
    """`tokens.reduce` of the loss, and then of each part. `shares` is `tokens.upstream`."""
    if shares is None:
        return tuple(tokens.reduce(each, reduction) for each in (loss, *map(Tensor.detach, parts)))
    factor = tokens.mean_factor if reduction == "mean" else None
    return _Sums.apply(loss, (head, parts, tokens.weights, factor, shares))


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        loss: Tensor,
        call: tuple[Head, list[Tensor], Tensor | None, Tensor | None, Tensor],
    ) -> tuple[Tensor, ...]:
        head, parts, weights, factor, shares = call
        with Running(head):
            total, *others = [
                head.kernels.weighted_sum(each, weights, factor) for each in (loss, *parts)
            ]
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(shares)
        return total, *others

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, None]:
        return None if upstream is None else upstream * ctx.saved_tensors[0], None
