"""The per-token numbers that pass between kernels. docs/design.md defines the symbols.

A table is a [fields, rows] tensor, whose fields an integer enum names.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

LOG2E = math.log2(math.e)
LN2 = math.log(2)

# Labels below zero. A row without a label still counts; a bad row gives NaN.
NO_LABEL, IGNORED, BAD = -1, -2, -3

# Ignored tokens leave the GEMMs if one in so many is ignored. Fewer don't repay the gather.
SKIP_ONE_IN = 32

# In the digest, row i counts (i * DIGEST_FACTOR & DIGEST_BITS) + 1 times. The factor is odd, so
# that no two of a million rows count alike.
DIGEST_FACTOR, DIGEST_BITS = 648_391, 2**20 - 1

# A row's scale is kept large enough that its slot is at most this many times the sum of its E.
SLOT_RANGE = 2.0**30

# A row's scale is its upstream gradient times about 2^-65 to 2^32, and X times it must fit bf16.
# So what an upstream gradient has beyond USUAL_UPSTREAM moves into G, if the scale is beyond
# SAFE_SCALE or its reciprocal. G is then no nearer to either end of the range than stock's.
USUAL_UPSTREAM, SAFE_SCALE = (2.0**-40, 2.0**64), 2.0**80

# An E of this dtype whose log2 is so close to the row's maximum is that maximum, rounded.
TOP_TOLERANCE = {torch.bfloat16: 2.0**-7.4, torch.float32: 2.0**-16, torch.float64: 2.0**-44}

VOTE_ROWS = 128  # so many rows share one entry of FLATNESS


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Census(IntEnum):
    """What the host has to know about a call's inputs: a vector of int64."""

    SKIPS = 0  # 1 if enough tokens are ignored or masked to leave them out of a GEMM
    COUNT = 1  # of the tokens that are not ignored
    MASKED = 2  # how many of those are expected to get no gradient
    ANY_BAD = 3
    LARGE_OFFSET = 4  # 1 if W's rows share a part far larger than their differences
    DIGEST = 5  # of the labels, and of which are ignored or masked, for ranks to compare
    OVERWRITTEN = 6  # 0 from the kernel: see `_inputs/stamp.py`


class Wanted(NamedTuple):
    """The optional results of a softmax."""

    entropy: bool = False
    argmax: bool = False
    shard_max: bool = False  # needs `argmax`
    loss: bool = False  # in place of `log_prob`
    below_top: bool = False  # the `Summary` row of that name
    exact_cap: bool = False  # the softcap's long formula, by which `divergence` caps stored logits
    label_smoothing: float = 0.0  # of `loss`
    z_loss: float = 0.0  # likewise

    @property
    def total(self) -> bool:
        """Whether the sum of the logits is needed."""
        return self.label_smoothing > 0


def keeps_logits(slab: torch.dtype, softcap: float | None, wanted: Wanted) -> bool:
    """Whether forward keeps the capped logits in place of E.

    fp16 lacks the range for E. The entropy's gradient needs the logits under a softcap, and E times
    the slope doesn't give them back.
    """
    return slab == torch.float16 or (wanted.entropy and softcap is not None)


class Results(NamedTuple):
    """What a term computes for each token, or the upstream gradients of that."""

    loss: Tensor | None = None
    log_prob: Tensor | None = None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    shard_max: Tensor | None = None  # this rank's largest logit
    shard_argmax: Tensor | None = None  # and its column
    listed: Tensor | None = None  # [N, K] logits or log-probabilities
    top_ids: Tensor | None = None
    divergence: Tensor | None = None
    label_loss: Tensor | None = None

    def pick(self, rows: slice | Tensor) -> "Results":
        return Results(*(None if x is None else x[rows] for x in self))

    @staticmethod
    def joined(pieces: "Sequence[Results]") -> "Results":
        fields = zip(*pieces, strict=True)
        return Results(*(None if xs[0] is None else torch.cat(xs) for xs in fields))


class Summary(IntEnum):
    """One rank's softmax statistics, in fp64. "The rest" is every column but the label's."""

    REST = 0  # logsumexp of the rest
    LABEL = 1  # the label's logit, or -inf where another rank has it
    TOP = 2  # the largest logit of the rest
    GAP = 3  # the mean of TOP - z under the softmax of the rest
    ARGMAX = 4  # the lowest id whose logit is TOP
    TOTAL = 5  # the sum of all logits
    BASE = 6  # the row's exponentials are E = exp(z - BASE)
    RESIDUAL = 7  # what rounding added to the sum of the kept E
    BELOW_TOP = 8  # logsumexp of the rest's logits under TOP. A table has this row only if wanted


class Softmax(IntEnum):
    """The same over all ranks, in fp64. TOP and GAP now include the label."""

    LOGSUMEXP = 0
    REST = 1
    LABEL = 2
    TOP = 3
    GAP = 4


class Coefficient(IntEnum):
    """A row's gradient is SCALE * G, where G is SLOT at the label and elsewhere

    softcap's slope * (E * (LINEAR + LOG * (log2(E) - TOP)) + CONSTANT).
    """

    SCALE = 0
    SLOT = 1
    LINEAR = 2
    LOG = 3
    CONSTANT = 4
    TOP = 5
    BASE = 6  # in the form that the back end subtracts it
    RESIDUAL = 7  # of a kept slab, once its slots are filled
    TO_LOG2 = 8  # Triton's E is 2 ** (capped logit * TO_LOG2 - BASE)
    # Not a row's own: the first entries hold the votes of VOTE_ROWS rows each. If those sum to over
    # 0, a 16-bit E is too coarse for the entropy's gradient.
    FLATNESS = 9
    SUM = 10  # of this rank's G without its slot, CONSTANT and the slope, from forward's statistics
    SUM_BELOW_TOP = 11  # the same without the row's top, if the `Summary` has BELOW_TOP


class Match(IntEnum):
    """What a divergence needs to know of a whole row, and its gradient's weights. In fp64."""

    STUDENT_LOGSUMEXP = 0
    TEACHER_LOGSUMEXP = 1
    CENTRE = 2  # the student's mean of `divergences.derivative`, which centres the gradient
    DIVERGENCE_WEIGHT = 3
    LABEL_WEIGHT = 4
    LABEL_MISS = 5  # 1 - p at the label, formed without cancellation
    LABEL_LOSS = 6
    FACTOR = 7  # of the row's divergence: 1, a teacher's sum of probabilities, or 0 for none
