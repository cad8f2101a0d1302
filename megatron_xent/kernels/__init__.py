"""Chooses who runs the primitives: Triton on CUDA, plain torch for CPU and fp64."""

from types import ModuleType

import torch
from torch import Tensor

from megatron_xent.kernels import reference as _eager


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype != torch.float64


def backend_for(tensor: Tensor) -> ModuleType:
    """Both modules have the same functions. `_eager` documents them."""
    if not uses_triton(tensor):
        return _eager
    from megatron_xent.kernels import gpu  # CPU builds of torch come without Triton

    return gpu
