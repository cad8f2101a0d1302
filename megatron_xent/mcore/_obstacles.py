"""What a model holds between its output layer and its loss, and why its head may have to stay
stock. None means that nothing is in the way. Causes are in words for the user."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.language_module import language_module
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, layers
from megatron.core.transformer.custom_layers.batch_invariant_kernels import (
    is_batch_invariant_mode_enabled,
)
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from megatron_xent._engine.saved import private_graph
from megatron_xent._inputs.read_back import is_capturing
from megatron_xent._torch_private import global_forward_hooks
from megatron_xent.patching import Host, is_from, unwrapped

MEGATRON = Host("megatron-core", "0.16 to 0.21, and the dev branch")
MEGATRON_FSDP = "Megatron-FSDP holds the head's weight only while the model runs"
LOSS = "compute_language_model_loss"
PRODUCTS = ("linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight")

_METHODS = ("forward", "_postprocess", LOSS, "_scale_logits")
_LAYER_METHODS = ("forward", "_forward_impl")
# These need real logits, or bit-for-bit stock results.
_CONFIG_OPTIONS = ("batch_invariant_mode", "config_logger_dir")
_SLOT = "vocab_parallel_cross_entropy"
_LOSS_MODULES = ["ops.loss.cross_entropy", "ops.loss.fused_cross_entropy"]  # from 0.21 on
_LOSS_MODULES += ["tensor_parallel.cross_entropy", "fusions.fused_cross_entropy"]
_LOSS_MODULES = [f"megatron.core.{name}" for name in _LOSS_MODULES]
_KERNELS = next(filter(None, map(sys.modules.get, _LOSS_MODULES)))
_CROSS_ENTROPY = _KERNELS.VocabParallelCrossEntropy
_LOSS_FUNCTIONS = [(_KERNELS, _SLOT), (tensor_parallel, _SLOT), (language_module, f"fused_{_SLOT}")]
_PLAIN_LOSS_ARGUMENTS = {"cuda_graph_capturable", "grad_fp8_format"}  # which Megatron binds itself


@dataclasses.dataclass
class Survey:
    """Of one model, for as long as its `fingerprint` stays the same."""

    obstacle: str | None
    loss_obstacle: str | None  # what makes Megatron's loss method anything but cross-entropy
    replaced_in_loss: str | None  # what may, until that has been tried
    in_layer: list[str]  # code other than Megatron's that sees the logits, by name
    after_layer: list[str]
    has_own_loss: bool
    is_student: bool
    width: int  # of the layer's product over all ranks, padding included
    obstacle_in_evaluation: str | None = None
    # The kinds of call in which this code has left the logits unread.
    unread_in: set[tuple] = dataclasses.field(default_factory=set)

    def custom_code(self) -> str:
        return " or ".join(self.in_layer + self.after_layer)


def fingerprint(model: Any, layer: Any, own_hook: int, returns_lazy: bool) -> tuple:
    """All that a `Survey` depends on. It keeps no object of the model's alive."""
    kind, own = type(model), vars(model)
    parts = [
        (
            (id(part), weakref.ref(type(part)), vars(part).get("output_size")),
            *[(id(getattr(type(part), it, None)), id(vars(part).get(it))) for it in _LAYER_METHODS],
            frozenset(part._forward_hooks.keys() - {own_hook}),
            (*part._backward_hooks, *part._backward_pre_hooks),
            _switches(part) if layer._modules else None,
        )
        for part in (layer.modules() if layer._modules else [layer])
    ]
    return (
        (returns_lazy, weakref.ref(kind), model.vocab_size, *parts),
        *[(id(getattr(kind, name, None)), id(own.get(name))) for name in (*_METHODS, _SLOT)],
        (ColumnParallelLinear.forward, getattr(LanguageModule, LOSS)),
        (*global_forward_hooks, *(model._forward_hooks if returns_lazy else ())),
        (*map(vars(layers).get, PRODUCTS), *map(id, vars(_CROSS_ENTROPY).values())),
        *[id(vars(module).get(name)) for module, name in _LOSS_FUNCTIONS],
    )


def _switches(part: Any) -> tuple:
    """An adapter or a quantizer that is switched on later has its first call then."""
    return tuple(it for name, it in vars(part).items() if type(it) is bool and name != "training")


