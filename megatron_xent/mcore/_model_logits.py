"""A Megatron model's logits as a description, for losses other than its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from megatron_xent import DenseLogits, LinearLogits
from megatron_xent.mcore._capture import Capture
from megatron_xent.mcore._obstacles import fsdp_obstacle
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._override import assigned
from megatron_xent.mcore._patch import (
    attach_head,
    check_patchable,
    detach_head,
    head_of,
    language_models,
)
from megatron_xent.mcore._patched_head import PatchedHead
from megatron_xent.mcore._seam import head_method
from megatron_xent.mcore._stock_path import dense_logits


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
    if len(chunks) > 1 or head_method(chunks[0]) is None:
        names = ", ".join(type(chunk).__name__ for chunk in chunks)
        raise TypeError(f"model must hold one GPTModel, HybridModel or MambaModel, got {names}")
    if getattr(chunks[0], "output_layer", None) is None:
        raise TypeError(f"{type(chunks[0]).__name__} has no output_layer, and so no logits")

    capture = Capture(temperature, fsdp_obstacle(model))
    with _capturing(chunks[0], capture) as head:
        output = model(*args, **kwargs)
    # Multimodal models return (output, loss mask).
    output = output[0] if isinstance(output, tuple) else output
    if capture.output is None:
        raise RuntimeError("the model's forward does not go through Megatron's own head")
    if capture.logits is None:
        values = output.transpose(0, 1)
        return dense_logits(values, head.options, head.loss.group_of(values), temperature)
    if output is not capture.output:
        raise RuntimeError("a wrapper changes the logits after the language model's forward")
    return capture.logits


@contextlib.contextmanager
def _capturing(chunk: Any, capture: Capture) -> Iterator[PatchedHead]:
    """Patches the model for the length of the call, if it is not patched already."""
    with contextlib.ExitStack() as stack:
        head = head_of(chunk)
        if head is None:
            check_patchable(chunk, HeadOptions())
            head = attach_head(chunk, {})
            stack.callback(detach_head, chunk)
        stack.enter_context(assigned(head, "capture", capture))
        yield head
