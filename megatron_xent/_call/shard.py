"""This rank's part of the vocabulary, and the collectives that join the parts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

Pending = Callable[[], Tensor]  # waits for a collective and returns its result


@dataclass(frozen=True)
class Shard:
    group: dist.ProcessGroup | None
    rank: int
    ranks: int
    width: int  # columns on every rank, padding included
    vocab_size: int

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, width: int, vocab_size: int | None) -> "Shard":
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        return cls(group, rank, ranks, width, int(vocab_size or ranks * width))

    @property
    def first_id(self) -> int:
        return self.rank * self.width

    @property
    def columns(self) -> int:
        """This rank's real columns. There may be none."""
        return min(max(self.vocab_size - self.first_id, 0), self.width)

    @property
    def most_columns(self) -> int:
        """Rank 0's real columns. Plans use this, so that all ranks make the same one."""
        return min(self.vocab_size, self.width)

    def stack(self, part: Tensor) -> Tensor:
        """[ranks, ...]. Merging this in rank order, unlike an all-reduce, has a fixed result."""
        return self.start_gather(part[None])()

    def sum_in_order(self, part: Tensor) -> Tensor:
        first, *others = self.stack(part)
        return sum(others, first)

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

    def _start(
        self, collective: Callable[..., dist.Work | None], out: Tensor, *inputs: Tensor
    ) -> Pending:
        work = collective(out, *inputs, group=self.group, async_op=True) if out.numel() else None

        def wait() -> Tensor:
            if work is not None:
                work.wait()
            return out

        return wait
