"""Other projects' functions, with their own signatures and conventions, over the public API."""

from megatron_xent.compat._labels import score_around

__all__ = ["score_around"]
