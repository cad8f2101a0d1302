"""A call of a public function as what an operator can take: text, tensors and numbers.

`encode` runs under torch.compile's tracer, so it keeps to the Python that the tracer knows.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

from megatron_xent._inputs.logits import LOGITS
from megatron_xent._inputs.tensor_kinds import check_kind
from megatron_xent._targets import Probabilities, Support, TopK

RECORDS = (*LOGITS, Probabilities, Support, TopK)
_RECORDS_BY_NAME = {record.__name__: record for record in RECORDS}
_CONSTANTS = {"None": None, "True": True, "False": False}


def encode(name: str, value: object, tensors: list[Tensor], numbers: list[Any]) -> list[str]:
    """Words that describe `value`, whose tensors and numbers are appended to the two lists."""
    if isinstance(value, Tensor):
        check_kind(name, value)
        tensors.append(value)
        return ["leaf" if value.requires_grad else "tensor"]
    if isinstance(value, RECORDS):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if fields.get("_stamped") is not None:
            fields["_stamped"] = {name: True for name in fields["_stamped"]}
        return ["record", type(value).__name__, *encode(name, fields, tensors, numbers)]
    if isinstance(value, dict):
        words = ["keywords", str(len(value))]
        for key, item in value.items():
            words += [key, *encode(key, item, tensors, numbers)]
        return words
    if isinstance(value, ProcessGroup):
        return ["None"] if value.size() == 1 else ["group", value.group_name]
    if isinstance(value, str):
        return ["text", value]
    if value is None or isinstance(value, bool):
        return [str(value)]
    if not isinstance(value, (Integral, float)):
        raise TypeError(
            f"megatron_xent: {name} has type {type(value).__name__}, which a graph can't take"
        )
    numbers.append(value)
    return ["number"]


def decode(
    words: Sequence[str], tensors: list[Tensor], numbers: Sequence[Any], needed: Sequence[int]
) -> tuple[Any, list[Tensor]]:
    """What was encoded, and the tensors in it, which have no history.

    Those at the indices `needed` require grad even if they did not when the call was recorded.
    """
    word_stream, tensor_stream, number_stream = iter(words), iter(tensors), iter(numbers)
    leaves: list[Tensor] = []

    def read(stream: Iterator[str]) -> Any:
        match next(stream):
            case "leaf" | "tensor" as kind:
                trains = kind == "leaf" or len(leaves) in needed
                leaves.append(next(tensor_stream).detach().requires_grad_(trains))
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
