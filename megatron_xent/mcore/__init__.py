"""The fused LM head inside Megatron: a drop-in layer, model patching and command-line flags."""

from megatron_xent.mcore._flags import add_arguments, patch_from_arguments
from megatron_xent.mcore._layer import FusedOutputLayer
from megatron_xent.mcore._model_logits import model_logits
from megatron_xent.mcore._patch import patch_model, unpatch_model

__all__ = [
    "FusedOutputLayer",
    "add_arguments",
    "model_logits",
    "patch_from_arguments",
    "patch_model",
    "unpatch_model",
]
