"""Drop-ins for Fast-LLM's loss functions.

Each returns the loss, and the gradient of this rank's logits or None if `grad_output` is None.
The mean is over all rows, masked ones included, and negative labels are masked. The scale
multiplies both models' logits, the temperature divides the teacher's, and `grad_output` scales
only the gradient.
"""

from enum import Enum

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent import DenseLogits, Probabilities, cross_entropy, distillation_loss
from megatron_xent._call.arguments import check_choice, check_number

__all__ = ["cross_entropy_forward_backward", "reverse_kl_forward_backward"]

_FORMATS = {
    "cross_entropy": ("labels", "logits", "probabilities"),
    "reverse_kl": ("logits", "probabilities"),
}


def cross_entropy_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    group: ProcessGroup | None = None,
    implementation: object = None,
    logits_scale_factor: float = 1.0,
    teacher_softmax_temperature: float = 1.0,
    target_format: str | Enum = "labels",
) -> tuple[Tensor, Tensor | None]:
    """Cross-entropy with labels or a teacher. `implementation` changes nothing."""
    options = group, logits_scale_factor, teacher_softmax_temperature, target_format
    return _forward_backward("cross_entropy", logits, target, loss_mask, grad_output, *options)


def reverse_kl_forward_backward(
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    group: ProcessGroup | None = None,
    logits_scale_factor: float = 1.0,
    teacher_softmax_temperature: float = 1.0,
    target_format: str | Enum = "logits",
) -> tuple[Tensor, Tensor | None]:
    """KL(student || teacher)."""
    options = group, logits_scale_factor, teacher_softmax_temperature, target_format
    return _forward_backward("reverse_kl", logits, target, loss_mask, grad_output, *options)


@torch.enable_grad()  # Fast-LLM calls these from inside an autograd function
def _forward_backward(
    kind: str,
    logits: Tensor,
    target: Tensor,
    loss_mask: Tensor | None,
    grad_output: float | None,
    group: ProcessGroup | None,
    scale: float,
    temperature: float,
    target_format: str | Enum,
) -> tuple[Tensor, Tensor | None]:
    form = target_format.value if isinstance(target_format, Enum) else target_format
    check_choice("target_format", form, _FORMATS[kind])
    check_number("logits_scale_factor", scale, 0, strict=True)
    check_number("teacher_softmax_temperature", temperature, 0, strict=True)
    leaf = logits.detach().requires_grad_(grad_output is not None)
    student = DenseLogits(leaf, temperature=1 / scale, group=group)
    if form == "labels":
        labels = target.masked_fill(target < 0, -1) if target.is_signed() else target
        total = cross_entropy(
            student, labels, loss_mask=loss_mask, ignore_index=-1, reduction="sum"
        )
    else:
        teacher = (
            DenseLogits(target, temperature=temperature / scale, group=group)
            if form == "logits"
            else Probabilities(target)
        )
        result = distillation_loss(
            student, teacher, kind=kind, loss_mask=loss_mask, reduction="sum"
        )
        total = result.loss
    loss = total / max(logits.shape[:-1].numel(), 1)
    if grad_output is None:
        return loss, None
    return loss.detach(), torch.autograd.grad(loss * grad_output, leaf)[0]
