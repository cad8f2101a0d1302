"""From Megatron's labels and loss mask to each token's loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_xent._engine.saved import without_selective_checkpointing
from megatron_xent._engine.stream import Guess
from megatron_xent._inputs.agreement import Shared
from megatron_xent._inputs.arguments import INTEGERS, check_tensor
from megatron_xent._inputs.logits import Logits, per_token_input, shard_of, token_shape
from megatron_xent._inputs.read_back import ReadBack, is_capturing
from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.tensor_kinds import readable, why_unreadable
from megatron_xent._inputs.tokens import Tokens, count_tokens, take_census
from megatron_xent._losses.cross_entropy import run_cross_entropy
from megatron_xent._plan.head import make_head
from megatron_xent.kernels.tables import Results, Wanted, accumulator_dtype

_ATTACHED_MASK = "_megatron_xent_loss_mask"  # an attribute of the labels
_IGNORED = -1


def attach_loss_mask(labels: Tensor, loss_mask: Tensor | None) -> None:
    """Tell the head alone of a mask that the model won't be given. MTP's loss stays without it."""
    setattr(labels, _ATTACHED_MASK, loss_mask)


def loss_mask_of(labels: Any, arguments: dict[str, Any]) -> Any:
    """The mask among a model's arguments, or the attached one, in the labels' shape."""
    mask = arguments.get("loss_mask")
    mask = getattr(labels, _ATTACHED_MASK, None) if mask is None else mask
    return matching_mask(mask, labels)


def drop_masked_outliers(labels: Tensor, loss_mask: Tensor | None, vocab_size: int) -> Tensor:
    """The labels, with -1 for ids beyond the vocabulary where the mask is 0, as stock allows."""
    if (mask := matching_mask(loss_mask, labels)) is None:
        return labels
    ids = labels.long() if labels.dtype in INTEGERS else labels  # an unsigned type can't hold -1
    return ids.masked_fill((ids >= vocab_size) & (mask == 0), _IGNORED)


def matching_mask(mask: Any, labels: Any) -> Tensor | None:
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor)):
        return None
    if mask.dim() != labels.dim() and mask.numel() == labels.numel():
        mask = mask.reshape(labels.shape)  # loss functions take it flat
    return mask if (mask.shape, mask.device) == (labels.shape, labels.device) else None


def masked_tokens(logits: Logits, mask: Tensor | None, config: Any) -> Tensor | None:
    """[s, b], True where a loss of the caller's own can expect no gradient."""
    if mask is None or captures_iterations(config) or is_capturing(mask):
        return None
    return (mask == 0).t() if mask.dim() == 2 and mask.shape[::-1] == token_shape(logits) else None


def captures_iterations(config: Any) -> bool:
    """Whether full-iteration CUDA graphs are on.

    A capture neither skips tokens nor streams on a guess. Then warm-up must not either, so that it
    loads the same kernels: the driver may refuse to load one during a capture.
    """
    scopes = getattr(config, "cuda_graph_scope", None) or ()  # how early releases spell it
    names = [getattr(config, "cuda_graph_impl", None), *[getattr(it, "name", it) for it in scopes]]
    return "full_iteration" in names


class EarlyCount(NamedTuple):
    """Labels that were counted before the decoder, so that reading their count won't wait."""

    given: Tensor
    loss_mask: Tensor | None
    labels: Tensor  # without masked outliers
    versions: list[tuple[Tensor, int]]  # of those three
    tokens: Tokens

    def is_of(self, labels: Tensor | None, loss_mask: Tensor | None) -> bool:
        is_same = (labels is self.given or labels is self.labels) and loss_mask is self.loss_mask
        return is_same and not [x for x, version in self.versions if x._version != version]

    def fits(self, logits: Logits) -> bool:
        ours, dtype = self.tokens, accumulator_dtype(per_token_input(logits).dtype)
        theirs = shard_of(logits), token_shape(logits), dtype
        return (ours.shard, ours.shape, ours.ones.dtype) == theirs


