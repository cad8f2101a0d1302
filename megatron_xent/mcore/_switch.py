"""Switching the fused head on from a framework's hook."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patch import head_of, language_models, patch_model
from megatron_xent.mcore._reporter import reporter_of

Chunks = Module | Sequence[Module]


def switch_on(
    model: Chunks, *, lazy_logits: bool = False, announces: bool = True, **options: Any
) -> None:
    """`patch_model`, with the line that says so. It is cheap to repeat, as hooks do at each step.

    With `lazy_logits`, the logits that the model returns are lazy. Losses stay losses. Without it,
    training on logits warns, since the head would stay stock unnoticed.
    """
    asked = HeadOptions(**options)
    for chunk in language_models(model):
        head = head_of(chunk)
        if head is None or head.options != asked:
            head = head_of(patch_model(chunk, **options))
            if head is not None:
                head.loss.announces = reporter_of(chunk).announces_flush = announces
        if head is not None:
            head.returns_lazy_logits, head.expects_labels = lazy_logits, not lazy_logits


def leave_stock(model: Chunks, cause: str, strict: bool = False) -> None:
    """Warn once that the model's head is not fused, or with `strict` raise."""
    for chunk in language_models(model):
        if getattr(chunk, "post_process", True):
            reporter_of(chunk).stays_stock(cause, strict)
