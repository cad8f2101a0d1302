"""What a user can ask of the head, checked once, before any model is changed."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from megatron_xent._call.arguments import check_fits_fp32, check_integer, check_number, check_switch
from megatron_xent._call.logits import DEFAULT_BUDGET


@dataclasses.dataclass(frozen=True)
class HeadOptions:
    """The keyword options of `patch_model` and `FusedOutputLayer`."""

    memory_budget: int = DEFAULT_BUDGET
    softcap: float | None = None
    vocab_size: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    skip_masked_tokens: bool = True
    strict: bool = False
    fp8_backward: bool = False

    def __post_init__(self) -> None:
        check_number("memory_budget", self.memory_budget, 0, strict=True)
        check_number("label_smoothing", self.label_smoothing, 0, 1)
        check_number("z_loss", self.z_loss, 0)
        check_fits_fp32("z_loss", self.z_loss)
        if self.softcap is not None:
            check_number("softcap", self.softcap, 0, strict=True)
            check_fits_fp32("softcap", self.softcap, divides=True)
        if self.vocab_size is not None:
            check_integer("vocab_size", self.vocab_size)
            check_number("vocab_size", self.vocab_size, 1)
        for name in ("skip_masked_tokens", "strict", "fp8_backward"):
            check_switch(name, getattr(self, name))

    def check_vocabulary(self, padded_size: int) -> None:
        if self.vocab_size is not None and self.vocab_size > padded_size:
            raise ValueError(
                f"vocab_size={self.vocab_size} exceeds the output layer's {padded_size} rows"
            )

    @property
    def changes_logits(self) -> bool:
        return self.softcap is not None or self.vocab_size is not None

    @property
    def of_the_loss(self) -> dict[str, object]:
        """Those that a token's loss depends on, besides `vocab_size`."""
        names = "softcap", "label_smoothing", "z_loss"
        return {name: float(getattr(self, name) or 0) for name in names}

    def forecast(self, loss_mask: Tensor | None) -> Tensor | None:
        """The mask, if it says where no gradient will arrive, and that would save work."""
        return loss_mask if self.skip_masked_tokens and torch.is_grad_enabled() else None

    def loss_terms(self, training: bool) -> dict[str, Any]:
        """The regularisers in use. Evaluation has none, so that it reports a true perplexity."""
        terms = {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        return {name: value for name, value in terms.items() if value and training}
