"""Checks on tensor values, which must not stall the GPU.

Each check sets a flag on the device. The flags are copied to pinned memory ahead of the GEMM, so
that reading them later waits only for work that is long done.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_xent._shard import Shard


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class ValueChecks:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._flags: list[Tensor] = []
        self._messages: list[Callable[[bool], str]] = []
        self._on_host: Tensor | None = None
        self._copied: torch.cuda.Event | None = None

    def add(self, name: str, rule: str, values: Tensor, bad: Tensor) -> None:
        """Flag the entries of `values` where `bad` is set."""

        def message(on_this_rank: bool) -> str:
            if not on_this_rank:
                return f"{name} {rule}, but another rank's does not"
            index = bad.nonzero()[0].tolist()
            return f"{name} {rule}, got {values[tuple(index)].item()} at index {index}"

        self._flags.append(bad.any())
        self._messages.append(message)

    def send(self, like: Tensor) -> None:
        """Start the flags on their way. Under graph capture only the rows' NaN remains."""
        shard = self._shard
        if is_capturing(like) or (not self._flags and shard.ranks == 1):
            return
        flags = self._flags
        if shard.ranks > 1:
            # A shard of another width would silently shift every later id.
            flags = [*flags, like.new_full((), shard.width, dtype=torch.int64)]
        stacked = flags[0][None] if len(flags) == 1 else torch.stack(flags)
        self._on_host = shard.stack(stacked).to("cpu", non_blocking=True)
        if like.is_cuda:
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(like.device))

    def raise_if_flagged(self) -> None:
        if self._on_host is None:
            return
        if self._copied is not None:
            self._copied.synchronize()
        by_rank = self._on_host.tolist()
        if self._shard.ranks > 1 and len(set(widths := [flags[-1] for flags in by_rank])) > 1:
            raise ValueError(
                f"every rank of group must hold as many vocabulary rows (of weight, or columns of "
                f"values), got {widths}: pad them and pass vocab_size"
            )
        for index, message in enumerate(self._messages):
            if any(flags[index] for flags in by_rank):
                raise ValueError(message(by_rank[self._shard.rank][index]))
        self._on_host, self._flags, self._messages = None, [], []
