"""Drop-ins for Fast-LLM's loss functions, under their names in 0.4 and in 0.3.

Each returns the loss and the gradient of this rank's logits. The mean is over all rows, masked ones
included, and negative labels are masked. The scale multiplies both models' logits, the temperature
divides the teacher's, and `grad_output` scales only the gradient: None asks for none.

`target_format` is "labels", "logits" or "probabilities", and `entropy_loss_type` "cross_entropy",
"forward_kl" or "reverse_kl": strings, or Fast-LLM's enums. A masked row may have any label. Neither
the scale nor the temperature touches probabilities. The KLs renormalise them, where Fast-LLM
assumes that each row sums to 1. `group` is a `ProcessGroup`, or the bare NCCL or gloo back end that
Fast-LLM makes.

Fast-LLM's loss layers call `triton_entropy_loss_forward_backward`. Assign it to that name in both
`fast_llm.layers.language_model.loss.entropy_loss` and `fast_llm.functional.triton.entropy_loss`. It
then runs for label and distillation losses with Triton on, and for a monolithic loss that distils.
"""

import math
from enum import Enum

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend
from torch.distributed import HashStore, ProcessGroup

from megatron_xent import DenseLogits, Probabilities, cross_entropy, distillation_loss, token_stats
from megatron_xent._inputs.arguments import FLOATS, check_choice, check_number, check_tensor
from megatron_xent._inputs.tokens import MASK_DTYPES
from megatron_xent.compat._labels import is_beyond

__all__ = [
    "cross_entropy_forward_backward",
    "reverse_kl_forward_backward",
    "torch_entropy_loss_forward_backward",
    "triton_entropy_loss_forward_backward",
]

Group = ProcessGroup | Backend | None

_KINDS = ("cross_entropy", "forward_kl", "reverse_kl")
_DISTRIBUTIONS = ("logits", "probabilities")
_FORMATS = ("labels", *_DISTRIBUTIONS)
_IGNORED = -1
_LOG_OFF_LABEL = math.log(1e-10)  # Fast-LLM adds 1e-10 to a one-hot target before its log


def triton_entropy_loss_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_logits: Tensor | None = None,
    grad_output: float | None = None,
    group: Group = None,
    logits_scale_factor: float = 1.0,
    temperature: float = 1.0,
    target_format: str | Enum = "labels",
    entropy_loss_type: str | Enum = "cross_entropy",
    z: tuple[float | None] | None = None,
    block_size: int | None = None,
    num_warps: int | None = None,
    divisor: float | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """(loss, z-loss, gradient). `block_size` and `num_warps` change nothing.

    The reverse KL takes no labels. `z` and `grad_logits` each take further passes, and briefly hold
    another tensor of the logits' size.

    Args:
        loss_mask: Drops the rows where it is 0, and weights none. With labels, it drops only
            those of them whose label is beyond the vocabulary.
        grad_logits: The gradient is added into it, and it is returned.
        z: Holds the `grad_output` of the z-loss, which is the mean of logsumexp ** 2 over the same
            rows. None asks for no z-loss.
        divisor: Divides the sums, in place of the number of rows.
    """
    kind = _choice("entropy_loss_type", entropy_loss_type, _KINDS)
    formats = _DISTRIBUTIONS if kind == "reverse_kl" else _FORMATS
    form = _choice("target_format", target_format, formats)
    check_number("temperature", temperature, 0, strict=True)
    if divisor is not None:
        check_number("divisor", divisor, 0, strict=True)
    if z is not None and not (isinstance(z, (tuple, list)) and len(z) == 1):
        raise TypeError(f"z must be None or a tuple of the z-loss's grad_output, got {z!r}")
    if grad_logits is not None:
        check_tensor("grad_logits", grad_logits, FLOATS, shape=logits.shape, device=logits.device)
    counted = None if loss_mask is None else loss_mask.to(torch.bool)
    if form == "labels" and counted is not None:
        columns = logits.shape[-1] * (1 if group is None else group.size())
        is_dropped = is_beyond(target, columns) & ~counted.reshape_as(target)
        target, counted = target.long().masked_fill(is_dropped, _IGNORED), None
    loss, z_loss, gradient = _forward_backward(
        kind, form, logits, target, counted, grad_output, group, logits_scale_factor, temperature,
        z, divisor,
    )  # fmt: skip
    if grad_logits is None:
        return loss, z_loss, gradient
    return loss, z_loss, grad_logits if gradient is None else grad_logits.add_(gradient)


def torch_entropy_loss_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    logits_scale_factor: float,
    target_format: str | Enum,
    entropy_loss_type: str | Enum,
    group: Group = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """(loss, gradient). `loss_mask` weights the rows.

    The reverse KL with labels adds 1e-10 to the one-hot target, as Fast-LLM does.
    """
    kind = _choice("entropy_loss_type", entropy_loss_type, _KINDS)
    form = _choice("target_format", target_format, _FORMATS)
    check_number("temperature", temperature, 0, strict=True)
    loss, _, gradient = _forward_backward(
        kind, form, logits, target, loss_mask, grad_output, group, logits_scale_factor, temperature
    )
    return loss, gradient


