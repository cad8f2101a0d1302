"""The two gathering products, and the draws, on both back ends against dense fp64."""

import pytest
import torch

from megatron_xent.kernels import gpu, reference
from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.sparse import NO_ID, Draw, Entries, Sample

BACK_ENDS = pytest.mark.parametrize("kernels", [gpu, reference], ids=["triton", "torch"])
FIRST_ID, ROWS, PLACES, COLUMNS, DEPTH = 50, 70, 19, 21, 133


def random_entries(device):
    """Id 3 of the shard fills several windows, id 5 is in no row, and some are on other ranks."""
    torch.manual_seed(0)
    columns = torch.randint(-4, COLUMNS + 4, (ROWS, PLACES))
    columns[(torch.rand(ROWS, PLACES) < 0.6) | (columns == 5)] = 3
    lengths = torch.randint(PLACES - 3, PLACES + 1, (ROWS,), dtype=torch.int32)
    lengths[1] = 0
    ids = (columns + FIRST_ID).masked_fill(torch.arange(PLACES) >= lengths[:, None], NO_ID)
    values, scale = torch.randn(ROWS, PLACES), torch.randn(ROWS)
    scale[2] = 0
    dense = (values.double()[..., None] * (ids[..., None] - FIRST_ID == torch.arange(COLUMNS))).sum(
        1
    )
    values[2] = torch.nan
    ids, values, scale, lengths = (it.to(device) for it in (ids.int(), values, scale, lengths))
    return Entries(ids, values, FIRST_ID, scale, lengths), dense.to(device) * scale[:, None]


def assert_rows_close(out, expected):
    tolerance = 2e-6 if out.dtype == torch.float32 else 3e-3
    assert ((out - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@BACK_ENDS
@pytest.mark.parametrize(("dtype", "add"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_hidden_product_is_exact(triton_device, kernels, dtype, add):
    entries, dense = random_entries(triton_device)
    weight = torch.randn(DEPTH, COLUMNS).bfloat16().to(triton_device).T
    factors, centre = torch.randn_like(entries.scale), weight[0].float().contiguous()
    out = torch.randn(ROWS, DEPTH).to(triton_device, dtype)
    expected = out * add + dense @ weight.double() + torch.outer(factors * entries.scale, centre)
    kernels.sparse_hidden_product(out, entries, weight, add, (factors, centre))
    assert_rows_close(out, expected)


@BACK_ENDS
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(("dtype", "add"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_weight_product_is_exact(triton_device, kernels, dtype, add, is_shared):
    entries, dense = random_entries(triton_device)
    hidden = torch.randn(ROWS, DEPTH).bfloat16().to(triton_device)
    shared = hidden[0].float() if is_shared else None
    out = torch.randn(COLUMNS, DEPTH).to(triton_device, dtype)
    bias = torch.randn(COLUMNS).to(triton_device)
    expected = out * add + dense.T @ hidden.double() + (shared if is_shared else 0)
    expected_bias = bias + dense.sum(0)
    hidden[2] = torch.nan
    kernels.sparse_weight_product(out, bias, entries, hidden, add, shared)
    assert_rows_close(out, expected)
    assert_rows_close(bias[None], expected_bias[None])


@pytest.mark.parametrize("count", [16, 150])
@pytest.mark.parametrize("is_thinned", [False, True])
def test_both_back_ends_draw_the_same_sample(triton_device, count, is_thinned):
    """Entries are powers of two whose sums are exact, so both get the same seeds."""
    torch.manual_seed(0)
    rows, columns = 9, 1003
    slab = torch.full((rows, 1024), 1e4)
    sizes = torch.exp2(torch.randn(rows, columns).mul(3).round().clamp(-6, 9))
    slab[:, :columns] = sizes * torch.randint(-1, 2, (rows, columns))
    slab[0], slab[1, 256:768] = 0, 0
    slab = slab.to(triton_device, torch.bfloat16)[:, :columns]
    hidden, weight = slab.new_empty(rows, 37).normal_(), slab.new_empty(columns, 37)
    block = Product(hidden, weight, None, slab.new_ones(rows).float(), None, FIRST_ID)
    labels = torch.tensor([-1, 3, 50, 1052, 1053, -2, 700, -1, -1], device=triton_device)
    shares = torch.rand_like(block.scale, dtype=torch.float64) if is_thinned else None

    slab[[2, 3, 6], [0, 1002, 650]] = 0  # the labels'
    samples, sums, before = [], slab.double().sum(1), slab.clone()
    for kernels, entries in [(gpu, slab), (reference, slab.float())]:
        sample = Sample.allocate(block.scale, count)
        kernels.draw(block, labels, entries, sample)
        assert torch.equal(entries, before)
        samples.append(kernels.settle(sample, shares))
    ours, theirs = samples
    assert torch.equal(ours.ids, theirs.ids) and torch.equal(ours.lengths, theirs.lengths)
    torch.testing.assert_close(ours.draws, theirs.draws, rtol=1e-12, atol=0)
    torch.testing.assert_close(ours.values[:, 1:], theirs.values[:, 1:], rtol=1e-6, atol=0)
    assert ours.lengths[0] == 1 and ours.lengths.max() > count / 4
    assert ours.ids[[0, 2, 3, 6], 0].tolist() == [NO_ID, 50, 1052, 700]
    errors = ours.values.double().sum(1) - sums
    assert (errors.abs() <= 1e-6 * count * ours.draws[Draw.STEP]).all()


@pytest.mark.parametrize("is_thinned", [False, True])
def test_the_mean_of_many_samples_is_the_row_with_its_signs(is_thinned):
    torch.manual_seed(0)
    draws, columns, count = 40000, 100, 16
    row, scale = torch.randn(columns) * torch.randn(columns).exp(), torch.ones(draws)
    block = Product(torch.randn(draws, 4), torch.empty(columns, 4), None, scale, None, 0)
    sample = Sample.allocate(scale, count)
    reference.draw(block, torch.full((draws,), -1), row.expand(draws, -1), sample)
    ids, values, *_ = reference.settle(sample, scale.double() / 3 if is_thinned else None)
    rows = torch.zeros(draws, columns).scatter_add_(1, ids.long().clamp(min=0), values).double()
    step = row.abs().sum() / count * (3 if is_thinned else 1)
    deviations = rows.var(0).maximum(row.abs() * step * (row.abs() < step / 2)).sqrt()
    assert ((rows.mean(0) - row).abs() <= 4.5 * deviations / draws**0.5 + 1e-6).all()
