"""Turns the entries that forward drew from a softmax into an unbiased, sparse G.

A row's draws stand for its E. Every gradient of the form E * f(z) weights the same draws by f.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._backward.gradient import Collector
from megatron_xent._backward.sparse import SparseGradient
from megatron_xent._terms.slabs import cap_slope, mean_depth, rest_mass
from megatron_xent.kernels.blocks import Block
from megatron_xent.kernels.divergences import times
from megatron_xent.kernels.interface import SoftmaxRows
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.slots import Replacements, Slots, over_scale
from megatron_xent.kernels.sparse import Draw, Entries, Sample
from megatron_xent.kernels.tables import LOG2E, Coefficient, Results, Softmax, Summary, Wanted

_UNDERFLOW = -1024.0  # any exponent whose power is 0


class _More(NamedTuple):
    """[N, K] entries of G beside the draws."""

    ids: Tensor
    values: Tensor


class SampledSoftmax(NamedTuple):
    """A softmax's backward, from its settled sample. G is in units of the rows' scale."""

    into: Collector
    state: SoftmaxRows
    sample: Sample
    labels: Tensor
    wanted: Wanted
    coefficients: Tensor

    def gradient(self, upstream: Results, slots: Slots | Replacements | None) -> SparseGradient:
        head, sample, coefficients = self.into.head, self.sample, self.coefficients
        has_entropy, raw = upstream.entropy is not None, None
        if has_entropy or head.softcap is not None:  # E's 8 bits are too few for a logit
            raw = head.kernels.listed_logits(self.into.block(), sample.ids, True)
        values = sample.values * self._factors(raw if has_entropy else None)
        if has_entropy or isinstance(slots, Replacements):
            self._balance(values, has_entropy, slots if isinstance(slots, Replacements) else None)

        has_label, constant = sample.ids[:, 0] == self.labels, None
        if self.wanted.total:
            constant = coefficients[Coefficient.CONSTANT]
            values[:, 0].sub_(constant.where(has_label, 0))  # the label's slot has it too
        if raw is not None and head.softcap is not None:
            values *= cap_slope(raw, head.softcap)

        more = []
        if not isinstance(slots, Slots):
            values[:, 0].add_(coefficients[Coefficient.SLOT].where(has_label, 0))
        if slots is not None:
            more.append(_More(slots.ids, over_scale(slots.values, slots.scale)))
        if constant is not None and head.softcap is not None:
            more.append(self._flattened_by_the_cap(self.into.block(), constant))
        scale = coefficients.select(0, Coefficient.SCALE)
        entries = Entries(sample.ids, values, head.shard.first_id, scale, sample.lengths)
        return SparseGradient(head.kernels, _joined(more, entries), constant, may_wait=True)

    def _factors(self, raw: Tensor | None) -> Tensor:
        """What the gradient has on each draw's E. Only the entropy's depends on its logit."""
        linear = self.coefficients[Coefficient.LINEAR, :, None]
        if raw is None:
            return linear
        kernels, (summary, softmax, _) = self.into.head.kernels, self.state
        logits = kernels.finished_logits(self.into.block(), raw)
        below = logits.sub_(softmax[Softmax.TOP, :, None]).mul_(LOG2E).to(raw.dtype)
        # A gathered logit may round unlike the GEMM's. One with over half of the mass is the top.
        half = (softmax[Softmax.LOGSUMEXP] - summary[Summary.BASE]).exp_() / 2
        below.clamp_(_UNDERFLOW, 0).masked_fill_(self.sample.values > half[:, None], 0)
        return torch.addcmul(linear, self.coefficients[Coefficient.LOG, :, None], below)

    def _balance(self, values: Tensor, has_entropy: bool, listed: Replacements | None) -> None:
        """Give each row's first entry what makes it sum to what it should, without listed ids.

        Otherwise the sample's error in that sum would leak a part common to W's rows into dX.
        """
        (summary, softmax, _), coefficients = self.state, self.coefficients
        mass = rest_mass(summary)
        depth = times(mass, mean_depth(self.state)) if has_entropy else None
        if listed is not None:
            assert listed.moments is not None
            ordered = listed.ids.sort(dim=1).values.int()
            places = torch.searchsorted(ordered, self.sample.ids).clamp_(max=ordered.shape[1] - 1)
            values.masked_fill_(ordered.gather(1, places) == self.sample.ids, 0)
            # In logs, since E over p can be beyond fp64.
            shift = softmax[Softmax.LOGSUMEXP] - summary[Summary.BASE]
            listed_mass, listed_depth = (listed.moments.log() + shift[:, None]).exp().unbind(1)
            mass, depth = mass - listed_mass, None if depth is None else depth - listed_depth
        exact = times(mass, coefficients[Coefficient.LINEAR])
        if depth is not None:
            exact -= times(depth, coefficients[Coefficient.LOG])
        values[:, 0] = exact - values[:, 1:].sum(1, dtype=exact.dtype)

    def _flattened_by_the_cap(self, block: Block, constant: Tensor) -> _More:
        """What a softcap's slope takes from the constant, at evenly spaced ids."""
        head, columns = self.into.head, block.shape[1]
        assert head.softcap is not None
        count = min(ceil_div(head.samples, head.shard.ranks), columns)
        offsets = self.sample.draws[Draw.OFFSET, :, None]
        points = (torch.arange(count, device=offsets.device) + offsets) * (columns / count)
        ids = points.int().clamp_(max=columns - 1) + block.first_id
        slope = cap_slope(head.kernels.listed_logits(block, ids, True), head.softcap)
        return _More(ids, (slope - 1) * (constant[:, None] * (columns / count)))


def _joined(first: list[_More], entries: Entries) -> Entries:
    if not first:
        return entries
    assert entries.lengths is not None
    ids = torch.cat([*(slots.ids.int() for slots in first), entries.ids], 1)
    values = torch.cat([*(slots.values for slots in first), entries.values], 1)
    lengths = entries.lengths + (ids.shape[1] - entries.ids.shape[1])
    return entries._replace(ids=ids, values=values, lengths=lengths)
