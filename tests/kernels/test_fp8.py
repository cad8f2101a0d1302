"""The FP8 backward's kernels, each against plain torch."""

import pytest
import torch

from megatron_xent.kernels import gpu, reference
from megatron_xent.kernels.fp8 import MOST_HEAVY, TAIL_LIMIT
from megatron_xent.kernels.gpu.fp8 import products
from tests.support.fp8 import both_layouts, multiply_in_torch, padded_slab

pytestmark = pytest.mark.usefixtures("fp8_kernels")


def random_gradient(rows, columns, device):
    """Signed, over many orders of magnitude, with heavy entries side by side in some rows."""
    torch.manual_seed(rows + columns)
    entries = (4 * torch.randn(rows, columns)).exp() * torch.randn(rows, columns).sign()
    entries[::3, :20] = entries.abs().amax(1, keepdim=True)[::3]
    entries = (entries * (10 * torch.randn(rows, 1)).exp()).bfloat16().to(device)
    return entries, entries.float().abs().sum(1) / 50


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (130, 261), (128, 384), (3, 4500)])
def test_a_split_has_the_bits_of_plain_torch(triton_device, rows, columns):
    entries, thresholds = random_gradient(rows, columns, triton_device)
    expected = reference.split_slab(entries.float(), thresholds)
    split = gpu.split_slab(padded_slab(entries), thresholds)
    for layout in both_layouts(split.tail):
        assert torch.equal(layout[:rows, :columns], expected.tail)
        assert not layout[rows:].any() and not layout[:, columns:].any()
    assert torch.equal(split.heavy_columns, expected.heavy_columns)
    assert torch.equal(split.heavy_values, expected.heavy_values)
    torch.testing.assert_close(split.units, expected.units, rtol=2e-6, atol=0)
    assert ((split.sums - expected.sums).abs() <= 2e-5 * thresholds).all()


@pytest.mark.parametrize("back_end", [gpu, reference])
def test_rounding_keeps_the_sum_of_a_row_of_equal_entries(triton_device, back_end):
    entries = torch.full((2, 300), 1.1, device=triton_device).bfloat16()
    thresholds = torch.full((2,), TAIL_LIMIT, device=triton_device)
    split = back_end.split_slab(padded_slab(entries), thresholds)  # 1.1 rounds to 1
    torch.testing.assert_close(split.units, entries[:, 0].float())


@pytest.mark.parametrize("back_end", [gpu, reference])
@pytest.mark.parametrize("step", [1, 8])
def test_a_row_with_too_many_heavy_entries_gives_nan(triton_device, back_end, step):
    entries = torch.zeros(2, (MOST_HEAVY + 1) * step, dtype=torch.bfloat16, device=triton_device)
    entries[0, step::step] = entries[1, ::step] = 1
    split = back_end.split_slab(padded_slab(entries), torch.ones(2, device=triton_device))
    assert split.units.isnan().tolist() == [False, True]
    assert split.heavy_columns[0].tolist() == list(range(step, entries.shape[1], step))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("role", ["weight", "hidden"])
def test_an_operand_has_the_bits_of_plain_torch(triton_device, role, transposed):
    torch.manual_seed(0)
    matrix = torch.randn(261, 133) * torch.randn(133).exp() + torch.randn(133)
    matrix[:, 5] = 0
    matrix = matrix.bfloat16().to(triton_device)
    matrix = matrix.T.contiguous().T if transposed else matrix
    centre, scale = matrix[:9].float().mean(0), None
    if role == "hidden":
        centre, scale = None, torch.randn(261, device=triton_device)
        scale[7], matrix[7] = 0, torch.nan
    (values, tops), expected = (it.fp8_operand(matrix, centre, scale) for it in (gpu, reference))
    assert torch.equal(tops, expected.tops)
    assert torch.equal(values.float()[:, :261], expected.values.float())
    assert not values.float()[:, 261:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 1, 1), (130, 700, 133), (4096, 5000, 1152)]
)
def test_the_gemm_agrees_with_fp64(triton_device, rows, columns, depth, transposed, add, dtype):
    entries, thresholds = random_gradient(rows, columns, triton_device)
    tail = gpu.split_slab(padded_slab(entries), 4 * thresholds * 50).tail
    height, length = (columns, rows) if transposed else (rows, columns)
    operand = gpu.fp8_operand(torch.randn(length, depth, device="cuda").bfloat16(), None, None)
    units = None if transposed else torch.rand(rows, device="cuda")
    pieces = 3 if columns > 1 and not (transposed or add) else 1
    memory = 1e3 * torch.randn(pieces * height + 1, depth + 16, device="cuda").to(dtype)
    expected = memory.double()
    for multiply, out in ((products._multiply, memory), (multiply_in_torch, expected)):
        multiply(out[:-1, :depth], tail, transposed, units, operand, add, pieces)
    assert torch.equal(memory[-1], expected[-1]) and torch.equal(
        memory[:, depth:], expected[:, depth:]
    )
    error = (memory - expected)[:-1, :depth].norm() / expected[:-1, :depth].norm()
    assert error < (5e-4 if dtype == torch.float32 else 4e-3)


@pytest.mark.gpu
def test_a_long_sum_of_one_sign_does_not_shrink(triton_device):
    """The tensor cores' own accumulator would lose several percent."""
    torch.manual_seed(0)
    entries = (2 * torch.randn(32768, 256, device="cuda")).exp().bfloat16()
    tail = gpu.split_slab(padded_slab(entries), torch.full((32768,), 1e5, device="cuda")).tail
    operand = gpu.fp8_operand(1 + torch.rand(32768, 128, device="cuda").bfloat16(), None, None)
    out, expected = torch.empty(2, 256, 128, device="cuda")
    gpu.tail_weight_product(out, tail, operand, False)
    multiply_in_torch(expected, tail, True, None, operand, False)
    torch.testing.assert_close(out, expected, rtol=2e-3, atol=0)
