"""The mean of many sampled backwards tends to the exact gradient, for every loss."""

import pytest
import torch

from tests.support.draws import LOSSES, Draws

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# fp32 has the least rounding to hide a bias in. A GPU runs what it is used with.
EACH_BACK_END = [("torch", FP32), ("triton", BF16)]
on_each_back_end = pytest.mark.parametrize(("device", "dtype"), EACH_BACK_END, indirect=["device"])
pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow_if("triton")
INTERPRETED = "cross-entropy", "all options", "no labels", "mask", "dense teacher, jsd"


@pytest.fixture
def assert_unbiased(device, dtype, is_interpreted):
    def check(name, change=lambda problem: None, **more):
        loss, options = LOSSES[name]
        draws = Draws(device, dtype, repeats=4 if is_interpreted else 48, **options | more)
        with torch.no_grad():
            change(draws.whole)
        draws.assert_unbiased(loss, calls=8 if is_interpreted else 16)

    return check


@on_each_back_end
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss(assert_unbiased, is_interpreted, name):
    if is_interpreted and name not in INTERPRETED:
        pytest.skip("the interpreter is slow")
    assert_unbiased(name)


@pytest.mark.parametrize(
    ("device", "dtype"), [("torch", BF16), ("torch", FP16), ("triton", FP16)], indirect=["device"]
)
@pytest.mark.parametrize("name", ["all options", "three statistics", "linear teacher, forward_kl"])
def test_other_dtypes(assert_unbiased, name):
    assert_unbiased(name)


@on_each_back_end
@pytest.mark.parametrize(("samples", "width"), [(17, 201), (100, 1500), (128, 100)])
def test_other_numbers_of_samples_and_tiles(assert_unbiased, samples, width):
    assert_unbiased("cross-entropy", backward_samples=samples, width=width, vocab_size=width - 3)


@on_each_back_end
@pytest.mark.parametrize("name", ["cross-entropy", "three statistics"])
def test_peaked_logits(assert_unbiased, name):
    assert_unbiased(name, temperature=0.4)


@on_each_back_end
def test_a_zero_head(assert_unbiased):
    assert_unbiased("cross-entropy", lambda problem: problem.weight.zero_())


@on_each_back_end
def test_the_entropy_of_nearly_flat_rows(assert_unbiased):
    """Its gradient is a small difference of log p and the entropy."""
    assert_unbiased("entropy", lambda problem: problem.weight.mul_(2**-6))


@on_each_back_end
@pytest.mark.parametrize("offset", [-100, 100])
def test_logits_far_from_zero(assert_unbiased, offset):
    assert_unbiased("cross-entropy", lambda problem: problem.shift_logits(offset))
