"""Losses on a language model's logits, fused with the GEMM that makes them.

Describe the logits once, with `LinearLogits` or `DenseLogits`, then ask for any loss on them.
`LazyLogits` carry that description through code that expects a tensor.
`megatron_xent.mcore` puts this into a Megatron model.
"""

from megatron_xent import _torch_version  # noqa: F401
from megatron_xent._inputs.logits import DenseLogits, LinearLogits
from megatron_xent._lazy.tensor import LazyLogits
from megatron_xent._losses.cross_entropy import cross_entropy, linear_cross_entropy
from megatron_xent._losses.distillation import DistillationLoss, distillation_loss
from megatron_xent._losses.token_stats import TokenStats, token_stats
from megatron_xent._targets import Probabilities, Support, TopK

__all__ = [
    "DenseLogits",
    "DistillationLoss",
    "LazyLogits",
    "LinearLogits",
    "Probabilities",
    "Support",
    "TokenStats",
    "TopK",
    "cross_entropy",
    "distillation_loss",
    "linear_cross_entropy",
    "token_stats",
]
