"""Imported first. The package is installed with --no-deps, so pip has not checked this."""

import torch

_OLDEST = "2.9.0.dev0"  # which admits the pre-releases in NVIDIA's containers

if torch.__version__ < _OLDEST:
    raise ImportError(f"megatron_xent needs torch 2.9 or later, got {torch.__version__}")
