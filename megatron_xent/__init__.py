"""Losses on a language model's logits that never hold the logits.

Describe the logits once, with `LinearLogits` or `DenseLogits`, then ask for any loss on them.
`megatron_xent.mcore` puts this into a Megatron model.
"""

from megatron_xent import _torch_version  # noqa: F401
from megatron_xent._distillation import DistillationLoss, distillation_loss
from megatron_xent._logits import DenseLogits, LinearLogits
from megatron_xent._losses import cross_entropy, linear_cross_entropy
from megatron_xent._targets import Probabilities, Support, TopK
from megatron_xent._token_stats import TokenStats, token_stats

__all__ = [
    "DenseLogits",
    "DistillationLoss",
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
