"""Lets a Ray worker of verl's run on the CPU, in fp32. VERL_USE_EXTERNAL_MODULES loads it."""

import functools
import os

import torch.distributed as dist

from tests.distributed.frameworks import verl_on_cpu
from tests.distributed.frameworks.bridge_on_cpu import with_one_device
from tests.support.megatron_models import _shared_gloo_group

# isort: split
from verl.workers.engine.megatron import transformer_impl


def _over_gloo(init_process_group, backend, **options):
    init_process_group("gloo", **options)


os.environ["VERL_ENGINE_DEVICE"] = "cuda"
dist.init_process_group = functools.partial(_over_gloo, dist.init_process_group)
dist.new_group = _shared_gloo_group
transformer_impl.set_random_seed = with_one_device(transformer_impl.set_random_seed)
verl_on_cpu.engines_in("float32").start()
