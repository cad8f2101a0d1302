"""What both back ends know of listed ids: a caller's, and a teacher's top k."""

import math
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from megatron_xent.kernels.tables import Softmax

LEAST_REST = 1e-6  # rounded log-probabilities often sum to 1 or more
LARGEST_LOG_PROB = 1e-3  # rounding may lift a certain token's above 0; logits are far above
BF16_ROUNDING = 2**-8  # two copies of a log-probability may differ by so much of it
LARGEST_SUM = 1.05  # rounding the logs lifts the sum by at most the entropy times BF16_ROUNDING
MOST_ON_PADDING = 1e-3  # a teacher's padding rows get next to nothing; another tokenizer's do not

# Where the teacher lists all of its probability and the student has masked every other id, as in
# constrained decoding, the teacher's rest is empty and not raised. Masks are -1e4 or less.
EMPTY_REST, MASKED_REST = math.log(2 * LEAST_REST), -5000.0

# Stands for a logit of -inf in the gradient from a top-k teacher. Anything lower gets none.
NO_MASS = -1e30

# A token is confident if its top id leaves less than this to the others. From here on, an fp32 sum
# that holds the top says less about the others than bf16 would.
CONFIDENT = 2.0**-10


class Fault(IntEnum):
    """What can be wrong with an entry of a teacher's top k, in the order of complaint."""

    NOT_A_LOG = 0
    OUT_OF_RANGE = 1
    CONTRADICTS = 2  # a second copy that is no mere copy


class Faults(NamedTuple):
    entries: Tensor  # int8 in the list's shape, with a bit for each kind of fault
    flags: Tensor  # int64, for each kind: 1 if any entry has it

    def where(self, kind: int) -> Tensor:
        return self.entries & (1 << kind) != 0


class TopKRows(NamedTuple):
    """A teacher's top K as K + 1 buckets. The last is the rest of the vocabulary."""

    ids: Tensor  # [N, K + 1]: distinct real ids, or -1. Last is the label, unless it is listed
    buckets: Tensor  # [N, K + 1] normalised log-probabilities in fp64
    labels: Tensor
    rest_labels: Tensor  # for the softmax over all other ids: NO_LABEL, IGNORED or BAD

    def pick(self, rows: slice | Tensor) -> "TopKRows":
        return TopKRows(*(field[rows] for field in self))


class TopKLogits(NamedTuple):
    """The student's side of `TopKRows`."""

    raw: Tensor  # [N, K + 1], at their ids
    softmax: Tensor  # the `Softmax` table of all other ids
    scale: Tensor
    softcap: float | None
    weight: Tensor | None  # None for dense logits. Its dtype decides how the softcap rounds


class TopKGradient(NamedTuple):
    """Of `TopKLogits`, in fp64."""

    raw: Tensor
    largest: Tensor  # [N]: the largest magnitude in each row of `raw`, with inf for NaN
    rest: Tensor  # [N]: of the other ids' logsumexp


class Listed(NamedTuple):
    """What backward needs to know of [N, K] log-probabilities. Floats are fp64."""

    ids: Tensor  # -1 for none, as in every ignored token
    logits: Tensor
    top_id: Tensor  # [N, 1]: the token's likeliest
    top_log_prob: Tensor  # [N, 1]

    def log_probs(self, softmax: Tensor) -> Tensor:
        top, logsumexp = softmax[Softmax.TOP, :, None], softmax[Softmax.LOGSUMEXP, :, None]
        return self.top_log_prob.where(self.logits == top, self.logits - logsumexp)


class Merged(NamedTuple):
    """A softmax over all ranks: what `combine` was given, and what it gave."""

    summaries: Tensor
    labels: Tensor
    softmax: Tensor
    log_prob: Tensor
    argmax: Tensor
