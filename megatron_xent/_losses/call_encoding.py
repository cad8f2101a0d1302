"""A call of a public function as what an operator can take: text, tensors and numbers.

`encode` runs under torch.compile's tracer, so it keeps to the Python that the tracer knows.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

from megatron_xent._call.logits import LOGITS
from megatron_xent._targets import Probabilities, Support, TopK

_RECORDS = (*LOGITS, Probabilities, Support, TopK)
_RECORDS_BY_NAME = {record.__name__: record for record in _RECORDS}
_CONSTANTS = {"None": None, "True": True, "False": False}


def encode(value: object, tensors: list[Tensor], numbers: list[Any]) -> list[str]:
    """Words that describe `value`, whose tensors and numbers are appended to the two lists."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["leaf" if value.requires_grad else "tensor"]
    if isinstance(value, _RECORDS):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ["record", type(value).__name__, *encode(fields, tensors, numbers)]
    if isinstance(value, dict):
        words = ["keywords", str(len(value))]
        for name, item in value.items():
            words += [name, *encode(item, tensors, numbers)]
        return words
    if isinstance(value, ProcessGroup):
        return ["None"] if value.size() == 1 else ["group", value.group_name]
    if isinstance(value, str):
        return ["text", value]
    if value is None or isinstance(value, bool):
        return [str(value)]
    if not isinstance(value, (Integral, float)):
        raise TypeError(f"an argument of megatron_xent has the type {type(value).__name__}")
    numbers.append(value)
    return ["number"]


def decode(
    words: Sequence[str], tensors: list[Tensor], numbers: Sequence[Any]
) -> tuple[Any, list[Tensor]]:
    """What was encoded, and the tensors in it, which have no history."""
    word_stream, tensor_stream, number_stream = iter(words), iter(tensors), iter(numbers)
    leaves: list[Tensor] = []

    def read(stream: Iterator[str]) -> Any:
        match next(stream):
            case "leaf" | "tensor" as kind:
                leaves.append(next(tensor_stream).detach().requires_grad_(kind == "leaf"))
                return leaves[-1]
            case "record":
                return _RECORDS_BY_NAME[next(stream)](**read(stream))
            case "keywords":
                return {next(stream): read(stream) for _ in range(int(next(stream)))}
            case "group":
                return distributed_c10d._resolve_process_group(next(stream))  # type: ignore[arg-type]
            case "text":
                return next(stream)
            case "number":
                return next(number_stream)
            case constant:
                return _CONSTANTS[constant]

    return read(word_stream), leaves
