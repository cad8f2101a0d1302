"""Brings a few integers from the GPU to the host, without waiting for kernels launched later."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_xent._inputs.shard import Shard

# Is given [ranks, numbers] on the host, raises if they show a fault, and returns those to keep.
Reader = Callable[[Tensor], list[list[int]]]


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class ReadBack:
    """Starts a copy to pinned memory. Reading waits only for the work that was queued before it.

    With a `shard`, every rank gets all ranks' numbers. Under CUDA-graph capture nothing is copied,
    and every number reads 0.
    """

    def __init__(
        self, numbers: Tensor, shard: Shard | None = None, reader: Reader | None = None
    ) -> None:
        self._rank, self._reader = 0, reader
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

    def raise_if_faulty(self) -> None:
        if self._reader is not None:
            self.by_rank()

    def last_of_each_rank(self) -> list[int]:
        """Ahead of any other read, and without the reader's checks. Empty during a capture."""
        if self._copied is not None:
            self._copied.synchronize()
        return [] if self._on_host is None else self._on_host[..., -1].view(-1).tolist()

    def own(self, index: int) -> int:
        return self.by_rank()[self._rank][index]

    def by_rank(self) -> list[list[int]]:
        if (numbers := self._on_host) is not None:
            if self._copied is not None:
                self._copied.synchronize()
            if self._reader is not None:
                self._by_rank = self._reader(torch.atleast_2d(numbers))
            else:
                self._by_rank = numbers.tolist() if numbers.dim() == 2 else [numbers.tolist()]
            self._on_host = None
        return self._by_rank
