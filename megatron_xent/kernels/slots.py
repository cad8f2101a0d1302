"""Gradients at listed ids, which join a softmax's G and so go through the same two GEMMs.

Each record has its rows' largest magnitude, which the scale of G must allow for. The values are
divided by that scale only as they are written, which saves launches.
"""

from typing import NamedTuple

from torch import Tensor


class Slots(NamedTuple):
    """Gradients of raw logits that the mask leaves out."""

    ids: Tensor
    values: Tensor
    bound: Tensor
    scale: Tensor | None = None  # that the values are still to be divided by


class Replacements(NamedTuple):
    """Whole gradients of raw logits that are in the softmax, and so in G already.

    Adding their own part to a rounded entry would leave mostly rounding where the two cancel.
    """

    ids: Tensor  # neither repeats nor labels
    values: Tensor
    changes: Tensor  # their own part: what G lacks
    bound: Tensor  # of the changes
    # Confident rows whose top id is among them. The top's rounding drowns the rest of such a row's
    # residual, so that starts afresh. There the top's change is its whole value.
    restarts: Tensor
    largest: Tensor  # the id of each row's largest entry, as near as is known
    # For a sampled backward, [N, 2] in fp64: their sums on this rank of p, and of p * depth.
    moments: Tensor | None
    scale: Tensor | None = None  # that values and changes are still to be divided by

    def divided(self) -> "Replacements":
        values, changes = (over_scale(part, self.scale) for part in (self.values, self.changes))
        return self._replace(values=values, changes=changes, scale=None)


def over_scale(gradients: Tensor, scale: Tensor | None) -> Tensor:
    """[N, K] gradients as entries of G. They are 0 in rows of scale 0."""
    if scale is None:
        return gradients
    return (gradients / scale[:, None]).where(scale[:, None] != 0, 0).to(scale.dtype)