def take_survey(model: Any, layer: Any, returns_lazy: bool, is_student: bool) -> Survey:
    """The logits of a student in offline distillation outlive the call, as returned ones do."""
    methods = {name: _custom_method(model, name) for name in _METHODS}
    parts = [it for it in layer.modules() if it is layer or not is_from("torch", type(it).forward)]
    in_layer = [_custom_method(part, name) for part in parts for name in _LAYER_METHODS]
    if not is_ours(ColumnParallelLinear.forward):
        in_layer.append(name_of(ColumnParallelLinear.forward))
    inner = [
        hook for it in layer.modules() if it is not layer for hook in it._forward_hooks.values()
    ]
    outer = [*layer._forward_hooks.values(), *global_forward_hooks.values()]
    outer += model._forward_hooks.values() if returns_lazy else ()
    obstacle = _layer_obstacle(model, layer) or replaced_product(model.pg_collection.tp)
    return Survey(
        obstacle=obstacle or (_fsdp_obstacle(model) if returns_lazy or is_student else None),
        loss_obstacle=_loss_obstacle(model),
        replaced_in_loss=_replaced_in_loss(),
        in_layer=[*dict.fromkeys(filter(None, in_layer)), *_custom_hooks(inner)],
        after_layer=[*_custom_hooks(outer), *filter(None, methods.values())],
        has_own_loss=methods[LOSS] is not None,
        is_student=is_student,
        width=width_of(model, layer),
    )


def width_of(model: Any, layer: Any) -> int:
    if isinstance(layer, ColumnParallelLinear):
        return layer.output_size
    widths = [
        part.output_size for part in layer.modules() if isinstance(part, ColumnParallelLinear)
    ]
    return max(widths, default=model.vocab_size)


def option_obstacle(model: Any, layer: Any) -> str | None:
    """Cheap enough for every call. `model` is None for a layer on its own."""
    config, own = (layer if model is None else model).config, vars(layer)
    # The other kinds of model ignore this option.
    if getattr(config, "fp8_output_proj", False) and isinstance(model, GPTModel | None):
        return "fp8_output_proj is set"
    for name in _CONFIG_OPTIONS:
        if getattr(config, name, None):
            return f"{name} is set"
    if is_batch_invariant_mode_enabled():
        return "batch_invariant_mode is on"
    if own.get("gtp_remat_size", 1) > 1:
        return "gtp_remat_size is above 1"
    if own.get("explicit_expert_comm"):
        return "is_expert is set on the output layer"
    # The module is absent before 0.20, and loaded by the models from then on.
    if model is not None and (observation := sys.modules.get("megatron.core.tensor_observation")):
        for kind in ("output_logits", "mtp_logits"):
            if observation.is_observing_tensor(kind):
                return f"a tensor observer reads {kind}"
    return None


def _layer_obstacle(model: Any, layer: Any) -> str | None:
    if isinstance(model, FSDPModule) or isinstance(layer, FSDPModule):
        return "torch FSDP2 (use_torch_fsdp2) reshards the head's weight"
    for part in layer.modules():
        for hook in (*part._backward_hooks.values(), *part._backward_pre_hooks.values()):
            return f"output_layer has a backward hook, {name_of(getattr(hook, 'hook', hook))}"
        if part is not layer and vars(part).get("gtp_remat_size", 1) > 1:
            return "gtp_remat_size is above 1"
    return None


