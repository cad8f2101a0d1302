"""The peak of a step beyond its inputs, its gradients and its tensors of N·H entries.

A plain peak, less the gradients, would hide what forward frees before the gradients exist. Here
each of them is left out only while it is alive.
"""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_xent._self_check.timing import Step
from scripts.benchmark.inputs import Inputs


class _Peaks(TorchDispatchMode):
    """Notes the allocator's peak in each operation, and which of the step's storages are alive."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._given = set(_storages([inputs.hidden, inputs.weight, inputs.labels]))
        self._alive: dict[StorageWeakRef, Tensor] = {}  # as meta tensors, which hold no memory
        self.noted: list[tuple[int, dict[StorageWeakRef, Tensor]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = func(*args, **(kwargs or {}))
        alive = {key: it for key, it in self._alive.items() if not key.expired()}
        for key, tensor in _storages(result).items():
            if key not in self._given and key not in alive:
                alive[key] = torch.empty(tensor.numel(), dtype=tensor.dtype, device="meta")
        self._alive = alive
        self.noted.append((torch.cuda.max_memory_allocated(), alive))
        return result


def _storages(tree: object) -> dict[StorageWeakRef, Tensor]:
    dense = (it for it in tree_leaves(tree) if isinstance(it, Tensor) and not it.is_sparse)
    return {StorageWeakRef(it.untyped_storage()): it for it in dense}


def working_bytes(inputs: Inputs, step: Step) -> int:
    before = torch.cuda.memory_allocated()
    with _Peaks(inputs) as peaks:
        gradients = set(_storages(step()))

    def left_out(alive: dict[StorageWeakRef, Tensor]) -> int:
        size = inputs.hidden.numel()
        return sum(it.nbytes for key, it in alive.items() if key in gradients or it.numel() == size)

    return max(peak - left_out(alive) for peak, alive in peaks.noted) - before
