"""Fusing the head of a model that already exists: for good, or for one call of `model_logits`."""

import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor
from torch.nn import Module

from megatron_xent import DenseLogits, LazyLogits, LinearLogits
from megatron_xent._inputs.arguments import check_switch
from megatron_xent._lazy.tensor import describe
from megatron_xent.mcore._deferred_dw import check_schedules, provide_missing_buffers
from megatron_xent.mcore._entry import install
from megatron_xent.mcore._head import DESCRIBED, HEAD, Head
from megatron_xent.mcore._layer import check_layer
from megatron_xent.mcore._obstacles import LOSS, MEGATRON, is_ours, option_obstacle
from megatron_xent.mcore._options import HeadOptions, first_of
from megatron_xent.mcore._reporter import reporter_of

Models = TypeVar("Models", bound=Module | Sequence[Module])

# From 0.18 on, MambaModel is a HybridModel.
_MODELS = ("gpt.gpt_model:GPTModel", "hybrid.hybrid_model:HybridModel", "mamba:MambaModel")


def patch_model(
    model: Models, *, lazy_logits: bool = False, announce: bool = False, **options: Any
) -> Models:
    """Fuse the LM head of a Megatron model in place, and return the model.

    `model` may be wrapped (DDP, FSDP, Float16Module), hold its language model as a submodule, or be
    a list of pipeline chunks. Calls with `labels` give stock's losses without forming the logits;
    calls without give logits. Parameters and checkpoints stay as they are. What cannot be fused
    runs as before, with one warning that says why. Patching again replaces the options.

    Args:
        lazy_logits: A call without labels returns `LazyLogits`, for a loss of your own.
        announce: Print one line, with the schedule, when a loss is first fused.
        memory_budget: Bytes that one call of the head may hold, of what grows with the vocabulary.
        softcap: Turns the logits z into softcap * tanh(z / softcap), after muP's scale.
        vocab_size: The real size of the vocabulary. The padding beyond it gets no probability.
        label_smoothing: As in PyTorch, over the real vocabulary. In training only.
        z_loss: Adds z_loss * logsumexp(z)**2 to each token's loss. In training only.
        skip_masked_tokens: False expects gradients where `loss_mask` is 0. It changes only speed.
        strict: A head that would stay stock fails the first step, in place of the warning.
        fp8_backward: Permit FP8 in the two backward GEMMs. A line at start-up says if it is used.
        backward_samples: Estimate the gradient, without bias, from so many entries of each token's
            softmax. Losses stay exact. A line at start-up says if it is used.
    """
    asked = HeadOptions(**options)
    check_switch("lazy_logits", lazy_logits)
    check_switch("announce", announce)
    chunks = language_models(model)
    for chunk in chunks:
        check_patchable(chunk, asked)
    for chunk in chunks:
        provide_missing_buffers(chunk)
        if not getattr(chunk, "post_process", True):
            continue
        if not isinstance(chunk, fusable_models()):
            reporter_of(chunk).stays_stock(_unsupported(chunk))
            continue
        head = vars(chunk).get(HEAD)
        if head is None or head.asked != (options, announce):
            head = attach_head(chunk, options, announce)
            obstacle = head.layer is not None and option_obstacle(chunk, head.layer)
            if obstacle and not head.options.strict:
                head.reporter.stays_stock(obstacle)
        head.lazy_logits, head.logs_stats = lazy_logits, False
    return model


def unpatch_model(model: Models) -> Models:
    """Undo `patch_model`, and return the model. One that is not patched is left alone."""
    for chunk in language_models(model):
        detach_head(chunk)
    return model


def leave_stock(model: Module | Sequence[Module], cause: str, strict: bool = False) -> None:
    """Warn once that the model's head is not fused, and why. With `strict`, raise."""
    for chunk in language_models(model):
        if getattr(chunk, "post_process", True):
            reporter_of(chunk).stays_stock(cause, strict)


def language_models(model: Module | Sequence[Module]) -> list[Any]:
    """The Megatron language models inside whatever `patch_model` takes."""
    roots: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    for root in roots:
        if not isinstance(root, Module):
            raise TypeError(f"model must be a module or a list of them, got {type(root).__name__}")
    modules = [module for root in roots for module in root.modules()]
    found = [module for module in dict.fromkeys(modules) if isinstance(module, LanguageModule)]
    # A multimodal model's encoder stage has a language_model of None.
    if not found and not any(hasattr(module, "language_model") for module in modules):
        names = ", ".join(type(root).__name__ for root in roots) or "an empty list"
        raise TypeError(f"model must hold a Megatron GPTModel or HybridModel, got {names}")
    return found


