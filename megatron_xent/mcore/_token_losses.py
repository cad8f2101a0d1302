"""Each token's loss as Megatron wants it, with the predictions that its metrics read."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from megatron_xent._call.head import make_head
from megatron_xent._call.logits import Logits
from megatron_xent._call.tokens import Tokens
from megatron_xent._engine.saved import without_selective_checkpointing
from megatron_xent._engine.stream import Guess
from megatron_xent._losses.admission import admitted
from megatron_xent._losses.cross_entropy import CrossEntropy
from megatron_xent._losses.distillation import distil
from megatron_xent.kernels.divergences import Kind, Objective


class TokenLosses(NamedTuple):
    """All are [s, b]."""

    loss: Tensor
    logsumexp: Tensor
    argmax: Tensor | None
    shard_max: tuple[Tensor, Tensor] | None  # this rank's largest logit, and its column


def token_losses(
    logits: Logits,
    tokens: Tokens,
    guess: Guess | None = None,
    announce: Callable[[str], None] | None = None,
    **options: Any,
) -> TokenLosses:
    """Unweighted, since Megatron applies the mask itself. `options` are `CrossEntropy`'s."""
    with without_selective_checkpointing():
        run = CrossEntropy(make_head(logits, tokens), tokens, **options)
        if announce is not None:
            announce(run.describe("none", guess))
        loss, results = run.run("none", guess)
    assert results.logsumexp is not None
    argmax = None if results.argmax is None else results.argmax.view(tokens.shape)
    maxima = None
    if results.shard_max is not None and results.shard_argmax is not None:
        top, column = results.shard_max.detach(), results.shard_argmax.clamp(min=0)
        maxima = top.view(tokens.shape), column.view(tokens.shape)
    return TokenLosses(loss, results.logsumexp.view(tokens.shape), argmax, maxima)


def token_kls(student: Logits, teacher: Logits, is_reverse: bool, masked: Tensor | None) -> Tensor:
    """Each token's KL divergence. No gradient is expected for the `masked` ones."""
    objective = Objective(Kind.REVERSE_KL if is_reverse else Kind.FORWARD_KL, 0.5, 0.0)
    pair = admitted("student", student), admitted("teacher", teacher)
    with without_selective_checkpointing():
        return distil(*pair, objective, "none", masked=masked).loss
