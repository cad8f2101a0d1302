"""The two descriptions of logits that users build, and the checks of their options."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent._inputs.arguments import (
    FLOATS,
    REALS,
    check_broadcasts,
    check_fits_fp32,
    check_integer,
    check_no_gradient,
    check_number,
    check_switch,
    check_tensor,
    once_for_each_value,
)
from megatron_xent._inputs.shard import Shard
from megatron_xent._torch_private import is_any_autocast_enabled

DEFAULT_BUDGET = 4 << 30
FEWEST_SAMPLES = 16


class Origin(NamedTuple):
    """What `LinearLogits` keep of the `LazyLogits` that they were described from."""

    shape: tuple[int, ...]  # of the tokens. Under sequence parallelism, `hidden` can't show it
    autocast: torch.dtype | None
    masked: Tensor | None  # True where the model's loss mask says that no gradient will arrive


class _LikeATensor:
    """What code that is written for real logits asks of them."""

    @property
    def shape(self: Any) -> torch.Size:
        """The labels' shape and this rank's V, padding included."""
        return torch.Size((*token_shape(self), shard_width(self)))

    @property
    def device(self: Any) -> torch.device:
        return per_token_input(self).device

    @property
    def dtype(self: Any) -> torch.dtype:
        """That of `hidden` or `values`, whatever autocast does."""
        return per_token_input(self).dtype


@dataclass(frozen=True, eq=False)
class LinearLogits(_LikeATensor):
    """softcap * tanh((hidden @ weight.T + bias) / softcap) / temperature, as a description.

    One that is made under `no_grad` or `inference_mode` never gives a gradient.

    Attributes:
        hidden: [..., H]. With `sequence_parallel`, this rank's slice of dimension 0.
        weight: [V, H], this rank's rows. Rank r of `group` owns the ids from r * V.
        bias: [V].
        temperature: A positive number, or a tensor that is 0-dim or has as many dimensions as
            the labels and broadcasts to them. An ignored token's may be anything.
        vocab_size: The real, global size. Later ids get no probability and a gradient of 0.
        group: The tensor-parallel group. None means no tensor parallelism.
        reduce_hidden_grad: False leaves the sum of `hidden`'s gradient over ranks to the caller.
        accumulate_into_main_grad: Add the weight's gradient into `weight.main_grad`.
        memory_budget: Bytes that a call may allocate for all that grows with V.
        fp8_backward: Permit FP8 in the two backward GEMMs, where that is faster. No result of
            forward changes.
        backward_samples: Give backward each token's large entries and an unbiased sample of the
            others, so many in all, in place of its two GEMMs. At least 16; 128 suits most uses.
            No result of forward changes.
    """

    hidden: Tensor
    weight: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    temperature: float | Tensor = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    group: ProcessGroup | None = None
    sequence_parallel: bool = False
    reduce_hidden_grad: bool = True
    accumulate_into_main_grad: bool = False
    memory_budget: int = DEFAULT_BUDGET
    fp8_backward: bool = False
    backward_samples: int | None = None
    _stamp: Tensor | None = field(default=None, repr=False)  # from model_logits; see stamp.py
    _stamped: dict[str, Any] | None = field(default=None, repr=False)  # those not replaced since
    _origin: Origin | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        hidden, weight = self.hidden, self.weight
        check_tensor("hidden", hidden, FLOATS)
        check_tensor("weight", weight, FLOATS)
        if weight.device != hidden.device:
            raise ValueError(f"weight is on device {weight.device}, but hidden on {hidden.device}")
        shape = weight.shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"weight has shape {tuple(shape)}, expected a non-empty [V, H]")
        if not hidden.dim() or hidden.shape[-1] != shape[1]:
            raise ValueError(
                f"hidden has shape {tuple(hidden.shape)}, but weight of shape "
                f"{tuple(shape)} needs [..., {shape[1]}]"
            )
        if self.bias is not None:
            check_tensor("bias", self.bias, FLOATS, shape=shape[:1], device=hidden.device)
        if self.sequence_parallel and hidden.dim() < 2:
            raise ValueError(
                f"sequence_parallel=True needs a sequence dimension, but hidden has shape "
                f"{tuple(hidden.shape)}"
            )
        if self.sequence_parallel and not self.reduce_hidden_grad:
            raise ValueError(
                "reduce_hidden_grad=False can't be used with sequence_parallel=True: "
                "a slice of the sequence has no room for this rank's part of every token's gradient"
            )
        check_schedule_options(self.memory_budget, self.fp8_backward, self.backward_samples)
        _check_shared_options(self)
        if self._stamped or not torch.is_grad_enabled():
            self._detach_and_note_replacements()

    def _detach_and_note_replacements(self) -> None:
        operands = operands_of(self)
        # As for real logits: an old policy that is scored outside `no_grad` must not train.
        if not torch.is_grad_enabled():
            for name, operand in operands.items():
                if operand is not None and operand.requires_grad:
                    object.__setattr__(self, name, operand.detach())
        if self._stamped:
            # A graph passes True for each, since it has compared them while it was traced.
            own = [name for name, it in self._stamped.items() if it is True or it is operands[name]]
            object.__setattr__(self, "_stamped", {name: getattr(self, name) for name in own})


@dataclass(frozen=True, eq=False)
class DenseLogits(_LikeATensor):
    """softcap * tanh(values / softcap) / temperature, for callers who already hold logits.

    `values` is [..., V], this rank's columns. The options are those of `LinearLogits`.
    """

    values: Tensor
    _: KW_ONLY
    temperature: float | Tensor = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    group: ProcessGroup | None = None

    def __post_init__(self) -> None:
        check_tensor("values", self.values, FLOATS)
        if self.values.dim() == 0 or self.values.shape[-1] == 0:
            shape = tuple(self.values.shape)
            raise ValueError(f"values has shape {shape}, expected [..., V] with V of at least 1")
        _check_shared_options(self)


Logits = LinearLogits | DenseLogits
LOGITS = (LinearLogits, DenseLogits)  # before 2.11, torch.compile can't test against a union


def check_logits(name: str, logits: object) -> Logits:
    """Lazy logits have been described by now."""
    if not isinstance(logits, LOGITS):
        raise TypeError(f"{name} must be LinearLogits or DenseLogits, got {type(logits).__name__}")
    return logits


def per_token_input(logits: Logits) -> Tensor:
    return logits.hidden if isinstance(logits, LinearLogits) else logits.values


def operands_of(logits: LinearLogits) -> dict[str, Tensor | None]:
    return {"hidden": logits.hidden, "weight": logits.weight, "bias": logits.bias}


def shard_width(logits: Logits) -> int:
    return logits.weight.shape[0] if isinstance(logits, LinearLogits) else logits.values.shape[-1]


def shard_of(logits: Logits) -> Shard:
    return Shard.of(logits.group, shard_width(logits), logits.vocab_size)


def budget_of(logits: object) -> int:
    return int(logits.memory_budget) if isinstance(logits, LinearLogits) else DEFAULT_BUDGET


def autocast_of(logits: LinearLogits) -> torch.dtype | None:
    """The dtype that autocast gives the product, if it does."""
    if logits._origin is not None:
        return logits._origin.autocast
    if not is_any_autocast_enabled():
        return None
    device, dtypes = logits.hidden.device.type, (logits.hidden.dtype, logits.weight.dtype)
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and torch.float64 not in dtypes
    return torch.get_autocast_dtype(device) if is_cast else None


def permits_fp8(logits: Logits) -> bool:
    return isinstance(logits, LinearLogits) and logits.fp8_backward


def samples_of(logits: Logits) -> int:
    """0 for an exact backward."""
    return int(logits.backward_samples or 0) if isinstance(logits, LinearLogits) else 0


def token_shape(logits: Logits) -> tuple[int, ...]:
    """The shape of the labels and of every per-token result."""
    if not isinstance(logits, LinearLogits):
        return tuple(logits.values.shape[:-1])
    if logits._origin is not None:
        return logits._origin.shape
    shape = tuple(logits.hidden.shape)[:-1]
    if logits.sequence_parallel and logits.group is not None:
        return (shape[0] * logits.group.size(), *shape[1:])
    return shape


@once_for_each_value
def check_schedule_options(
    memory_budget: int,
    fp8_backward: bool,
    backward_samples: int | None,
) -> None:
    check_number("memory_budget", memory_budget, 0, strict=True)
    check_switch("fp8_backward", fp8_backward)
    if backward_samples is None:
        return
    check_integer("backward_samples", backward_samples)
    check_number("backward_samples", backward_samples, FEWEST_SAMPLES)
    if fp8_backward:
        raise ValueError(
            f"backward_samples={backward_samples} can't be used with fp8_backward=True: "
            "a sampled backward has no GEMM to run in FP8"
        )


@once_for_each_value
def check_formula(
    softcap: float | None,
    vocab_size: int | None,
    in_fp32: bool,
    temperature: float = 1.0,
) -> None:
    divisors = {"temperature": temperature} | ({} if softcap is None else {"softcap": softcap})
    for name, divisor in divisors.items():
        check_number(name, divisor, 0, strict=True)
        if in_fp32:
            check_fits_fp32(name, divisor, divides=True)
    if vocab_size is not None:
        check_integer("vocab_size", vocab_size)
        check_number("vocab_size", vocab_size, 1)


def _check_shared_options(logits: Logits) -> None:
    if logits.group is not None and not isinstance(logits.group, ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup of this rank or None, got {logits.group!r}")
    in_fp32 = per_token_input(logits).dtype != torch.float64
    temperature = logits.temperature
    if isinstance(temperature, Tensor):
        check_tensor("temperature", temperature, REALS)
        check_no_gradient("temperature", temperature)
        if temperature.dim():
            check_tensor("temperature", temperature, REALS, device=logits.device)
            check_broadcasts("temperature", temperature, token_shape(logits))
        temperature = 1.0
    check_formula(logits.softcap, logits.vocab_size, in_fp32, temperature)
    if logits.vocab_size is not None:
        ranks = 1 if logits.group is None else logits.group.size()
        check_number("vocab_size", logits.vocab_size, 1, ranks * shard_width(logits))
