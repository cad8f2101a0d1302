"""The parts of Megatron that the plugin relies on, checked before a model is changed."""

import functools
import importlib
import inspect
from collections.abc import Callable

from megatron.core import __version__ as megatron_version
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import layers

# For each kind of model, the method that runs from the output layer to the loss. The fine-grained
# 1F1B schedule calls GPT's without `forward`. From 0.18 on, MambaModel is a HybridModel.
_HEAD_METHODS = (
    ("gpt.gpt_model", "GPTModel", "_postprocess"),
    ("hybrid.hybrid_model", "HybridModel", "forward"),
    ("mamba.mamba_model", "MambaModel", "forward"),
)
PRODUCT_FUNCTIONS = (
    "linear_with_grad_accumulation_and_async_allreduce",
    "linear_with_frozen_weight",
)
PIPELINE_SCHEDULES = (
    "forward_backward_pipelining_with_interleaving",
    "forward_backward_pipelining_without_interleaving",
)
LOSS_METHOD = "compute_language_model_loss"
_LOSS_SIGNATURES = (["labels", "logits"], ["labels", "logits", "return_argmax"])


@functools.cache
def head_methods() -> dict[type, str]:
    """The model classes of this release that can be fused, each with its head's method."""
    found = {}
    for module, name, method in _HEAD_METHODS:
        try:
            found[getattr(importlib.import_module(f"megatron.core.models.{module}"), name)] = method
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("megatron.core.models."):
                raise
    return found


def head_method(model: object) -> str | None:
    return next((name for kind, name in head_methods().items() if isinstance(model, kind)), None)


def positional_names(function: Callable, kind: type, method: str) -> list[str]:
    """Those of a bound method. One that passes `*args` on has the names that its parent has."""
    inherited = (vars(base)[method] for base in kind.__mro__ if method in vars(base))
    candidates: list[Callable] = [function, *(functools.partial(it, None) for it in inherited)]
    for candidate in candidates:
        parameters = inspect.signature(candidate).parameters.values()
        names = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
        if "labels" in names or not any(it.kind is it.VAR_POSITIONAL for it in parameters):
            return names
    return []


def check_layer_seam() -> None:
    layer = layers.ColumnParallelLinear
    expected = ["self", "input_", "weight", "runtime_gather_output"]
    _require(
        _parameters(layer.forward)[:4] == expected,
        "ColumnParallelLinear.forward(input_, weight, runtime_gather_output)",
    )
    _require(hasattr(layer, "_forward_impl"), "ColumnParallelLinear._forward_impl")
    for name in (*PRODUCT_FUNCTIONS, "gather_from_tensor_model_parallel_region"):
        _require(hasattr(layers, name), f"tensor_parallel.layers.{name}")
    _require(hasattr(layers, "_grad_accum_fusion_available"), "the test for Apex's extension")
    assigned = _names_used(layer.__init__)
    for name in (
        *("disable_grad_reduce", "explicit_expert_comm", "gather_output"),
        *("output_size_per_partition", "sequence_parallel", "skip_bias_add", "tp_group"),
    ):
        _require(name in assigned, f"ColumnParallelLinear.{name}")


def check_model_seam(model: object) -> None:
    check_layer_seam()
    loss = getattr(LanguageModule, LOSS_METHOD, None)
    _require(
        loss is not None and _parameters(loss)[1:] in _LOSS_SIGNATURES,
        f"LanguageModule.{LOSS_METHOD}(labels, logits)",
    )
    for kind, name in head_methods().items():
        if isinstance(model, kind):
            method = getattr(kind, name, None)
            _require(
                method is not None
                and "labels" in _parameters(method)
                and {"output_layer", LOSS_METHOD} <= _names_used(method),
                f"a {kind.__name__}.{name}(labels) that calls output_layer and {LOSS_METHOD}",
            )


def check_pipeline_seam() -> None:
    begin, end = "clear_embedding_activation_buffer", "finish_embedding_wgrad_compute"
    for name in PIPELINE_SCHEDULES:
        _require(
            hasattr(schedules, name) and {begin, end} <= _names_used(getattr(schedules, name)),
            f"a schedules.{name} that calls {begin} and {end}",
        )
    for name, expected in (
        (begin, ["config", "model"]),
        (end, ["config", "embedding_module"]),
        (
            "drain_embedding_wgrad_compute",
            ["config", "embedding_activation_buffer", "grad_output_buffer"],
        ),
    ):
        _require(
            hasattr(schedules, name)
            and _parameters(getattr(schedules, name))[: len(expected)] == expected,
            f"schedules.{name}({', '.join(expected)})",
        )


def check_construction_seam() -> None:
    name = "setup_embeddings_and_output_layer"
    _require(bool(head_methods()), "GPTModel or HybridModel")
    for kind in head_methods():
        constructors = (vars(base).get("__init__") for base in kind.__mro__[:-1])
        _require(
            any(name in _names_used(constructor) for constructor in filter(None, constructors))
            and getattr(kind, name) is getattr(LanguageModule, name, None),
            f"a {kind.__name__} whose constructor calls LanguageModule.{name}",
        )


def _parameters(function: Callable) -> list[str]:
    return list(inspect.signature(function).parameters)


def _names_used(function: Callable) -> set[str]:
    return set(inspect.unwrap(function).__code__.co_names)


def _require(holds: bool, expected: str) -> None:
    if not holds:
        raise RuntimeError(
            f"megatron_xent does not support this megatron-core ({megatron_version}): it expected "
            f"{expected}. Use a release from 0.16 to 0.21 or a commit of dev that "
            "docs/megatron-support.md names, or train without the fused head."
        )
