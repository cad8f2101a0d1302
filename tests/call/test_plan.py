"""Plans stay within their budget, and keep as much as fits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_xent._plan.budget import Demand, Scratch, make_plan
from megatron_xent._plan.streaming import Traffic, faster_stream
from megatron_xent.kernels.sizes import MIB, SLAB_STEP

SCRATCH = Scratch(((12, 256),))


def plan(rows, columns, budget, can_keep=True):
    return make_plan(Demand(rows, columns, budget, SCRATCH, 2, can_keep))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 200000), st.integers(1, 300000), st.integers(8, 36), st.booleans())
def test_a_plan_fits_or_says_what_would(rows, columns, budget_bits, can_keep):
    budget = 1 << budget_bits
    try:
        made = plan(rows, columns, budget, can_keep)
    except ValueError as error:
        budget = int(str(error).split()[-2])
        assert budget > 1 << budget_bits
        made = plan(rows, columns, budget, can_keep)
    row_bytes = SCRATCH.row_bytes(columns)
    tallest = max((c.stop - c.start for c in made.chunks(rows, columns)), default=0)
    assert made.slab_bytes >= 2 * rows * made.slab_columns
    assert made.slab_bytes + max(tallest, 1) * row_bytes <= budget
    sum_bytes = 4 * 64 * columns
    if stream := faster_stream(made, sum_bytes):
        assert stream.chunk.kept_columns == columns and stream.chunk_rows < rows
        assert sum_bytes + stream.chunk.slab_bytes + stream.chunk.scratch_bytes <= budget
    assert made.slab_columns == columns or made.slab_columns % SLAB_STEP == 0 < made.slab_columns
    assert made.kept_columns == (made.slab_columns if can_keep else 0)
    if can_keep and made.kept_columns < columns:
        assert made.slab_bytes + made.scratch_bytes + 2 * rows * SLAB_STEP > budget


def test_the_budget_that_the_error_names_fills_the_gpu():
    with pytest.raises(ValueError, match="too small") as caught:
        plan(4096, 65536, 1000)
    made = plan(4096, 65536, int(str(caught.value).split()[-2]))
    assert len(made.chunks(4096, 65536)) <= 4 and made.slab_columns >= 8192


@pytest.mark.parametrize(
    ("budget", "text"),
    [(4096, "keep schedule, 2051 MiB"), (256, "recompute schedule (11% kept), 256 MiB")],
)
def test_a_plan_describes_itself(budget, text):
    assert str(plan(8192, 128256, budget * MIB)) == text


def streams(rows, hidden_size, columns, budget, traffic=None, frozen=False):
    sum_bytes = 0 if frozen else 4 * hidden_size * columns
    return faster_stream(plan(rows, columns, budget * MIB), sum_bytes, False, traffic) is not None


def test_each_chunk_s_collectives_count_against_streaming():
    """A head so small that a chunk's GEMM takes about as long as two collectives."""
    head = 65536, 512, 8192, 96
    assert streams(*head) and streams(*head, Traffic(1, 0, 512))
    assert not streams(*head, Traffic(2, 0, 512))


def test_sending_dx_counts_only_where_recomputing_would_hide_it():
    rows, hidden_size = 131072, 4096
    traffic = Traffic(1, 4 * rows * hidden_size * 7 // 8, hidden_size)
    nearly_fits = rows, hidden_size, 16384, 3700
    assert streams(*nearly_fits, traffic._replace(hidden_grad_bytes=0))
    assert not streams(*nearly_fits, traffic)
    assert streams(*nearly_fits, traffic, frozen=True)
    assert streams(rows, hidden_size, 16384, 1024, traffic)
