"""The flag in Megatron's whole training loop: through the launcher, and in a patched tree."""

import re

import pytest
import torch

from tests.support.jobs import patched_tree, pretrain, python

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


def logged(result, name):
    return [float(value) for value in re.findall(rf"iteration .*\| {name}: (\S+)", result.output)]


SHAPING = ("--fused-lm-head-softcap", 2, "--fused-lm-head-mask-padding")


def test_a_resumed_run_gets_its_softcap_and_mask_back_and_logs_its_stats(tmp_path):
    flags = ("--fused-lm-head", "--fused-lm-head-strict", "--fused-lm-head-z-loss", 0.01)
    save = ("--save", tmp_path / "first", "--save-interval", 3)
    whole = pretrain(tmp_path, *flags, *SHAPING, *save, "--fused-lm-head-log-stats")
    resumed = pretrain(tmp_path, *flags, "--load", tmp_path / "first", "--ckpt-step", 3)
    assert resumed.losses == approx(whole.losses, 4, 5, 6)
    assert resumed.plugin_lines[:2] == [
        "megatron_xent: --fused-lm-head-softcap 2.0 is restored from the checkpoint",
        "megatron_xent: --fused-lm-head-mask-padding is restored from the checkpoint",
    ]
    assert len(resumed.plugin_lines) == 3 and not logged(resumed, "token accuracy")

    names = ("token accuracy", "mean logsumexp", "max logsumexp", "lm z-loss")
    steps = list(zip(*(logged(whole, name) for name in names), strict=True))
    assert len(steps) == 6 and steps[-1][0] > 0
    for _, mean, largest, z_loss in steps:
        assert 0.01 * mean**2 < z_loss < 0.01 * largest**2


@pytest.mark.slow
def test_what_a_checkpoint_imposes_in_a_pipeline_and_on_the_next_checkpoint(tmp_path):
    if torch.__version__ >= "2.12":
        pytest.skip("with this torch, stock Megatron may not save a checkpoint from two ranks")

    def save(name):
        return "--save", tmp_path / name, "--save-interval", 2

    def load(name, step):
        return "--load", tmp_path / name, "--ckpt-step", step

    stats = "--fused-lm-head-log-stats"
    whole = pretrain(tmp_path, "--fused-lm-head", *SHAPING, *save("first"), stats)
    stages = ("--pipeline-model-parallel-size", 2)
    second = pretrain(
        tmp_path, "--fused-lm-head", *stages, *load("first", 2), *save("second"), stats, ranks=2
    )
    assert second.losses == approx(whole.losses, 3, 4, 5, 6)
    assert sum("is fused" in line for line in second.plugin_lines) == 1
    for name in ("token accuracy", "max logsumexp"):
        assert logged(second, name) == pytest.approx(logged(whole, name)[2:], rel=2e-5)
    third = pretrain(tmp_path, "--fused-lm-head", *load("second", 4))
    assert third.losses == approx(whole.losses, 5, 6)

    tuned = pretrain(tmp_path, "--fused-lm-head", *load("first", 2), "--finetune")
    stock_tuned = pretrain(tmp_path, *load("first", 2), "--finetune")
    assert tuned.losses == approx(stock_tuned.losses, *range(1, 7))
    assert len(tuned.plugin_lines) == 1 and stock_tuned.plugin_lines == []
    without_the_flag = pretrain(tmp_path, *load("first", 4))
    assert "trained with --fused-lm-head-softcap 2.0" in without_the_flag.plugin_lines[0]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["launcher", "patch"])
def test_deferred_dw_without_apex_beside_an_overlapped_reduction(way, tmp_path):
    """PP = 2 and DP = 2, where stock would reduce before it drains."""
    layout = (
        *("--pipeline-model-parallel-size", 2, "--global-batch-size", 16),
        *("--overlap-grad-reduce", "--use-distributed-optimizer"),
    )
    options = {} if way == "launcher" else {"launcher": False, "path": [patched_tree(tmp_path)]}
    flags = "--fused-lm-head", "--defer-embedding-wgrad-compute", "--wgrad-deferral-limit", 3
    fused = pretrain(tmp_path, *layout, *flags, "--fused-lm-head-strict", ranks=4, **options)
    stock = pretrain(tmp_path, *layout, ranks=4)
    assert fused.losses == approx(stock.losses, *range(1, 7))
    assert fused.plugin_lines[1:] == [
        "megatron_xent: dW waits for the pipeline's flush in 3 of the head's calls, "
        "which held 1 MiB outside the budget"
    ]
