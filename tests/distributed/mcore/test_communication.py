"""The table in docs/design.md, counted on stock Megatron and on each schedule."""

import re

import pytest
import torch
import torch.distributed as dist

from tests.support.doc_samples import REPOSITORY
from tests.support.megatron_models import RANKS, SHARDED, needs_ranks, use_layout
from tests.support.traffic import Call, Wire

# isort: split
from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy

pytestmark = [
    needs_ranks,
    pytest.mark.usefixtures("megatron", "cheap_streaming"),
    pytest.mark.parametrize("sequence_parallel", [False, True]),
]

CALLS = {
    "keep": "keep",
    "recompute": "recompute",
    "stream": "stream",
    "stream, with a missed guess": "stream_and_miss",
    "keep, frozen head": "keep",
    "stream, frozen head": "stream_per_token",
}
DESIGN = (REPOSITORY / "docs" / "design.md").read_text("utf-8")
LINES = DESIGN.split("\n## Communication\n")[1].split("\n#")[0].splitlines()
_, _, *ROWS = (line.strip("| ").split("|") for line in LINES if line.startswith("|"))
TABLE = {name.strip(): [cell.strip() for cell in cells] for name, *cells in ROWS}


def stock_wire(call):
    use_layout(SHARDED)
    hidden, weight, _ = call.leaves
    config = ModelParallelConfig(
        tensor_model_parallel_size=RANKS, sequence_parallel=call.options["sequence_parallel"]
    )
    layer = ColumnParallelLinear(
        call.hidden_size, RANKS * len(weight), config=config, init_method=None, bias=False,
        skip_weight_param_allocation=True,
    )  # fmt: skip
    with Wire(call.hidden_size) as wire:
        loss = vocab_parallel_cross_entropy(layer(hidden, weight)[0], call.labels).sum()
        torch.autograd.grad(loss, [x for x in (hidden, weight) if x.requires_grad])
    return wire


def assert_documented(row, call, wire, chunks=0):
    with_split, without = TABLE[row][:3], [TABLE[row][3], 0, TABLE[row][4]]
    hidden_grad, hidden, collectives = with_split if call.options["sequence_parallel"] else without
    elements = call.tokens * call.hidden_size
    assert wire.sent["dX"] == int(hidden_grad) * elements
    assert wire.sent["X"] == int(hidden) * elements
    once, in_chunks, each = re.fullmatch(r"(\d+)( \+ (\d*)C)?", collectives).groups()
    assert wire.collectives == int(once) + (int(each or 1) * chunks if in_chunks else 0)


@pytest.mark.parametrize("row", [row for row in TABLE if row.startswith("Stock")])
def test_what_stock_sends(device, row, sequence_parallel):
    frozen = "frozen" in row
    call = Call(device, dist.group.WORLD, frozen=frozen, sequence_parallel=sequence_parallel)
    wire = stock_wire(call)
    assert_documented(row, call, wire)
    assert wire.sent["other"] == 24 * call.tokens


@pytest.mark.parametrize("row", [row for row in TABLE if not row.startswith("Stock")])
def test_no_schedule_sends_over_twice_stock_s_bytes_for_dx(device, row, sequence_parallel):
    frozen = "frozen" in row
    call = Call(device, dist.group.WORLD, frozen=frozen, sequence_parallel=sequence_parallel)
    wire, chunks = call.run(CALLS[row])
    assert wire.sent["dX"] <= 2 * stock_wire(call).sent["dX"]
    assert_documented(row, call, wire, chunks)
    passes = 2 if "missed" in row else 1
    census = wire.sent["other"] // RANKS - 64 * passes * call.tokens
    assert census // 1024 == 12
