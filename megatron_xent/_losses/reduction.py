"""Reduces a loss and its detached parts in one autograd node, with one launch for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_xent._engine.running import Running
from megatron_xent._inputs.tokens import Tokens, times_shares
from megatron_xent._plan.head import Head
from megatron_xent._torch_private import applier_of


def reduced(
    head: Head,
    tokens: Tokens,
    reduction: str,
    loss: Tensor,
    *parts: Tensor,
) -> Sequence[Tensor]:
    """The loss and then each part, weighted and reduced. They are 0 for ignored tokens."""
    if reduction != "none":
        return _apply(loss, (head, tokens, tokens.factor(reduction), parts))
    each = loss, *map(Tensor.detach, parts)
    return [tokens.shaped(x if tokens.weights is None else x * tokens.weights) for x in each]


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        loss: Tensor,
        call: tuple[Head, Tokens, Tensor | None, Sequence[Tensor]],
    ) -> tuple[Tensor, ...]:
        head, tokens, factor, parts = call
        with Running(head):
            sums = [head.kernels.weighted_sum(x, tokens.weights, factor) for x in (loss, *parts)]
        ctx.mark_non_differentiable(*sums[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tokens.weights, factor)
        ctx.tokens = head.tokens
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, None]:
        if upstream is not None:
            upstream = times_shares(upstream, *ctx.saved_tensors).expand(ctx.tokens)
        return upstream, None


_apply = applier_of(_Sums)
