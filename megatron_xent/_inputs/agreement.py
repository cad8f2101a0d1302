"""Sends the census, and with it the arguments that every rank of the group must share.

Ranks that differ in a size would start different collectives. Ranks that differ in a value would
merge the statistics of different problems into one plausible loss.
"""

import zlib
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_xent._inputs.logits import LOGITS, LinearLogits, token_shape
from megatron_xent._inputs.read_back import ReadBack, is_capturing
from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.stamp import raise_if_overwritten
from megatron_xent.kernels.blocks import scattered_rows
from megatron_xent.kernels.machine import tensor_core_slowdown
from megatron_xent.kernels.sizes import ceil_div
from megatron_xent.kernels.tables import IGNORED, Census

_SAMPLE = 1024  # fp32 entries of each tensor
_SAME = "must be the same on every rank of group"
_LABELS = f"labels and loss_mask {_SAME}, but they"
_OF_THE_CENSUS = (
    (Census.COUNT, f"{_LABELS} leave {{}} tokens that are not ignored"),
    (Census.DIGEST, f"{_LABELS} differ"),
)


class Sampled(NamedTuple):
    """A tensor that ranks compare by a sample."""

    values: Tensor | None  # [..., K], usually in the tokens' shape
    width: int  # entries that are taken of a token
    tolerance: float  # for their norm


def activations(values: Tensor | None) -> Sampled:
    """Each rank has its own copy of a model's norms, and those may drift by a rounding or two."""
    return Sampled(values, 32, 2.0**-4)


def numbers(values: Tensor | None) -> Sampled:
    return Sampled(None if values is None else values[..., None], 1, 2.0**-10)


def integers(values: Tensor | None) -> Sampled:
    return numbers(values)._replace(tolerance=0)


def lists(values: Tensor | None) -> Sampled:
    return Sampled(values, 8, 0)


class Shared(NamedTuple):
    """By the names that an error gives. The names must not depend on a rank's arguments."""

    sizes: dict[str, int] = {}
    options: dict[str, object] = {}  # compared as they print
    tensors: dict[str, Sampled] = {}

    def also(self, other: "Shared") -> "Shared":
        sizes, options, tensors = other
        return Shared(self.sizes | sizes, self.options | options, self.tensors | tensors)


def shared_of(logits: object, prefix: str = "") -> Shared:
    """What all ranks must share of these logits. Anything else gives the same names, unset."""
    hidden = each = temperature = softcap = None
    if isinstance(logits, LOGITS):
        softcap = logits.softcap and float(logits.softcap)
        if isinstance(logits.temperature, Tensor):
            each = logits.temperature.to(logits.device).expand(token_shape(logits))
        else:
            temperature = float(logits.temperature)
    is_sliced = isinstance(logits, LinearLogits) and bool(logits.sequence_parallel)
    if isinstance(logits, LinearLogits) and not is_sliced:
        hidden = logits.hidden
    options = {"temperature": temperature, "softcap": softcap, "sequence_parallel": is_sliced}
    return Shared(
        {},
        {prefix + name: value for name, value in options.items()},
        {f"{prefix}hidden": activations(hidden), f"{prefix}temperature": numbers(each)},
    )


def send_census(
    census: Tensor,
    ids: Tensor,
    shape: tuple[int, ...],
    shard: Shard,
    budget: int,
    shared: Shared,
    is_stamped: bool,
    note: int = 0,
) -> ReadBack:
    """In one collective. Reading it raises on every rank if they differ.

    `ids` are the tokens' labels, which have `shape` in the caller's tensors.
    """
    if shard.ranks == 1 or is_capturing(census):
        return ReadBack(census, None, partial(_read, [], {}) if is_stamped else None)
    options = ", ".join([f"{name}={value}" for name, value in shared.options.items()])
    # FP8's plan depends on the GPU, and the number of streamed chunks on the plan.
    slowdown = tensor_core_slowdown(census.device) if shared.sizes.get("fp8_backward") else 0
    sizes = {
        "every rank of group must hold as many vocabulary rows (of weight, or columns of values), "
        "got {}: pad them and pass vocab_size": shard.width,
        "vocab_size must be the same on every rank, got {}": shard.vocab_size,
        f"labels {_SAME}, but they have {{}} tokens": ids.numel(),
        f"memory_budget {_SAME}, got {budget} here": min(budget, 2**62),
        **{f"{name} {_SAME}, got {{}}": int(size) for name, size in shared.sizes.items()},
        f"with fp8_backward, the GPU {_SAME}, but their GEMMs' times are as {{}}": slowdown,
        f"the options {_SAME}, got {options} here": zlib.crc32(options.encode()),
    }
    own = torch.tensor([*sizes.values(), note], device="cpu", pin_memory=census.is_cuda)
    samples = _take_samples([*shared.tensors.values()], ids, shape)
    own = own.to(census.device, non_blocking=True)
    parts = census, own[:-1], samples.view(-1).view(torch.int64), own[-1:]
    kinds = {name: it._replace(values=None) for name, it in shared.tensors.items()}
    return ReadBack(torch.cat(parts), shard, partial(_read, [*sizes], kinds))


def _take_samples(tensors: list[Sampled], ids: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A row for each tensor: evenly spaced entries of scattered tokens that are not ignored."""
    samples = ids.new_zeros(len(tensors), _SAMPLE, dtype=torch.float32)
    tokens = None
    for index, (values, width, _) in enumerate(tensors):
        if values is None or not values.numel() or values.device != ids.device:
            continue
        entries = values.detach()[..., :: ceil_div(values.shape[-1], width)]
        entries = entries.reshape(-1, entries.shape[-1]).float()
        out = samples[index].view(-1, width)[:, : entries.shape[1]]
        if values.shape[:-1] != shape:
            out.copy_(entries[scattered_rows(len(out), len(entries), ids.device)])
            continue
        if tokens is None:
            counts = (ids != IGNORED).cumsum(0)
            wanted = scattered_rows(_SAMPLE, counts[-1].clamp(min=1), ids.device)
            tokens = torch.searchsorted(counts[:-1], wanted, right=True)
        out.copy_(entries[tokens[: len(out)]].where(counts[-1] > 0, 0))
    return samples


def _read(complaints: list[str], kinds: dict[str, Sampled], table: Tensor) -> list[list[int]]:
    """A row for each rank: its census, a number for each complaint, its samples, and its note."""
    listed = len(Census) + len(complaints)
    by_rank = table[:, :listed].tolist()
    for row in by_rank:
        raise_if_overwritten(row[Census.OVERWRITTEN])
    for index, complaint in (*enumerate(complaints, len(Census)), *_OF_THE_CENSUS):
        found = [row[index] for row in by_rank]
        if len(set(found)) > 1:
            raise ValueError(complaint.format(found))
    if torch.equal(table[1:, listed:-1], table[:-1, listed:-1]):
        return by_rank
    samples = table[:, listed:-1].contiguous().view(torch.float32).split(_SAMPLE, 1)
    for (name, kind), sample in zip(kinds.items(), samples, strict=True):
        tokens = sample.unflatten(1, (-1, kind.width)).double()
        if ((tokens - tokens[0]).norm(dim=2) > kind.tolerance * tokens[0].norm(dim=1)).any():
            raise ValueError(f"{name} {_SAME}, but its values differ")
    return by_rank
