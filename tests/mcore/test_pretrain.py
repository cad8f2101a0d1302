"""The flag in Megatron's whole training loop: through the launcher, and in a patched tree."""

import pytest
import torch

from tests.mcore.jobs import patched_tree, pretrain, python

pytest.importorskip("megatron")

TP_2 = ("--tensor-model-parallel-size", 2, "--sequence-parallel")
UNPICKLE = "import megatron.core, pickle, torch; pickle.loads(pickle.dumps(torch.ones(1)))"


def approx(losses, *iterations):
    return pytest.approx({i: losses[i] for i in iterations}, rel=2e-5)


@pytest.mark.slow
def test_a_run_continues_its_curve_between_stock_and_fused(tmp_path):
    """Stock at TP = 1, then fused at TP = 2, then stock again without the plugin."""
    if torch.__version__ >= "2.12" and "weights_only=True" in python("-c", UNPICKLE).output:
        pytest.skip("with this torch, stock Megatron cannot save a checkpoint from two ranks")

    def checkpoint(name, iteration):
        return "--save", tmp_path / name, "--save-interval", iteration

    stock = pretrain(tmp_path, *checkpoint("stock", 2))
    assert stock.plugin_lines == []
    assert stock.losses[6] < stock.losses[1]

    fused = pretrain(
        tmp_path,
        *("--fused-lm-head", *TP_2, "--make-vocab-size-divisible-by", 64),
        *("--load", tmp_path / "stock", "--ckpt-step", 2, "--exit-interval", 4),
        *checkpoint("fused", 4),
        ranks=2,
    )
    assert fused.losses == approx(stock.losses, 3, 4)
    (line,) = fused.plugin_lines
    assert "is fused: keep schedule" in line

    resumed = pretrain(tmp_path, "--load", tmp_path / "fused", launcher=False)
    assert resumed.losses == approx(stock.losses, 5, 6)


@pytest.mark.slow
def test_a_patched_tree_trains_as_the_launcher_does(tmp_path):
    tree = patched_tree(tmp_path)
    flags = (
        *("--fused-lm-head", "--fused-lm-head-budget-mb", 32, "--fused-lm-head-mask-padding"),
        *("--fused-lm-head-softcap", 2, "--fused-lm-head-z-loss", 0.01),
        *("--fused-lm-head-label-smoothing", 0.1, "--init-method-std", 1e-5),
        "--deterministic-mode",
    )
    native = pretrain(tmp_path, *flags, launcher=False, path=[tree])
    launched = pretrain(tmp_path, *flags)
    assert len(native.losses) == 6 and native.losses == launched.losses
    assert len(native.plugin_lines) == 1 and native.plugin_lines == launched.plugin_lines
    # The first logits are all but 0, over the 300 real ids of 384.
    assert native.losses[1] == pytest.approx(5.703782 + 0.01 * 5.703782**2, abs=1e-3)
