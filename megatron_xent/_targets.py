"""Records that say what logits are compared with, or restricted to.

Users' pickles name this module, so it must keep its path.
"""

from dataclasses import dataclass

from torch import Tensor

from megatron_xent._inputs.arguments import FLOATS, INTEGERS, check_tensor


@dataclass(frozen=True, eq=False)
class Support:
    """One list of global ids per token: token i has `ids[offsets[i]:offsets[i + 1]]`.

    Tokens count in the order of `labels.flatten()`. An empty list means no restriction.
    With `include_label`, every other list also holds its token's label.
    """

    ids: Tensor
    offsets: Tensor
    include_label: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.include_label, bool):
            raise TypeError(f"include_label must be True or False, got {self.include_label!r}")
        for name, value in (("Support.ids", self.ids), ("Support.offsets", self.offsets)):
            check_tensor(name, value, INTEGERS)
            if value.dim() != 1:
                raise ValueError(f"{name} has shape {tuple(value.shape)}, expected one dimension")


@dataclass(frozen=True, eq=False)
class TopK:
    """A model's [..., K] global ids and their log-probabilities.

    In a teacher, an id of -1 is padding, and so is a log-probability of -104 or less.
    """

    ids: Tensor
    log_probs: Tensor

    def __post_init__(self) -> None:
        check_tensor("TopK.ids", self.ids, INTEGERS)
        if self.ids.dim() == 0:
            raise ValueError("TopK.ids has shape (), expected [..., K]")
        check_tensor("TopK.log_probs", self.log_probs, FLOATS, shape=self.ids.shape)


@dataclass(frozen=True, eq=False)
class Probabilities:
    """A teacher's [..., V] probabilities, sharded like the student's logits."""

    values: Tensor

    def __post_init__(self) -> None:
        check_tensor("Probabilities.values", self.values, FLOATS)
        if self.values.dim() == 0:
            raise ValueError("Probabilities.values has shape (), expected [..., V]")
