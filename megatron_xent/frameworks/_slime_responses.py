"""The log-probs and entropy of a micro-batch's responses, for slime and miles."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_xent import Support
from megatron_xent.compat._labels import score_around
from megatron_xent.mcore._labels import drop_masked_outliers
from megatron_xent.mcore._lazy import lazy_stats

_IGNORED = -100
_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)


@dataclasses.dataclass(frozen=True)
class Responses:
    """Where this rank's response tokens lie among the rows of the [b, s, V] logits."""

    rows: Tensor  # that predict them, sample after sample
    counts: list[int]  # of those rows, by sample
    places: Tensor  # [b * s]: of each row's label among all the samples' tokens, or -1
    labels: Tensor  # [b, s], negative outside the responses and for a masked id beyond the head

    @classmethod
    def locate(
        cls,
        logits: Tensor,
        tokens: Sequence[Tensor],
        get_responses: Callable[..., Iterable],
        loss_mask: Tensor | None,
        ranks: int,
    ) -> "Responses":
        """The framework slices numbered rows and tokens, so each layout is its own doing."""
        shape, lengths = logits.shape[:2], [len(sample) for sample in tokens]
        if shape.numel() > 2**24:  # it wants logits in fp32, which counts no further
            raise ValueError(f"megatron_xent: {shape.numel()} tokens in a micro-batch exceed 2**24")
        numbered_rows = torch.arange(shape.numel(), device=logits.device).float().view(*shape, 1)
        numbered_tokens = torch.arange(sum(lengths), device=logits.device).split(lengths)
        slices = list(get_responses(numbered_rows, unconcat_tokens=numbered_tokens))

        rows = torch.cat([own for own, _ in slices])[:, 0].long()
        places = rows.new_full((shape.numel(),), -1)
        # For an empty response, the framework gives all of the sample's tokens.
        places[rows] = torch.cat([targets if len(own) else targets[:0] for own, targets in slices])
        labels = torch.cat([*tokens])[places].masked_fill(places < 0, _IGNORED)
        labels = drop_masked_outliers(labels.view(shape), loss_mask, logits.shape[-1] * ranks)
        return cls(rows, [len(own) for own, _ in slices], places, labels)

    def score(
        self,
        logits: Tensor,
        *,
        temperature: float,
        entropy: bool,
        trains_entropy: bool,
        support: Support | None = None,
    ) -> dict[str, list[Tensor]]:
        """One tensor for each sample, under the frameworks' keys."""
        score = partial(
            lazy_stats, logits, temperature=temperature, entropy=entropy, support=support
        )
        is_unlabelled = (self.labels < 0) & (self.places >= 0).view_as(self.labels)
        stats = score_around(is_unlabelled, self.labels, score)
        assert stats.log_prob is not None
        # Weakly, or a cycle would keep the hidden states until the garbage collector runs.
        vars(logits)["sum"] = partial(_sum, weakref.ref(logits), stats.log_prob)
        results = {"log_probs": stats.log_prob}
        if stats.entropy is not None:
            results["entropy"] = stats.entropy if trains_entropy else stats.entropy.detach()
        return {key: [*x.flatten()[self.rows].split(self.counts)] for key, x in results.items()}


def _sum(logits: weakref.ref, log_probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs.keys() - {"dtype"}:
        return torch.sum(logits(), *args, **kwargs)  # type: ignore[arg-type]
    total = log_probs.new_zeros(()).as_subclass(_LazySum)
    vars(total).update(logits=logits(), log_probs=log_probs, options=kwargs)
    return total


class _LazySum(Tensor):
    """`logits.sum()`. A loss adds 0 times that, so that a rank without response tokens still runs
    backward, and the log-probs serve as well. Any other use forms the logits."""

    logits: Tensor
    log_probs: Tensor
    options: dict[str, Any]

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _PRODUCTS and len(args) == 2 and not kwargs:
            total, factor = args if isinstance(args[0], cls) else reversed(args)
            if isinstance(factor, int | float) and factor == 0:
                return total.log_probs.flatten()[:0].sum()
        operands = args, kwargs or {}
        real = tree_map_only(cls, lambda total: torch.sum(total.logits, **total.options), operands)
        return function(*real[0], **real[1])
