"""What the GPU and the software under a tensor can do. It can be imported without Triton."""

import functools
import re

import torch
from torch import Tensor

OLDEST_TRITON = 3, 4
_H20_SMS = 78  # no other Hopper has so many, and clouds change the names


def is_for_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype != torch.float64


def machine_obstacle(tensor: Tensor) -> str | None:
    """Why the Triton kernels can't run on this tensor's GPU. None if they can, or needn't."""
    return _obstacle(tensor.device) if is_for_triton(tensor) else None


def require_kernels(hidden: Tensor) -> None:
    """For a fused product, which in plain torch would be slower than the stock layer."""
    if obstacle := machine_obstacle(hidden):
        raise RuntimeError(
            f"megatron_xent: {obstacle}. Compute the logits yourself and pass DenseLogits, "
            "which runs in plain torch here."
        )


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    # First, since ROCm calls its devices "cuda", and gives gfx942 a Hopper's major version.
    if torch.version.hip is not None:
        return "the kernels need an NVIDIA GPU, but this is a ROCm build of torch"
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        return f"the kernels need sm_80 or later, but {gpu.name} is sm_{gpu.major}{gpu.minor}"
    needed = "the kernels need Triton {}.{} or later".format(*OLDEST_TRITON)
    try:
        from triton import __version__ as version
    except ImportError as error:
        return f"{needed}, which can't be imported ({error})"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
        return f"{needed}, but this is {version}"
    return None


@functools.cache
def tensor_core_slowdown(device: torch.device) -> int:
    """How many times as long as on an H100 a GEMM takes, for a Hopper. Anything else gets 1.

    It comes from the model of the GPU and not from a timing, so that ranks agree on it.
    """
    if device.type != "cuda":
        return 1
    gpu = torch.cuda.get_device_properties(device)
    return 5 if (gpu.major, gpu.multi_processor_count) == (9, _H20_SMS) else 1
