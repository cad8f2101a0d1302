"""Fusing the heads of models that already exist, and undoing it."""

from collections.abc import Sequence
from typing import Any, TypeVar

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch.nn import Module

from megatron_xent.mcore._flush import provide_missing_buffers
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patched_head import PatchedHead
from megatron_xent.mcore._reporter import reporter_of
from megatron_xent.mcore._seam import check_model_seam, check_pipeline_seam, head_method

Models = TypeVar("Models", bound=Module | Sequence[Module])

_HEAD = "_megatron_xent_head"


def patch_model(model: Models, **options: Any) -> Models:
    """Fuse the LM head of a Megatron model in place, and return the model.

    `model` may be wrapped (DDP, FSDP, Float16Module), hold its language model as a submodule, or be
    a list of pipeline chunks. Calls with `labels` give stock's losses without forming the logits;
    calls without give logits. Parameters and checkpoints stay as they are. What cannot be fused
    runs as before, with one warning that says why. Patching again replaces the options.

    Args:
        memory_budget: Bytes that one call of the head may hold, of what grows with the vocabulary.
        softcap: Turns the logits z into softcap * tanh(z / softcap), after muP's scale.
        vocab_size: The real size of the vocabulary. The padding beyond it gets no probability.
        label_smoothing: As in PyTorch, over the real vocabulary. In training only.
        z_loss: Adds z_loss * logsumexp(z)**2 to each token's loss. In training only.
        skip_masked_tokens: False expects gradients where `loss_mask` is 0. It changes only speed.
        strict: A head that would stay stock fails the first step, in place of the warning.
        fp8_backward: Permit FP8 in the two backward GEMMs. A line at start-up says if it is used.
    """
    asked = HeadOptions(**options)
    chunks = language_models(model)
    for chunk in chunks:
        check_patchable(chunk, asked)
    for chunk in chunks:
        detach_head(chunk)
        provide_missing_buffers(chunk)
        if not _holds_head(chunk):
            continue
        if head_method(chunk) is None:
            reporter_of(chunk).stays_stock(_unsupported(chunk))
            continue
        head = attach_head(chunk, options)
        if not head.options.strict and (obstacle := head.obstacle()):
            head.report(obstacle)
    return model


def unpatch_model(model: Models) -> Models:
    """Undo `patch_model`, and return the model. One that is not patched is left alone."""
    for chunk in language_models(model):
        detach_head(chunk)
    return model


def language_models(model: Module | Sequence[Module]) -> list[Any]:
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


def check_patchable(chunk: Any, options: HeadOptions) -> None:
    if head_method(chunk) is not None:
        check_model_seam(chunk)
        if chunk.config.defer_embedding_wgrad_compute:
            check_pipeline_seam()
        options.check_vocabulary(chunk.vocab_size)
    elif options.changes_logits or options.loss_terms(training=True):
        raise ValueError(f"{options} cannot be applied: {_unsupported(chunk)}")
    elif options.strict and _holds_head(chunk):  # such a model has no step that we could fail
        reporter_of(chunk).stays_stock(_unsupported(chunk), strict=True)


def _holds_head(chunk: Any) -> bool:
    return getattr(chunk, "post_process", True)


def head_of(chunk: Any) -> PatchedHead | None:
    return vars(chunk).get(_HEAD)


def attach_head(chunk: Any, options: dict[str, Any]) -> PatchedHead:
    if options.get("softcap") and getattr(chunk.config, "use_mup", False):
        # The layer caps its output before the model scales it.
        options = {**options, "softcap": options["softcap"] / chunk.config.mup_output_mult}
    head = vars(chunk)[_HEAD] = PatchedHead(chunk, options)
    return head


def detach_head(chunk: Any) -> None:
    if head := vars(chunk).pop(_HEAD, None):
        head.remove()


def _unsupported(chunk: Any) -> str:
    return f"{type(chunk).__name__} is not a GPTModel, HybridModel or MambaModel"