def _fsdp_obstacle(model: Any) -> str | None:
    kinds = {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
    return MEGATRON_FSDP if "FsdpModule" in kinds else None


def _loss_obstacle(model: Any) -> str | None:
    """A function that gets the labels could treat a few of them apart, so no trial clears it."""
    if not is_ours(method := getattr(LanguageModule, LOSS)):
        return f"{name_of(unwrapped(method))} replaces LanguageModule.{LOSS}"
    # From 0.20 on, the model holds the function that its loss method calls.
    places = [(model, _SLOT), _LOSS_FUNCTIONS[0]] if _SLOT in vars(model) else _LOSS_FUNCTIONS[1:]
    for owner, name in places:
        function = plain = getattr(owner, name, None)
        if isinstance(function, functools.partial) and not function.args:
            plain = function.func if function.keywords.keys() <= _PLAIN_LOSS_ARGUMENTS else function
        if function is not None and not is_ours(plain):
            where = getattr(owner, "__name__", type(owner).__name__)
            return f"{where}.{name} is {name_of(function)}, not Megatron's plain cross-entropy"
    return None


def _replaced_in_loss() -> str | None:
    """The first helper of Megatron's cross-entropy that is someone else's."""
    for module in filter(None, map(sys.modules.get, _LOSS_MODULES)):
        classes: list[Any] = [it for it in vars(module).values() if isinstance(it, type)]
        for owner in (module, *(it for it in classes if it.__module__ == module.__name__)):
            for name, value in vars(owner).items():
                function = getattr(value, "__func__", value)
                is_code = isinstance(function, FunctionType | functools.partial)
                if is_code and not is_from(("megatron", "torch"), function):
                    return f"{name_of(function)} in place of {owner.__name__}.{name}"
    return None


def _custom_hooks(hooks: list[Callable]) -> list[str]:
    return [f"the hook {name_of(hook)}" for hook in hooks if not is_ours(hook)]


def _custom_method(owner: Any, name: str) -> str | None:
    if name in vars(owner):
        return name_of(vars(owner)[name])
    # By the class that defines it, since a mixin is often added under its base's name.
    definer = next((kind for kind in type(owner).__mro__ if name in vars(kind)), None)
    is_custom = definer is not None and not is_ours(getattr(definer, name))
    return f"{definer.__name__}.{name}" if definer and is_custom else None


def is_ours(function: Any) -> bool:
    """Whether it is megatron.core's own code or the plugin's, compiled or not."""
    return is_from(("megatron.core", "megatron_fsdp", "megatron_xent", "torch._dynamo"), function)


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"{name_of(function.func)} with {', '.join(function.keywords) or 'arguments'} bound"
    # By its code, since a wrapper often copies the name of what it wraps.
    code = getattr(function, "__code__", None)
    name = getattr(code, "co_name", None) or type(function).__name__
    return function.__qualname__ if getattr(function, "__name__", None) == name else name


def replaced_product(group: Any) -> str | None:
    functions = [unwrapped(getattr(layers, name)) for name in PRODUCTS]
    causes = [_try_product(function, group) for function in functions if not is_ours(function)]
    return next(filter(None, causes), None)


def _try_product(function: Callable, group: Any) -> str | None:
    """Names a function in the place of Megatron's product, unless it only wraps that.

    It is tried on the CPU, since a CUDA graph may be being captured.
    """
    off = dict.fromkeys(("gradient_accumulation_fusion", "allreduce_dgrad", "sequence_parallel"))
    hidden, weight = _numbers("cpu", 2, 1, 8), _numbers("cpu", 1, 8)

    def product(hidden: Tensor) -> Tensor:
        return function(hidden, weight, bias=None, tp_group=group, **off)

    if getattr(function, "__module__", None) == layers.__name__:
        with contextlib.suppress(Exception):  # as from a kernel of its own, which needs a GPU
            if _agree(product, lambda hidden: hidden @ weight.T, hidden, 1e-5):
                return None
    names = []
    while function is not None and not is_ours(function):
        names.append(name_of(function))
        function = unwrapped(getattr(function, "__wrapped__", None))
    return f"{' or '.join(names)} replaces the product of ColumnParallelLinear"


def loss_is_cross_entropy(model: Any, vocabulary: int, group: Any) -> bool:
    """Try it on a few logits. Every rank of the group must call this."""
    like, ranks = next(model.parameters()), get_pg_size(group)
    if is_capturing(like):
        return False
    # From flat to far beyond any cap, with labels on every shard.
    spreads = torch.tensor([0.1, 1, 10, 100], device=like.device).view(4, 1, 1)
    whole = _numbers(like.device, 4, 2, vocabulary) * spreads
    labels = torch.linspace(0, vocabulary - 1, 8, device=like.device).long().view(2, 4)
    width, stock = vocabulary // ranks, unwrapped(getattr(LanguageModule, LOSS))
    start = get_pg_rank(group) * width

    def expected(own: Tensor) -> Tensor:
        logits = whole.slice_scatter(own, -1, start, start + width)
        return torch.nn.functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")

    # Megatron's compiled loss rounds its gradient to bf16.
    own = whole[..., start : start + width]
    return _agree(lambda own: stock(model, labels, own.clone()), expected, own, 1e-2)


def _numbers(device: torch.device | str, *shape: int) -> Tensor:
    with torch.inference_mode(False):
        places = torch.arange(torch.Size(shape).numel(), dtype=torch.float64, device=device)
        return places.sin().float().view(shape)


def _agree(function: Callable, expected: Callable, values: Tensor, tolerance: float) -> bool:
    """In their values, and to `tolerance` in their gradients."""
    autocast = torch.autocast(values.device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), autocast, private_graph():
        values = values.clone().requires_grad_()
        ours, theirs = expected(values), function(values)
        gradients = [torch.autograd.grad(it.sum(), values)[0] for it in (ours, theirs)]
    error = (gradients[0] - gradients[1]).norm() / gradients[0].norm()
    is_close = torch.allclose(ours, theirs.to(ours.dtype), rtol=1e-5, atol=1e-5)
    return is_close and bool(error < tolerance)
