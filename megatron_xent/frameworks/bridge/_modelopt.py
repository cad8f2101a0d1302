"""ModelOpt's logit distillation, with neither model's logits formed.

ModelOpt keeps each output layer's result with a hook, and later hands both to a criterion. Here
those results stay lazy, and the criterion is a fused divergence. The rest is ModelOpt's own code.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from megatron_xent import DenseLogits, LazyLogits, distillation_loss
from megatron_xent.frameworks._hosts import MODELOPT
from megatron_xent.mcore import HeadOptions, language_models, leave_stock, patch_model
from megatron_xent.patching import wrap_once

_MODEL = "modelopt.torch.distill:DistillationModel"
_KL = "modelopt.torch.distill.plugins.megatron:LogitsKLLoss"
# The others belong to the student's training.
_TEACHER_OPTIONS = ("memory_budget", "strict", "vocab_size")


def distillation_model_in(chunk: Module) -> Any:
    if "modelopt.torch.distill" not in sys.modules:
        return None
    kind = MODELOPT.require(_MODEL)
    return next((module for module in chunk.modules() if isinstance(module, kind)), None)


def fuse_distillation(model: Any, options: dict[str, Any]) -> None:
    """Fuse the student, `model`, and the teacher that it holds. `options` are `patch_model`'s."""
    MODELOPT.require(f"{_MODEL}.compute_kd_loss", uses=["_layers_to_loss"])
    MODELOPT.require(f"{_KL}.forward", uses=["_temperature", "_reverse"])
    asked, criteria, teacher_model = (
        HeadOptions(**options),
        model._layers_to_loss,
        model.teacher_model,
    )

    with model.hide_teacher_model():
        students = language_models(model)
        if not any(getattr(it, "output_layer", None) is not None for it in students):
            patch_model(model, **options)  # an earlier pipeline stage
            return
        student, teacher = students[0], language_models(teacher_model)[0]
        layers = student.output_layer, teacher.output_layer
        if cause := _obstacle(criteria, layers):
            if asked.changes_logits or asked.loss_terms(training=True):
                raise ValueError(f"megatron_xent: {asked} cannot be applied: {cause}")
            return leave_stock(student, cause, asked.strict)

        if has_kl := layers in criteria:
            _require_plain_kl(criteria[layers], student)
            # A copy, since the criterion belongs to the user's configuration.
            criterion = criteria[layers] = copy.copy(criteria[layers])
            wrap_once(criterion, "forward", partial(_kl, criterion, student, asked.vocab_size))
        patch_model(student, lazy_logits=has_kl, announce=True, **options)
    shared = {name: options[name] for name in _TEACHER_OPTIONS if name in options}
    patch_model(teacher, lazy_logits=has_kl, **shared)


def _obstacle(criteria: dict[tuple[Module, Module], Any], layers: tuple) -> str | None:
    for pair, criterion in criteria.items():
        is_plain = type(criterion) is MODELOPT.require(_KL) and "forward" not in vars(criterion)
        if set(pair) & set(layers) and not (is_plain and pair == layers):
            return f"the distillation loss {type(criterion).__name__} needs the logits"
    return None


def _kl(
    criterion: Any,
    student: Any,
    vocab_size: int | None,
    stock: Callable,
    predictions: tuple,
    targets: tuple,
) -> Any:
    """The `forward` of a `LogitsKLLoss`. If one head stays stock, the other is still fused."""
    pair, temperature = (predictions[0], targets[0]), criterion._temperature
    if not any(isinstance(logits, LazyLogits) for logits in pair):
        return stock(predictions, targets)

    def scaled(logits: Tensor) -> LazyLogits | DenseLogits:
        if isinstance(logits, LazyLogits):
            return logits.with_temperature(temperature)
        group = None if logits.shape[-1] == student.vocab_size else student.pg_collection.tp
        return DenseLogits(logits, temperature=temperature, vocab_size=vocab_size, group=group)

    kind = "reverse_kl" if criterion._reverse else "forward_kl"
    losses = distillation_loss(*map(scaled, pair), kind=kind, reduction="none").loss
    # ModelOpt's are partial sums over each rank's vocabulary. These are whole.
    return criterion.post_forward(losses, tp_reduce=False)


def _require_plain_kl(criterion: Any, student: Any) -> None:
    """Try the criterion on a few logits. Another scale, or another gradient under tensor
    parallelism, would not show in its signature."""
    group, device = student.pg_collection.tp, next(student.parameters()).device
    values = torch.arange(32 * group.size(), dtype=torch.float32, device=device).square().sin()
    ours, theirs = (3 * values * criterion._temperature).view(2, 2, 1, -1)
    with torch.enable_grad():
        ours = ours.clone().requires_grad_()
        p, q = ((logits / criterion._temperature).log_softmax(-1) for logits in (ours, theirs))
        p, q = (q, p) if criterion._reverse else (p, q)
        expected = (q.exp() * (q - p)).sum(-1).t()
        shard = slice(8 * group.rank(), 8 * (group.rank() + 1))
        loss, is_partial, _ = criterion(ours[..., shard], theirs[..., shard])
        gradients = [torch.autograd.grad(it.sum(), ours)[0][..., shard] for it in (loss, expected)]
    loss, error = loss.detach(), (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    if is_partial:
        dist.all_reduce(loss, group=group)
    dist.all_reduce(error, group=group)
    if not (error < 1e-3 and torch.allclose(loss, expected, rtol=1e-3)):
        MODELOPT.refuse("LogitsKLLoss to give each token's KL divergence, and its gradient")
