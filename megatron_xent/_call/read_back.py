"""Brings a few integers from the GPU to the host, without waiting for kernels launched later."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_xent._call.shard import Shard


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class ReadBack:
    """Starts a copy to pinned memory. Reading waits only for the work that was queued before it.

    With a `shard`, every rank gets all ranks' numbers, and reading raises if they differ at an
    index of `agreements`. Under CUDA-graph capture nothing is copied, and every number reads 0.
    """

    def __init__(
        self,
        numbers: Tensor,
        shard: Shard | None = None,
        agreements: Sequence[tuple[int, str]] = (),
    ) -> None:
        self._rank, self._agreements = 0, agreements
        self._on_host: Tensor | None = None
        self._copied: torch.Event | None = None
        self._by_rank: list[list[int]] = []
        if is_capturing(numbers):
            self._by_rank = [[0] * len(numbers)]
            return
        if shard is not None and shard.ranks > 1:
            self._rank, numbers = shard.rank, shard.stack(numbers)
        self._on_host = numbers.to("cpu", non_blocking=True)
        if numbers.is_cuda:
            self._copied = torch.accelerator.current_stream(numbers.get_device()).record_event()

    @property
    def is_read(self) -> bool:
        """Whether the host has already waited. This never depends on the GPU's timing."""
        return self._on_host is None

    def own(self, index: int) -> int:
        return self.by_rank()[self._rank][index]

    def by_rank(self) -> list[list[int]]:
        if self._on_host is not None:
            if self._copied is not None:
                self._copied.synchronize()
            numbers = self._on_host.tolist()
            self._by_rank = numbers if self._on_host.dim() == 2 else [numbers]
            self._on_host = None
        for index, complaint in self._agreements:
            found = [numbers[index] for numbers in self._by_rank]
            if len(set(found)) > 1:
                raise ValueError(complaint.format(found))
        return self._by_rank
