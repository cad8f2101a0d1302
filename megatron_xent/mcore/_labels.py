"""Megatron's labels and loss mask as tokens, counted ahead of the decoder if possible."""

from typing import Any, NamedTuple

from torch import Tensor

from megatron_xent._call.agreement import Shared
from megatron_xent._call.arguments import INTEGERS, check_tensor
from megatron_xent._call.logits import (
    Logits,
    per_token_input,
    shard_of,
    token_shape,
)
from megatron_xent._call.shard import Shard
from megatron_xent._call.tensor_kinds import readable
from megatron_xent._call.tokens import Tokens, count_tokens, take_census
from megatron_xent._engine.saved import without_selective_checkpointing
from megatron_xent.kernels.tables import accumulator_dtype
from megatron_xent.mcore._options import HeadOptions

IGNORE_INDEX = -1
_ATTACHED_MASK = "_megatron_xent_loss_mask"


class EarlyCount(NamedTuple):
    """Labels that were counted before the decoder ran, so that reading the count waits for none
    of its kernels."""

    given: Tensor
    loss_mask: Tensor | None
    versions: list[int]
    labels: Tensor  # without masked outliers
    tokens: Tokens

    def is_of(self, labels: Tensor | None, loss_mask: Tensor | None) -> bool:
        is_same = (labels is self.given or labels is self.labels) and loss_mask is self.loss_mask
        return is_same and self.versions == versions_of(self.given, loss_mask, self.labels)

    def fits(self, logits: Logits) -> bool:
        ours, dtype = self.tokens, accumulator_dtype(per_token_input(logits).dtype)
        theirs = shard_of(logits), token_shape(logits), dtype
        return (ours.shard, ours.shape, ours.ones.dtype) == theirs


def versions_of(*tensors: Tensor | None) -> list[int]:
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def attach_loss_mask(labels: Tensor, loss_mask: Tensor | None) -> None:
    """Tell the head alone of a mask that the model won't be given. MTP's loss stays without it."""
    setattr(labels, _ATTACHED_MASK, loss_mask)


def loss_mask_of(labels: Any, given: Any) -> Any:
    return getattr(labels, _ATTACHED_MASK, None) if given is None else given


def matching_mask(mask: Tensor | None, labels: Tensor) -> Tensor | None:
    if mask is not None and mask.dim() != labels.dim() and mask.numel() == labels.numel():
        mask = mask.reshape(labels.shape)  # loss functions take it flat
    fits = mask is not None and (mask.shape, mask.device) == (labels.shape, labels.device)
    return mask if fits else None


def drop_masked_outliers(labels: Tensor, loss_mask: Tensor | None, vocab_size: int) -> Tensor:
    """Stock takes any label where the mask is 0, so these must not count as errors."""
    if (mask := matching_mask(loss_mask, labels)) is None:
        return labels
    return _ignoring(labels, vocab_size, mask == 0)


def drop_outliers(labels: Tensor, vocab_size: int) -> Tensor:
    return _ignoring(labels, vocab_size, True)


def _ignoring(labels: Tensor, vocab_size: int, where: Tensor | bool) -> Tensor:
    ids = labels.long() if labels.dtype in INTEGERS else labels  # an unsigned type can't hold -1
    return ids.masked_fill((ids >= vocab_size) & where, IGNORE_INDEX)


def count_ahead(
    like: Tensor,
    shard: Shard,
    options: HeadOptions,
    labels: Tensor,
    mask: Tensor | None,
    config: Any,
) -> Tokens:
    """`count_labels`, before there are logits. `like` has their device and dtype."""
    shared = Shared({"fp8_backward": options.fp8_backward}, options.of_the_loss)
    with without_selective_checkpointing():
        labels, masked = _sequence_first(labels, mask)
        budget = int(options.memory_budget)
        tokens = take_census(like, shard, budget, labels, IGNORE_INDEX, shared, masked=masked)
    return tokens._replace(may_wait=not captures_iterations(config), is_early=True)


def count_labels(logits: Logits, labels: Tensor, config: Any, mask: Tensor | None = None) -> Tokens:
    """[s, b] tokens of [b, s] labels. Negative labels are ignored. No gradient is expected where
    the `mask` is 0."""
    like, expected = per_token_input(logits), token_shape(logits)[::-1]
    check_tensor("labels", labels, INTEGERS, device=like.device)
    if labels.shape != expected:
        raise ValueError(
            f"labels must be [batch, sequence], here {expected}, got {tuple(labels.shape)}"
        )
    with without_selective_checkpointing():
        labels, masked = _sequence_first(labels, mask)
        tokens = count_tokens(logits, labels, IGNORE_INDEX, masked=masked)
    return tokens._replace(may_wait=not captures_iterations(config))


def _sequence_first(labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    labels = readable("labels", labels)
    if labels.is_signed():
        labels = labels.clamp(min=IGNORE_INDEX)
    return labels.t(), None if mask is None else (readable("loss_mask", mask) == 0).t()


def captures_iterations(config: Any) -> bool:
    """Whether full-iteration CUDA graphs are on.

    A capture neither skips tokens nor streams on a guess. Then warm-up must not either, so that it
    loads the same kernels: the driver may refuse to load one during a capture.
    """
    scopes = getattr(config, "cuda_graph_scope", None) or ()  # how early releases spell it
    names = [getattr(config, "cuda_graph_impl", None), *(getattr(it, "name", it) for it in scopes)]
    return "full_iteration" in names
