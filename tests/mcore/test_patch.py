"""The patch applies to the megatron-core on the path, trains there, and can be reverted."""

import filecmp
import importlib.util
import subprocess
from pathlib import Path

import pytest

from tests.support.jobs import PATCH, patched_tree, python

pytest.importorskip("megatron")

TRAIN = """
import argparse, dataclasses, sys
import torch.distributed as dist
from scripts.shims import cpu_megatron

cpu_megatron.install()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

from megatron.core import ModelParallelConfig
from megatron_xent.mcore import add_arguments
from tests.support.megatron_models import Setup
from tests.support.megatron_training import Trainer, assert_same_training

assert sys.modules["megatron.core"].__file__.startswith(sys.argv[1])
fields = dataclasses.fields(ModelParallelConfig)
defaults = {field.name: field.default for field in fields if "fused_lm_head" in field.name}
assert defaults == vars(add_arguments(argparse.ArgumentParser()).parse_args([]))

setup = Setup(steps=3, tied=True)
assert Trainer(setup, None).step().logits_made > 0
native = Trainer(setup.but(config={"fused_lm_head": True, "fused_lm_head_z_loss": 0.1}), None)
assert native.train().logits_made == 0
assert_same_training(native.run, Trainer(setup, {"z_loss": 0.1}).train())

flags = {"fused_lm_head": True, "fused_lm_head_backward_samples": 32}
Trainer(Setup(config=flags), None).step()
"""


def test_applies_trains_and_reverts(tmp_path):
    tree = patched_tree(tmp_path)
    result = python("-c", TRAIN, tree, path=[tree], CUDA_VISIBLE_DEVICES="")
    assert result.code == 0, result.output
    _, sampled = result.plugin_lines
    assert "32 samples a token" in sampled

    subprocess.run(["git", "apply", "--reverse", PATCH], cwd=tree, check=True)
    source = Path(next(iter(importlib.util.find_spec("megatron").submodule_search_locations)))
    for file in (source / "core").rglob("*.py"):
        assert filecmp.cmp(file, tree / "megatron" / file.relative_to(source), shallow=False)