@functools.cache
def fusable_models() -> tuple[type, ...]:
    found = []
    for path in _MODELS:
        with suppress(ModuleNotFoundError):
            found.append(pkgutil.resolve_name(f"megatron.core.models.{path}"))
    return tuple(found)


def check_patchable(chunk: Any, options: HeadOptions) -> None:
    if issubclass(type(chunk), fusable_models()):
        check_layer()
        path = f"{LanguageModule.__module__}:LanguageModule.{LOSS}"
        if is_ours(loss := MEGATRON.require(path)):  # someone else's is judged at the call
            names = [name for name in inspect.signature(loss).parameters if name != "return_argmax"]
            if names != ["self", "labels", "logits"]:
                MEGATRON.refuse(f"{path} to take labels and logits")
        if chunk.config.defer_embedding_wgrad_compute:
            check_schedules()
        options.check_vocabulary(chunk.vocab_size)
    elif options.changes_logits or options.has_terms:
        raise ValueError(f"{options} cannot be applied: {_unsupported(chunk)}")
    elif options.strict:  # such a model has no step that we could fail
        leave_stock(chunk, _unsupported(chunk), strict=True)


def attach_head(chunk: Any, options: dict[str, Any], announce: bool = False) -> Head:
    detach_head(chunk)
    install(chunk)
    head = vars(chunk)[HEAD] = Head(chunk, options, announce, install)
    return head


def detach_head(chunk: Any) -> None:
    if head := vars(chunk).pop(HEAD, None):
        head.release(chunk)


def _unsupported(chunk: Any) -> str:
    return f"{type(chunk).__name__} is not a GPTModel, HybridModel or MambaModel"


def model_logits(
    model: Module, /, *args: Any, temperature: float | Tensor = 1.0, **kwargs: Any
) -> LinearLogits | DenseLogits | Tensor:
    """Run `model(*args, **kwargs)`, and describe its logits instead of computing them.

    The last pipeline stage gives `LinearLogits` for `token_stats`, `cross_entropy` or
    `distillation_loss`, with the model's group, sequence parallelism, scale, cap and `main_grad`,
    and with the options of `patch_model` if it is patched. They are sequence first, so labels and
    a per-token `temperature` are [s, b]. Other stages give the model's output, to be sent on.
    A head that cannot be fused gives `DenseLogits`, with one warning that says why.

    `labels`, if passed, feed only the multi-token prediction heads.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be one pipeline chunk, got {type(model).__name__}")
    if kwargs.get("output_processor") is not None:
        raise ValueError("output_processor cannot be used with model_logits, which replaces it")
    chunks = [chunk for chunk in language_models(model) if chunk.post_process]
    if not chunks:
        return model(*args, **kwargs)
    if len(chunks) > 1 or not isinstance(chunks[0], fusable_models()):
        names = ", ".join(type(chunk).__name__ for chunk in chunks)
        raise TypeError(f"model must hold one GPTModel, HybridModel or MambaModel, got {names}")
    if getattr(chunks[0], "output_layer", None) is None:
        raise TypeError(f"{type(chunks[0]).__name__} has no output_layer, and so no logits")

    (chunk,), is_patched = chunks, HEAD in vars(chunks[0])
    if not is_patched:  # then it is for the length of the call
        check_patchable(chunk, HeadOptions())
        attach_head(chunk, {})
    head, token = vars(chunk)[HEAD], DESCRIBED.set(chunk)
    try:
        logits = first_of(model(*args, **kwargs))
        if not (head.is_logits(logits) and logits.dim() == 3):
            raise RuntimeError("the model's forward returns something other than its logits")
        logits = logits.transpose(0, 1)
    finally:
        DESCRIBED.reset(token)
        if not is_patched:
            detach_head(chunk)
    if not isinstance(logits, LazyLogits):
        return head.dense(logits, temperature)
    linear = describe(logits, temperature)
    plain = dataclasses.replace(linear, _origin=None)  # which a graph can take
    return plain if plain.shape == linear.shape else linear
