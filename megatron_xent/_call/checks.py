"""Checks on tensor values, and other questions about them, which must not stall the GPU.

Each leaves a number on the device. The numbers are copied to pinned memory ahead of the GEMM, so
that reading them later waits only for work that is long done.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_xent._call.shard import Shard


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class ValueChecks:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._numbers: list[Tensor | int] = []
        self._agreements: dict[int, str] = {}
        self._messages: dict[str, tuple[int, Callable[[bool], str]]] = {}
        self._on_host: Tensor | None = None
        self._copied: torch.Event | None = None
        self._by_rank: list[list[int]] = []
        # A shard of another width would silently shift every later id.
        self.require_agreement(
            shard.width,
            "every rank of group must hold as many vocabulary rows (of weight, or columns of "
            "values), got {}: pad them and pass vocab_size",
        )
        self.require_agreement(
            shard.vocab_size, "vocab_size must be the same on every rank, got {}"
        )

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

        self._messages[name + rule] = len(self._numbers), message  # replaces an earlier backward's
        self._numbers.append(flag)

    def ask(self, number: Tensor | int) -> Callable[[], int]:
        """Send a number that is no error with the flags. Under graph capture it reads 0."""
        index = len(self._numbers)
        self._numbers.append(number)

        def answer() -> int:
            by_rank = self._by_rank or self._read()  # a later `send` brings the same number
            return by_rank[self._shard.rank][index] if by_rank else 0

        return answer

    def require_agreement(self, number: Tensor | int, complaint: str) -> None:
        """Make reading raise unless all ranks give this int32. Their numbers fill the `{}`."""
        if self._shard.ranks > 1:
            self._agreements[len(self._numbers)] = complaint
            self._numbers.append(number)

    def send(self, like: Tensor) -> None:
        """Start the numbers on their way. Under graph capture only the rows' NaN remains."""
        if is_capturing(like) or not self._numbers:
            return
        numbers = [
            number if isinstance(number, Tensor) else like.new_full((), number, dtype=torch.int32)
            for number in self._numbers
        ]
        stacked = numbers[0].view(1) if len(numbers) == 1 else torch.stack(numbers)
        self._on_host = self._shard.stack(stacked).to("cpu", non_blocking=True)
        if like.is_cuda:
            self._copied = torch.accelerator.current_stream(like.get_device()).record_event()

    def raise_if_flagged(self) -> None:
        by_rank = self._read()
        for index, message in self._messages.values():
            if any(numbers[index] for numbers in by_rank):
                raise ValueError(message(bool(by_rank[self._shard.rank][index])))
        self._messages = {}  # they hold the tensors that they would quote

    def _read(self) -> list[list[int]]:
        if self._on_host is not None:
            if self._copied is not None:
                self._copied.synchronize()
            self._by_rank, self._on_host = self._on_host.tolist(), None
        for index, complaint in self._agreements.items():
            numbers = [numbers[index] for numbers in self._by_rank]
            if len(set(numbers)) > 1:
                raise ValueError(complaint.format(numbers))
        return self._by_rank
