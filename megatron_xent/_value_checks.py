"""Checks on tensor values, and other questions about them, which must not stall the GPU.

Each leaves a number on the device. The numbers are copied to pinned memory ahead of the GEMM, so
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
        self._numbers: list[Tensor] = []
        self._messages: dict[str, tuple[int, Callable[[bool], str]]] = {}
        self._on_host: Tensor | None = None
        self._copied: torch.Event | None = None
        self._by_rank: list[list[int]] = []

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

    def ask(self, number: Tensor, must_agree_on: str | None = None) -> Callable[[], int]:
        """Send a number that is no error with the flags. Under graph capture it reads 0."""
        index = len(self._numbers)
        self._numbers.append(number)

        def answer() -> int:
            answers = [numbers[index] for numbers in self._by_rank or self._read()]
            if must_agree_on and len(set(answers)) > 1:
                raise ValueError(
                    f"labels and loss_mask must be the same on every rank of group, "
                    f"but they leave {answers} {must_agree_on}"
                )
            return answers[self._shard.rank] if answers else 0

        return answer

    def send(self, like: Tensor) -> None:
        """Start the numbers on their way. Under graph capture only the rows' NaN remains."""
        shard, numbers = self._shard, self._numbers
        if is_capturing(like):
            return
        if shard.ranks > 1:
            # A shard of another width would silently shift every later id.
            sizes = shard.width, shard.vocab_size
            numbers = [*numbers, *(like.new_full((), size, dtype=torch.int32) for size in sizes)]
        if numbers:
            stacked = numbers[0].view(1) if len(numbers) == 1 else torch.stack(numbers)
            self._on_host = shard.stack(stacked).to("cpu", non_blocking=True)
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
        if len(self._by_rank) > 1:
            *_, widths, vocab_sizes = map(list, zip(*self._by_rank, strict=True))
            if len(set(widths)) > 1:
                raise ValueError(
                    f"every rank of group must hold as many vocabulary rows (of weight, or columns "
                    f"of values), got {widths}: pad them and pass vocab_size"
                )
            if len(set(vocab_sizes)) > 1:
                raise ValueError(f"vocab_size must be the same on every rank, got {vocab_sizes}")
        return self._by_rank
