"""The fused LM head inside Megatron. docs/inside-megatron.md follows one call through it."""

from megatron_xent.mcore._labels import attach_loss_mask, drop_masked_outliers
from megatron_xent.mcore._layer import FusedOutputLayer
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._patch import (
    language_models,
    leave_stock,
    model_logits,
    patch_model,
    unpatch_model,
)
from megatron_xent.mcore._training.flags import add_arguments, patch_from_arguments

__all__ = [
    "FusedOutputLayer",
    "HeadOptions",
    "add_arguments",
    "attach_loss_mask",
    "drop_masked_outliers",
    "language_models",
    "leave_stock",
    "model_logits",
    "patch_from_arguments",
    "patch_model",
    "unpatch_model",
]