def can_count_early(labels: Any, loss_mask: Any, like: Tensor) -> bool:
    """False for arguments that the model itself must refuse."""
    if type(labels) is not Tensor or why_unreadable("", labels):
        return False
    if loss_mask is not None and (type(loss_mask) is not Tensor or why_unreadable("", loss_mask)):
        return False
    return labels.dtype in INTEGERS and labels.dim() == 2 and labels.device == like.device


def count_early(
    like: Tensor, head: Any, labels: Tensor, loss_mask: Tensor | None, config: Any, note: int
) -> EarlyCount:
    """`like` has the device and dtype of the logits to come. `note` travels to the other ranks."""
    cleaned = drop_masked_outliers(labels, loss_mask, head.real_size)
    forecast = head.options.forecast(loss_mask)
    tokens = _take_census(like, head, cleaned, forecast, note)
    tokens = tokens._replace(may_wait=not captures_iterations(config), is_early=True)
    held = labels, loss_mask, cleaned
    versions = [(x, x._version) for x in held if x is not None and not x.is_inference()]
    return EarlyCount(*held, versions, tokens)


def send_note(like: Tensor, head: Any, note: int) -> ReadBack:
    """The same collective as `count_early`'s, without labels."""
    no_labels = torch.empty(0, 0, dtype=torch.int64, device=like.device)
    return _take_census(like, head, no_labels, None, note).read_back


def _take_census(like: Tensor, head: Any, labels: Tensor, mask: Tensor | None, note: int) -> Tokens:
    options = head.options
    shard = Shard.of(head.group, head.width // head.ranks, options.vocab_size)
    of_the_loss: dict[str, object] = {
        "softcap": float(options.softcap or 0),
        "label_smoothing": float(options.label_smoothing),
        "z_loss": float(options.z_loss),
    }
    samples = int(options.backward_samples or 0)
    backward = {"fp8_backward": options.fp8_backward, "backward_samples": samples}
    shared, budget = Shared(backward, of_the_loss), options.memory_budget
    with without_selective_checkpointing():
        labels, masked = _sequence_first(labels, mask)
        return take_census(
            like, shard, int(budget), labels, _IGNORED, shared, masked=masked, note=note
        )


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
        tokens = count_tokens(logits, labels, _IGNORED, masked=masked)
    return tokens._replace(may_wait=not captures_iterations(config))


def _sequence_first(labels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    labels = readable("labels", labels)
    if labels.is_signed():
        labels = labels.clamp(min=_IGNORED)
    return labels.t(), None if mask is None else (readable("loss_mask", mask) == 0).t()


class TokenLosses(NamedTuple):
    """All are [s, b]."""

    loss: Tensor
    logsumexp: Tensor
    argmax: Tensor | None
    shard_max: tuple[Tensor, Tensor] | None  # this rank's largest logit, and its column

    @classmethod
    def of(cls, loss: Tensor, results: Results, tokens: Tokens) -> "TokenLosses":
        assert results.logsumexp is not None
        best = None if results.argmax is None else results.argmax.view(tokens.shape)
        maxima = None
        if results.shard_max is not None and results.shard_argmax is not None:
            top, column = results.shard_max.detach(), results.shard_argmax.clamp(min=0)
            maxima = top.view(tokens.shape), column.view(tokens.shape)
        return cls(tokens.shaped(loss), results.logsumexp.view(tokens.shape), best, maxima)


def token_losses(
    logits: Logits,
    tokens: Tokens,
    guess: Guess | None = None,
    *,
    argmax: bool = False,
    shard_max: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> TokenLosses:
    """Unweighted, since Megatron applies the mask itself."""
    wanted = Wanted(
        argmax=argmax or shard_max,
        shard_max=shard_max,
        loss=True,
        label_smoothing=float(label_smoothing),
        z_loss=float(z_loss),
    )
    with without_selective_checkpointing():
        loss, results = run_cross_entropy(make_head(logits, tokens), tokens, wanted, "none", guess)
    return TokenLosses.of(loss, results, tokens)
