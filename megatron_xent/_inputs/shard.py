"""This rank's part of the vocabulary, and the collectives that join the parts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

Pending = Callable[[], Tensor]  # waits for a collective and returns its result


class Shard(NamedTuple):
    group: dist.ProcessGroup | None
    rank: int
    ranks: int
    width: int  # columns on every rank, padding included
    vocab_size: int
    first_id: int
    columns: int  # this rank's real ones; there may be none
    most_columns: int  # rank 0's real ones; plans use this, so that all ranks make the same

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, width: int, vocab_size: int | None) -> "Shard":
        if group is None:
            return _without_group(0, 1, width, vocab_size)
        return cls(group, *_without_group(group.rank(), group.size(), width, vocab_size)[1:])

    def ids_of(self, rank: int) -> range:
        """The real ids that `rank` holds."""
        first, last = rank * self.width, (rank + 1) * self.width
        return range(min(first, self.vocab_size), min(last, self.vocab_size))

    def stack(self, part: Tensor) -> Tensor:
        """[ranks, ...]. Merging this in rank order, unlike an all-reduce, has a fixed result."""
        return self.start_gather(part.unsqueeze(0))()

    def start_gather(self, part: Tensor) -> Pending:
        """Concatenate every rank's `part` along dimension 0."""
        if self.ranks == 1:
            return lambda: part
        whole = part.new_empty(self.ranks * len(part), *part.shape[1:])
        return self._start(dist.all_gather_into_tensor, whole, part.contiguous())

    def start_sum(self, part: Tensor) -> Pending:
        """Sum over ranks, in place."""
        return (lambda: part) if self.ranks == 1 else self._start(dist.all_reduce, part)

    def start_sum_and_scatter(self, part: Tensor) -> Pending:
        """Sum over ranks, leaving each its slice of dimension 0."""
        mine = part.new_empty(len(part) // self.ranks, *part.shape[1:])
        return self._start(dist.reduce_scatter_tensor, mine, part)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send and receive so many rows for each rank. A rank that has none must call it too."""
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=self.group)
        return out

    def _start(
        self, collective: Callable[..., dist.Work | None], out: Tensor, *inputs: Tensor
    ) -> Pending:
        work = collective(out, *inputs, group=self.group, async_op=True) if out.numel() else None

        def wait() -> Tensor:
            if work is not None:
                work.wait()
            return out

        return wait


@functools.lru_cache(maxsize=64)  # which must not keep a group alive
def _without_group(rank: int, ranks: int, width: int, vocab_size: int | None) -> Shard:
    size, first_id = int(vocab_size or ranks * width), rank * width
    columns = min(max(size - first_id, 0), width)
    return Shard(None, rank, ranks, width, size, first_id, columns, min(size, width))
