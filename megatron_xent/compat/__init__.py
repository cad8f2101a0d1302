"""Other projects' functions, with their own signatures and conventions, over the public API.

Inputs may have any strides. Losses, log-probabilities and entropy are fp32, or fp64 for fp64.
"""

from megatron_xent.compat._labels import score_around

__all__ = ["score_around"]
