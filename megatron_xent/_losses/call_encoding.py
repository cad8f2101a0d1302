"""A call of a public function as what an operator can take: text, tensors and numbers.

`encode` runs under torch.compile's tracer, so it keeps to the Python that the tracer knows.
"""

import dataclasses
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

from megatron_xent._inputs.logits import LOGITS
from megatron_xent._inputs.tensor_kinds import check_kind
from megatron_xent._targets import Probabilities, Support, TopK

RECORDS = (*LOGITS, Probabilities, Support, TopK)
_RECORDS_BY_NAME = {record.__name__: record for record in RECORDS}
_FIELDS = {it.__name__: tuple(field.name for field in dataclasses.fields(it)) for it in RECORDS}
_CONSTANTS = {"None": None, "True": True, "False": False}


def encode(name: str, value: object, tensors: list[Tensor], numbers: list[Any]) -> list[str]:
    """Words that describe `value`, whose tensors and numbers are appended to the two lists."""
    if isinstance(value, Tensor):
        check_kind(name, value)
        tensors.append(value)
        return ["leaf" if value.requires_grad else "tensor"]
    if isinstance(value, RECORDS):
        # Not `dataclasses.fields`, which a guard would call again in every step.
        fields = {name: getattr(value, name) for name in _FIELDS[type(value).__name__]}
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


class Inputs(NamedTuple):
    tensors: Iterator[Tensor]
    numbers: Iterator[Any]


Decoder = Callable[[Inputs], Any]


def decoder_of(words: Iterator[str], trains: list[bool]) -> Decoder:
    """Parses once what `encode` wrote. `trains` gets whether each tensor required grad."""
    match next(words):
        case "leaf" | "tensor" as kind:
            trains.append(kind == "leaf")
            return lambda inputs: next(inputs.tensors)
        case "number":
            return lambda inputs: next(inputs.numbers)
        case "record":
            record, fields = _RECORDS_BY_NAME[next(words)], decoder_of(words, trains)
            return lambda inputs: record(**fields(inputs))
        case "keywords":
            items = {next(words): decoder_of(words, trains) for _ in range(int(next(words)))}
            return lambda inputs: {key: item(inputs) for key, item in items.items()}
        case "group":
            name: Any = next(words)
            return lambda inputs: distributed_c10d._resolve_process_group(name)
        case word:
            constant = next(words) if word == "text" else _CONSTANTS[word]
            return lambda inputs: constant
