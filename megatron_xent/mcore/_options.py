"""What a user can ask of the head, checked once, before any model is changed."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any

from megatron_xent import LinearLogits


@dataclasses.dataclass(frozen=True)
class HeadOptions:
    """The keyword options of `patch_model` and `FusedOutputLayer`."""

    memory_budget: int = LinearLogits.memory_budget
    softcap: float | None = None
    vocab_size: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        if not _is_positive(self.memory_budget, Integral):
            self._refuse("memory_budget", "a positive number of bytes")
        if self.softcap is not None and not _is_positive(self.softcap, Real):
            self._refuse("softcap", "a positive number or None")
        if self.vocab_size is not None and not _is_positive(self.vocab_size, Integral):
            self._refuse("vocab_size", "a positive integer or None")
        smoothing = self.label_smoothing
        if smoothing != 0 and not (_is_positive(smoothing, Real) and smoothing <= 1):
            self._refuse("label_smoothing", "between 0 and 1")
        if self.z_loss != 0 and not _is_positive(self.z_loss, Real):
            self._refuse("z_loss", "0 or a positive number")

    def _refuse(self, name: str, expected: str) -> None:
        raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")

    def check_vocabulary(self, padded_size: int) -> None:
        if self.vocab_size is not None and self.vocab_size > padded_size:
            raise ValueError(
                f"vocab_size={self.vocab_size} exceeds the output layer's {padded_size} rows"
            )

    @property
    def changes_logits(self) -> bool:
        return self.softcap is not None or self.vocab_size is not None

    def loss_terms(self, training: bool) -> dict[str, Any]:
        """The regularisers in use. Evaluation has none, so that it reports a true perplexity."""
        terms = {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        return {name: value for name, value in terms.items() if value and training}


def _is_positive(value: Any, kind: type) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and 0 < value < math.inf
