"""What a user can ask of the head, checked once, before any model is changed."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from megatron_xent._call.arguments import check_switch
from megatron_xent._call.logits import DEFAULT_BUDGET, check_formula, check_schedule_options
from megatron_xent._losses.cross_entropy import check_terms


@dataclasses.dataclass(frozen=True)
class HeadOptions:
    """The keyword options that `patch_model` and `FusedOutputLayer` share."""

    memory_budget: int = DEFAULT_BUDGET
    softcap: float | None = None
    vocab_size: int | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    skip_masked_tokens: bool = True
    strict: bool = False
    fp8_backward: bool = False

    def __post_init__(self) -> None:
        check_schedule_options(self.memory_budget, self.fp8_backward)
        check_formula(self.softcap, self.vocab_size, in_fp32=True)
        check_terms(self.label_smoothing, self.z_loss, in_fp32=True)
        check_switch("skip_masked_tokens", self.skip_masked_tokens)
        check_switch("strict", self.strict)

    def check_vocabulary(self, padded_size: int) -> None:
        if self.vocab_size is not None and self.vocab_size > padded_size:
            raise ValueError(
                f"vocab_size={self.vocab_size} exceeds the output layer's {padded_size} rows"
            )

    @functools.cached_property
    def changes_logits(self) -> bool:
        return self.softcap is not None or self.vocab_size is not None

    @functools.cached_property
    def has_terms(self) -> bool:
        return bool(self.label_smoothing or self.z_loss)

    def loss_terms(self, training: bool) -> dict[str, Any]:
        """The regularisers in use. Evaluation has none, so that it reports a true perplexity."""
        terms = {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        return {name: value for name, value in terms.items() if value and training}

    def forecast(self, loss_mask: Tensor | None) -> Tensor | None:
        """The mask, if it says where no gradient will arrive, and that would save work."""
        return loss_mask if self.skip_masked_tokens and torch.is_grad_enabled() else None
