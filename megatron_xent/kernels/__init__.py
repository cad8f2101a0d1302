"""The primitives that a call is made of. `interface` has their contracts. All are private."""

import functools

import torch
from torch import Tensor

from megatron_xent.kernels import reference
from megatron_xent.kernels.interface import Kernels


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype != torch.float64


def kernels_for(tensor: Tensor) -> Kernels:
    return _triton_kernels() if uses_triton(tensor) else reference


@functools.cache
def _triton_kernels() -> Kernels:
    from megatron_xent.kernels import gpu  # CPU builds of torch come without Triton

    return gpu
