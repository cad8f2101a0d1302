"""Checks on tensor values. Each leaves a flag on the device, which the host reads later."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.read_back import ReadBack
from megatron_xent._inputs.shard import Shard


class Rule(NamedTuple):
    name: str
    demand: str
    values: Tensor
    find_bad: Callable[[], Tensor]  # a mask of the values that break it

    def complaint(self, on_this_rank: bool) -> str:
        if not on_this_rank:
            return f"{self.name} {self.demand}, but another rank's does not"
        index = self.find_bad().nonzero()[0].tolist()
        return f"{self.name} {self.demand}, got {self.values[tuple(index)].item()} at index {index}"


class Checks:
    """Ranks share their flags, so that all of them raise."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._unsent: list[Rule] = []
        self._flags: list[Tensor] = []  # of the unsent rules
        self._sent: list[tuple[Rule, ReadBack, int]] = []
        self._late_census: ReadBack | None = None

    def add(self, name: str, demand: str, values: Tensor, bad: Tensor) -> None:
        """Flag the entries of `values` where `bad` is set."""
        self.add_flagged([Rule(name, demand, values, lambda: bad)], bad.any().view(1))

    def add_flagged(self, rules: list[Rule], flags: Tensor) -> None:
        """`flags` says for each rule whether any value breaks it."""
        self._unsent += rules
        self._flags.append(flags)

    def add_sent(self, rule: Rule, flags: ReadBack, index: int) -> None:
        self._sent.append((rule, flags, index))

    def add_census(self, census: ReadBack) -> None:
        """One that forward does not wait for."""
        self._late_census = census

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self) -> None:
        if self._unsent:
            flags = torch.cat(self._flags) if len(self._flags) > 1 else self._flags[0]
            read_back = ReadBack(flags.long(), self._shard)
            for index, rule in enumerate(self._unsent):
                self.add_sent(rule, read_back, index)
            self._unsent, self._flags = [], []

    def raise_if_flagged(self) -> None:
        if self._late_census is not None:
            self._late_census.raise_if_faulty()
        for rule, flags, index in self._sent:
            for numbers in flags.by_rank():
                if numbers[index]:
                    raise ValueError(rule.complaint(bool(flags.own(index))))
        self._sent = []  # the rules hold tensors
