"""The trainers that only a Megatron-LM checkout has, whole, and through the launcher.

scripts/test.sh --in megatron /path/to/Megatron-LM
"""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

from scripts.shims.cpu_megatron import PRETRAIN_FLAGS
from tests.support.canned_rollouts import PAD
from tests.support.jobs import TINY_GPT, torchrun

pytest.importorskip("megatron")
CHECKOUT = Path(next(iter(importlib.util.find_spec("megatron").submodule_search_locations))).parent
pytestmark = pytest.mark.skipif(not (CHECKOUT / "train_rl.py").exists(), reason="needs a checkout")

FUSED = "--fused-lm-head", "--fused-lm-head-strict"
SHARED = (
    *(*TINY_GPT, *PRETRAIN_FLAGS, "--bf16", "--train-iters", 4, "--eval-iters", 0),
    *("--tokenizer-type", "NullTokenizer", "--mock-data", "--num-workers", 0),
)


def launch(ranks, runner, script, *flags, **environment):
    arguments = *runner, "megatron_xent", CHECKOUT / script, *SHARED, *flags
    result = torchrun(ranks, *arguments, CUDA_DEVICE_MAX_CONNECTIONS="1", **environment)
    assert result.code == 0, result.output[-5000:]
    assert len(result.plugin_lines) == (FUSED[0] in flags)
    assert all("is fused" in line for line in result.plugin_lines)
    return result.output


def logged(output, name):
    values = [float(it) for it in re.findall(rf"iteration .*\| {name}: (\S+)", output)]
    assert len(values) == 4
    return values


@pytest.mark.parametrize("packing", [(), ("--rl-use-sequence-packing",)], ids=["plain", "packed"])
def test_train_rl(packing):
    flags = (
        *("--perform-rl-step", "--langrl-env-config", "unused", "--null-tokenizer-pad-id", PAD),
        *("--grpo-prompts-per-step", 2, "--grpo-group-size", 2, "--grpo-iterations", 2),
        *("--grpo-kl-beta", 0.1, "--micro-batch-size", 1, *packing),
        *("--tensor-model-parallel-size", 2, "--sequence-parallel"),
    )
    runner = "-m", "tests.support.canned_rollouts"
    stock, fused = (
        launch(2, runner, "train_rl.py", *flags, *it, CUDA_VISIBLE_DEVICES="") for it in ((), FUSED)
    )
    assert logged(fused, "rl/pi_over_pi_old")[::2] == [1, 1]
    # The trainer holds log-probs near -6 in bf16, in steps of 0.03.
    for name in ("rl/pi_over_pi_old", "lm loss"):
        assert logged(fused, name) == pytest.approx(logged(stock, name), abs=0.03)
    assert logged(fused, "grad norm") == pytest.approx(logged(stock, "grad norm"), rel=0.05)


@pytest.mark.gpu  # for Megatron's process that writes the files
def test_offline_distillation(tmp_path):
    pretrain = functools.partial(
        launch, 1, ["-m"], "pretrain_gpt.py", "--distributed-backend", "nccl"
    )
    losses = []
    for teacher, student in (((), FUSED), (FUSED, ())):
        folder = tmp_path / str(len(teacher))
        saving = (
            *("--logits-save-dir", folder, "--logits-save-top-k", 16, "--freeze-all-layers"),
            *("--save", tmp_path, "--save-interval", 4, "--async-save"),
            *("--use-persistent-ckpt-worker", "--async-strategy", "mcore"),
        )
        pretrain(*saving, *teacher)
        loading = "--logits-load-dir", folder, "--init-method-std", 0.1
        output = pretrain(*loading, *student)
        losses.append(logged(output, "logits distillation loss"))
    assert losses[0] == pytest.approx(losses[1], rel=0.01) and min(losses[0]) > 0.01
