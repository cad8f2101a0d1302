"""ModelOpt's logit distillation, with neither model's logits formed.

ModelOpt keeps each output layer's result with a hook, and later hands both to a criterion. Here
those results stay lazy, and the criterion is a fused divergence. The rest is ModelOpt's own code.
"""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from megatron_xent.frameworks._hooks import Framework
from megatron_xent.mcore._lazy import described, formed, is_lazy
from megatron_xent.mcore._obstacles import Vouched, name_of
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patch import head_of, language_models
from megatron_xent.mcore._seam import LOSS_METHOD
from megatron_xent.mcore._stock_path import dense_logits, sharding_group
from megatron_xent.mcore._switch import leave_stock, switch_on
from megatron_xent.mcore._token_losses import token_kls

_MODELOPT = Framework("nvidia-modelopt", "0.49.0")
_MODEL = "modelopt.torch.distill.distillation_model"
_PLUGIN = "modelopt.torch.distill.plugins.megatron"
_ADJUST = "adjust_distillation_model_for_mcore"
# The others belong to the student's training.
_TEACHER_OPTIONS = ("memory_budget", "strict", "vocab_size")


def distillation_model_in(chunk: Module) -> Any:
    if "modelopt.torch.distill" not in sys.modules:
        return None
    kind = _MODELOPT.require("modelopt.torch.distill:DistillationModel")
    return next((module for module in chunk.modules() if isinstance(module, kind)), None)


def fuse_distillation(model: Any, options: dict[str, Any]) -> None:
    """`model` is the student, which holds its teacher. `options` are `patch_model`'s."""
    _MODELOPT.require(f"{_MODEL}:DistillationModel.compute_kd_loss", uses=["_layers_to_loss"])
    _MODELOPT.require(f"{_PLUGIN}:{_ADJUST}", uses=[LOSS_METHOD])
    _MODELOPT.require(f"{_PLUGIN}:LogitsKLLoss.forward", uses=["_temperature", "_reverse"])
    roles = "student", "teacher"
    hooks = [_MODELOPT.require(f"{_MODEL}:{role}_output_capture_fwd_hook") for role in roles]

    with model.hide_teacher_model():
        students = language_models(model)
        if not any(getattr(it, "output_layer", None) is not None for it in students):
            return switch_on(model, **options)  # an earlier pipeline stage
    student, teacher = students[0], language_models(model.teacher_model)[0]
    layers = student.output_layer, teacher.output_layer
    asked = HeadOptions(**options)
    if cause := _obstacle(model._layers_to_loss, layers):
        if asked.changes_logits or asked.loss_terms(training=True):
            raise ValueError(f"megatron_xent: {asked} cannot be applied: {cause}")
        with model.hide_teacher_model():
            return leave_stock(student, cause, asked.strict)

    if (criterion := model._layers_to_loss.get(layers)) is not None:
        _require_plain_kl(criterion, student)
        fused = _FusedKL(criterion, student, teacher)
        # A copy, since the criterion belongs to the user's configuration. Its class names the loss.
        model._layers_to_loss[layers] = copy.copy(criterion)
        model._layers_to_loss[layers].forward = fused
        for owner, hook in zip((student, teacher), hooks, strict=True):
            registered = owner.output_layer._forward_hooks
            for key in [key for key, it in registered.items() if it is hook]:
                registered[key] = Vouched(fused.keep, owner, hook)
    for owner in (student, teacher):
        # ModelOpt's methods return zeros for a loss that is not needed, or else the class's loss.
        if name_of(method := getattr(owner, LOSS_METHOD)).startswith(f"{_ADJUST}."):
            setattr(owner, LOSS_METHOD, Vouched(method))
    with model.hide_teacher_model():
        switch_on(student, **options)
    shared = {name: options[name] for name in _TEACHER_OPTIONS if name in options}
    switch_on(teacher, announces=False, **shared)


def _obstacle(criteria: dict[tuple[Module, Module], Any], layers: tuple) -> str | None:
    plain = _MODELOPT.require(f"{_PLUGIN}:LogitsKLLoss")
    for pair, criterion in criteria.items():
        is_plain = type(criterion) is plain and "forward" not in vars(criterion)
        if set(pair) & set(layers) and not (is_plain and pair == layers):
            return f"the distillation loss {type(criterion).__name__} needs the logits"
    return None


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
        _MODELOPT.refuse("LogitsKLLoss to give each token's KL divergence, and its gradient")


class _FusedKL:
    """The `forward` of a `LogitsKLLoss`."""

    def __init__(self, stock: Any, student: Any, teacher: Any) -> None:
        self._stock, self._student, self._teacher = stock, student, teacher
        self._masked: Tensor | None = None  # goes with the student's logits that ModelOpt holds

    def keep(self, model: Any, capture: Callable, layer: Module, args: tuple, output: Any) -> None:
        """Takes the place of ModelOpt's hook, `capture`."""
        if (head := head_of(model)) is not None:
            masked = head.keep_for_later(output[0])
            if model is self._student:
                self._masked = masked
        capture(layer, args, output)

    def __call__(self, predictions: tuple, targets: tuple) -> Any:
        ours, theirs, masked = predictions[0], targets[0], self._masked
        self._masked = None
        if not (is_lazy(ours) or is_lazy(theirs)):
            return self._stock(predictions, targets)
        with self._described(self._teacher, theirs) as teacher:
            pass  # the block has the grad mode of the teacher's forward
        with self._described(self._student, ours) as student:
            losses = token_kls(student, teacher, self._stock._reverse, masked)
        # ModelOpt's are partial sums over each rank's vocabulary. These are whole.
        return self._stock.post_forward(losses, tp_reduce=False)

    def _described(self, model: Any, logits: Tensor) -> Any:
        """One model's head may have had to stay stock, which need not cost the other its fusion."""
        temperature = self._stock._temperature
        if is_lazy(logits):
            return described(logits, temperature)
        head, values = head_of(model), formed(logits, "ModelOpt's LogitsKLLoss")
        options = HeadOptions() if head is None else head.options
        group = sharding_group(values, model.vocab_size, model.pg_collection.tp)
        return contextlib.nullcontext(dense_logits(values, options, group, temperature))
