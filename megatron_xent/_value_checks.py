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
        self._messages: dict[int, Callable[[bool], str]] = {}
        self._answers: list[int] = []
        self._on_host: Tensor | None = None
        self._copied: torch.Event | None = None

    def add(self, name: str, rule: str, values: Tensor, bad: Tensor) -> None:
        """Flag the entries of `values` where `bad` is set."""
        self.add_flag(name, rule, values, lambda: bad, bad.any())

    def add_flag(
        self, name: str, rule: str, values: Tensor, find_bad: Callable[[], Tensor], flag: Tensor
    ) -> None:
        def message(on_this_rank: bool) -> str:
            if not on_this_rank:
                return f"{name} {rule}, but another rank's does not"
            index = find_bad().nonzero()[0].tolist()
            return f"{name} {rule}, got {values[tuple(index)].item()} at index {index}"

        self._messages[len(self._flags)] = message
        self._flags.append(flag)

    def ask(self, flag: Tensor | None) -> Callable[[], bool]:
        """Send a flag that is no error with the rest. It reads False until they have been read."""
        if flag is None:
            return bool
        index = len(self._flags)
        self._flags.append(flag)
        return lambda: bool(self._answers and self._answers[index])

    def send(self, like: Tensor) -> None:
        """Start the flags on their way. Under graph capture only the rows' NaN remains."""
        shard = self._shard
        if is_capturing(like) or (not self._flags and shard.ranks == 1):
            return
        flags = self._flags
        if shard.ranks > 1:
            # A shard of another width would silently shift every later id.
            flags = [*flags, like.new_full((), shard.width, dtype=torch.int64)]
        stacked = flags[0].view(1) if len(flags) == 1 else torch.stack(flags)
        self._on_host = shard.stack(stacked).to("cpu", non_blocking=True)
        if like.is_cuda:
            self._copied = torch.accelerator.current_stream(like.get_device()).record_event()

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
        for index, message in self._messages.items():
            if any(flags[index] for flags in by_rank):
                raise ValueError(message(by_rank[self._shard.rank][index]))
        self._on_host, self._flags, self._messages = None, [], {}
        self._answers = by_rank[self._shard.rank]
