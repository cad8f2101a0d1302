"""A Megatron model's logits as a description, for losses other than its own."""

import dataclasses
from typing import Any

from torch import Tensor
from torch.nn import Module

from megatron_xent import DenseLogits, LazyLogits, LinearLogits
from megatron_xent._lazy.tensor import describe
from megatron_xent.mcore._head import DESCRIBED, HEAD
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patch import (
    attach_head,
    check_patchable,
    detach_head,
    fusable_models,
    language_models,
)
from megatron_xent.mcore._real_logits import first_of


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
        logits, group = logits.transpose(0, 1), head.group_of(logits)
    finally:
        DESCRIBED.reset(token)
        if not is_patched:
            detach_head(chunk)
    if not isinstance(logits, LazyLogits):
        size = head.options.vocab_size
        return DenseLogits(logits, temperature=temperature, vocab_size=size, group=group)
    linear = describe(logits, temperature)
    plain = dataclasses.replace(linear, _origin=None)  # which a graph can take
    return plain if plain.shape == linear.shape else linear
