"""Constants as constexprs, which is how a kernel must see them."""

from collections import namedtuple
from enum import IntEnum
from typing import Any

import triton.language as tl

from megatron_xent.kernels import divergences, tables
from megatron_xent.kernels.divergences import Kind
from megatron_xent.kernels.listed import Fault
from megatron_xent.kernels.tables import Census, Coefficient, Match, Softmax, Summary


class _Fields(tl.constexpr):
    """An enum for kernels, which can't read a class. Its members enter their cache key."""

    def __getattr__(self, name: str) -> int:
        if not name.isupper():
            raise AttributeError(name)
        return getattr(self.value, name)


def fields(enum: type[IntEnum]) -> Any:
    record: Any = namedtuple("record", list(enum.__members__))  # type: ignore[misc]
    return _Fields(record(*map(int, enum)))


CENSUS, SUMMARY, SOFTMAX = fields(Census), fields(Summary), fields(Softmax)
COEFFICIENT, MATCH, KINDS = fields(Coefficient), fields(Match), fields(Kind)
FAULT = fields(Fault)

INF = tl.constexpr(float("inf"))
LOG2E, LN2 = tl.constexpr(tables.LOG2E), tl.constexpr(tables.LN2)
NO_LABEL, IGNORED, BAD = map(tl.constexpr, (tables.NO_LABEL, tables.IGNORED, tables.BAD))
SKIP_ONE_IN, SLOT_RANGE = tl.constexpr(tables.SKIP_ONE_IN), tl.constexpr(tables.SLOT_RANGE)
LOG2_OF_ZERO = tl.constexpr(divergences.LOG_OF_ZERO * tables.LOG2E)

# Stands for -inf where it will be multiplied by a probability of 0.
FLOOR = tl.constexpr(-1e30)
