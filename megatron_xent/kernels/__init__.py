"""The primitives that a call is made of. `interface` has their contracts. All are private."""

import functools

from torch import Tensor

from megatron_xent.kernels import machine, reference
from megatron_xent.kernels.interface import Kernels


def uses_triton(tensor: Tensor) -> bool:
    """A GPU that can't run the kernels takes plain torch, as a stock head's own losses need."""
    return machine.is_for_triton(tensor) and machine.machine_obstacle(tensor) is None


def kernels_for(tensor: Tensor) -> Kernels:
    return _triton_kernels() if uses_triton(tensor) else reference


@functools.cache
def _triton_kernels() -> Kernels:
    from megatron_xent.kernels import gpu  # CPU builds of torch come without Triton

    return gpu
