"""The log-probs and entropy of a micro-batch's responses, for slime and miles."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from megatron_xent import LazyLogits, Support, token_stats
from megatron_xent.compat import score_around
from megatron_xent.mcore import drop_masked_outliers

Lists = Sequence[Tensor | Sequence[int]]  # one for each sample
_IGNORED = -100
_UNRECORDED = -1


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

    def top_p_sets(
        self,
        ids: Lists,
        offsets: Lists,
        total_lengths: list[int],
        response_lengths: list[int],
        include_label: bool,
    ) -> Support:
        """The sets that the sampler recorded for each sample, as a list for each row of logits.

        An empty set leaves the label alone. A token beyond its sample's record is unrestricted.
        """
        # Each token's span among all the samples' ids. The last is for the rows without a label.
        spans = torch.full((sum(total_lengths) + 1, 2), _UNRECORDED)
        token_count = id_count = 0
        for own_ids, own_offsets, total, response in zip(
            ids, offsets, total_lengths, response_lengths, strict=True
        ):
            bounds = torch.as_tensor(own_offsets, dtype=torch.long, device="cpu")[: response + 1]
            recorded = spans[token_count + total - response :][: len(bounds[1:])]
            recorded[:, 0], recorded[:, 1] = id_count + bounds[:-1], bounds.diff()
            token_count, id_count = token_count + total, id_count + len(own_ids)

        labels, device = self.labels.flatten(), self.labels.device
        sampled = torch.cat([torch.as_tensor(own, dtype=torch.int32) for own in ids]).to(device)
        starts, sizes = spans.to(device)[self.places.masked_fill(labels < 0, -1)].unbind(1)
        starts = starts.where(sizes != 0, id_count + torch.arange(len(labels), device=device))
        sizes = sizes.masked_fill(sizes == 0, 1).masked_fill(sizes == _UNRECORDED, 0)

        row_offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        shifts = (starts - row_offsets[:-1]).repeat_interleave(sizes)
        picks = shifts + torch.arange(len(shifts), device=device)
        return Support(torch.cat([sampled, labels.int()])[picks], row_offsets, include_label)

    def score(
        self,
        logits: LazyLogits,
        *,
        temperature: float,
        entropy: bool,
        trains_entropy: bool,
        support: Support | None = None,
    ) -> dict[str, list[Tensor]]:
        """One tensor for each sample, under the frameworks' keys."""
        score = partial(
            token_stats, logits.with_temperature(temperature), entropy=entropy, support=support
        )
        is_unlabelled = (self.labels < 0) & (self.places >= 0).view_as(self.labels)
        stats = score_around(is_unlabelled, self.labels, score)
        assert stats.log_prob is not None
        vars(logits)["sum"] = partial(_LogitsSum, stats.log_prob)
        results = {"log_probs": stats.log_prob}
        if stats.entropy is not None:
            results["entropy"] = stats.entropy if trains_entropy else stats.entropy.detach()
        return {key: [*x.flatten()[self.rows].split(self.counts)] for key, x in results.items()}


class _LogitsSum:
    """`logits.sum()`, which can only be multiplied by 0.

    The losses add that product so that a rank without response tokens still runs backward. An
    empty sum of the log-probs does the same.
    """

    def __init__(self, log_probs: Tensor, *dims: Any, dtype: Any = None, **options: Any) -> None:
        if dims or options:
            self._refuse()
        self._log_probs = log_probs

    def __mul__(self, factor: Any) -> Tensor:
        if not isinstance(factor, int | float) or factor != 0:
            self._refuse()
        return self._log_probs.flatten()[:0].sum()

    @staticmethod
    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "megatron_xent: `sum` needs the values of lazy logits, except as `0 * logits.sum()`. "
            "Call `logits.materialize()` first, on every tensor-parallel rank"
        )

    __rmul__ = __mul__
    __torch_function__ = __bool__ = __float__ = item = _refuse
