"""What a user can ask of the head, and how the options that shape logits apply to real ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_xent import LazyLogits
from megatron_xent._inputs.arguments import check_switch
from megatron_xent._inputs.logits import DEFAULT_BUDGET, check_formula, check_schedule_options
from megatron_xent._inputs.shard import Shard
from megatron_xent._lazy.values import mask_padding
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
    backward_samples: int | None = None

    def __post_init__(self) -> None:
        check_schedule_options(self.memory_budget, self.fp8_backward, self.backward_samples)
        check_formula(self.softcap, self.vocab_size, in_fp32=True)
        check_terms(self.label_smoothing, self.z_loss, True)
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

    @property
    def changes_backward(self) -> bool:
        return self.fp8_backward or self.backward_samples is not None

    def loss_terms(self, training: bool) -> dict[str, Any]:
        """The regularisers in use. Evaluation has none, so that it reports a true perplexity."""
        terms = {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        return {name: value for name, value in terms.items() if value and training}

    def forecast(self, loss_mask: Tensor | None) -> Tensor | None:
        """The mask, if it says where no gradient will arrive, and that would save work.

        A sampled backward takes no forecast: a masked token that did get a gradient would have an
        exact one, and so `skip_masked_tokens` would change a result.
        """
        skips = self.skip_masked_tokens and self.backward_samples is None
        return loss_mask if skips and torch.is_grad_enabled() else None


def cap_and_mask(logits: Tensor, options: HeadOptions, group: Any) -> Tensor:
    """`group` splits the logits. Lazy ones were given `vocab_size` when they were made."""
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.vocab_size is None or isinstance(logits, LazyLogits):
        return logits
    return mask_padding_of(logits, options.vocab_size, group)


def mask_padding_of(logits: Tensor, vocab_size: int, group: Any) -> Tensor:
    return mask_padding(logits, Shard.of(group, logits.shape[-1], vocab_size))


class SecondCapGuard(TorchFunctionMode):
    """Refuses the option `softcap` on a model that takes a tanh of its logits, real or lazy."""

    def __init__(self, is_lm_head: Callable[[int], bool], suspects: Callable[[], str]) -> None:
        super().__init__()
        self._is_lm_head, self._suspects, self._is_on = is_lm_head, suspects, False

    def start(self) -> None:
        if not self._is_on:
            self._is_on = True
            self.__enter__()

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self.__exit__(None, None, None)

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_):
            shape = (args[0] if args else kwargs["input"]).shape
            if len(shape) > 1 and self._is_lm_head(shape[-1]):
                raise ValueError(
                    f"megatron_xent: {self._suspects()} already caps the logits, and softcap "
                    "(--fused-lm-head-softcap) would cap them twice. Leave the option out."
                )
        return function(*args, **kwargs)


def first_of(output: Any) -> Any:
    """Layers return (logits, bias), and some models (logits, loss mask)."""
    return output[0] if isinstance(output, tuple) else output


def with_first(output: Any, first: Tensor) -> Any:
    return (first, *output[1:]) if isinstance(output, tuple) else first