def cross_entropy_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    group: Group = None,
    implementation: object = None,
    logits_scale_factor: float = 1.0,
    teacher_softmax_temperature: float = 1.0,
    target_format: str | Enum = "labels",
) -> tuple[Tensor, Tensor | None]:
    """Cross-entropy with labels or a teacher. `implementation` changes nothing."""
    check_number("teacher_softmax_temperature", teacher_softmax_temperature, 0, strict=True)
    return torch_entropy_loss_forward_backward(
        logits, target, loss_mask, grad_output, logits_scale_factor, target_format,
        "cross_entropy", group, teacher_softmax_temperature,
    )  # fmt: skip


def reverse_kl_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    group: Group = None,
    logits_scale_factor: float = 1.0,
    teacher_softmax_temperature: float = 1.0,
    target_format: str | Enum = "logits",
    sequence_parallel_logits: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """KL(student || teacher). `sequence_parallel_logits` changes nothing: rows are independent."""
    form = _choice("target_format", target_format, _DISTRIBUTIONS)
    check_number("teacher_softmax_temperature", teacher_softmax_temperature, 0, strict=True)
    return torch_entropy_loss_forward_backward(
        logits, target, loss_mask, grad_output, logits_scale_factor, form,
        "reverse_kl", group, teacher_softmax_temperature,
    )  # fmt: skip


def _choice(name: str, value: str | Enum, choices: tuple[str, ...]) -> str:
    text: str = value.value if isinstance(value, Enum) else value
    check_choice(name, text, choices)
    return text


@torch.enable_grad()  # Fast-LLM calls these from inside an autograd function
def _forward_backward(
    kind: str,
    form: str,
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    group: Group,
    scale: float,
    temperature: float,
    z: tuple[float | None] | None = None,
    divisor: float | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, the z-loss if `z` is given, and the gradient if either has a `grad_output`."""
    check_number("logits_scale_factor", scale, 0, strict=True)
    group = _as_process_group(group, logits.device)
    divisor = divisor or max(logits.shape[:-1].numel(), 1)

    leaf = logits.detach()
    z_grad_output = None if z is None else z[0]
    leaf.requires_grad_(grad_output is not None or z_grad_output is not None)
    student = DenseLogits(leaf, temperature=1 / scale, group=group)
    if form == "labels":
        labels = target.masked_fill(target < 0, _IGNORED) if target.is_signed() else target
        total = _sum_against_labels(kind, student, labels, loss_mask)
    else:
        teacher = (
            DenseLogits(target, temperature=temperature / scale, group=group)
            if form == "logits"
            else Probabilities(target)
        )
        total = distillation_loss(
            student, teacher, kind=kind, loss_mask=loss_mask, reduction="sum"
        ).loss

    loss, z_loss = total / divisor, None
    scaled = [] if grad_output is None else [loss * grad_output]
    if z is not None:
        counted = target.long() >= 0 if form == "labels" else loss_mask
        z_loss = _sum_of_squared_logsumexp(student, counted) / divisor
        scaled += [] if z_grad_output is None else [z_loss * z_grad_output]
    gradient = torch.autograd.grad(scaled, leaf)[0] if scaled else None
    return loss.detach(), None if z_loss is None else z_loss.detach(), gradient


def _sum_against_labels(
    kind: str, student: DenseLogits, labels: Tensor, loss_mask: Tensor | None
) -> Tensor:
    if kind != "reverse_kl":  # a one-hot target has no entropy, so its forward KL is this too
        return cross_entropy(
            student, labels, loss_mask=loss_mask, ignore_index=_IGNORED, reduction="sum"
        )
    if loss_mask is not None:
        check_tensor("loss_mask", loss_mask, MASK_DTYPES, shape=labels.shape, device=labels.device)
        labels = labels.long().masked_fill(loss_mask == 0, _IGNORED)
    stats = token_stats(student, labels, ignore_index=_IGNORED, entropy=True)
    assert stats.log_prob is not None and stats.entropy is not None
    losses = stats.log_prob.expm1() * _LOG_OFF_LABEL - stats.entropy
    return (losses if loss_mask is None else losses * loss_mask).sum()


def _sum_of_squared_logsumexp(student: DenseLogits, counted: Tensor | None) -> Tensor:
    labels = student.values.new_zeros(student.values.shape[:-1], dtype=torch.int64)
    if counted is not None:
        labels.masked_fill_(~counted, _IGNORED)
    logsumexp = token_stats(student, labels, ignore_index=_IGNORED).logsumexp
    assert logsumexp is not None
    return logsumexp.square().sum()


def _as_process_group(group: Group, device: torch.device) -> ProcessGroup | None:
    """Fast-LLM's groups are bare NCCL or gloo back ends, which are not `ProcessGroup`s."""
    if not isinstance(group, Backend):
        return group
    wrapper = ProcessGroup(HashStore(), group.rank(), group.size())
    wrapper._register_backend(device, ProcessGroup.BackendType.CUSTOM, group)
    return wrapper
