"""Builds every kernel that the public API launches for a GPU that isn't there, and runs none.

    python -m tests.support.ahead_of_time 90

prints one JSON record a kernel. It needs a process of its own, without Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import megatron_xent as mx
from megatron_xent._call.read_back import ReadBack
from megatron_xent.kernels.gpu.tile_table import Gpu
from megatron_xent.kernels.tables import Census
from tests.support.interpreter import route_to_kernels

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10}


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def launch_through(patch, launcher):
    """With a launch hook, every kernel takes Triton's own launch path."""
    patch.setattr(triton.knobs.runtime, "launch_enter_hook", print)
    patch.setattr(triton.JITFunction, "__getitem__", launcher)


def compile_instead_of_launching(capability):
    """Returns a dict that collects the compiled kernels."""
    patch, built = pytest.MonkeyPatch(), {}
    triton.runtime.driver.set_active(AbsentGpu(capability))
    route_to_kernels(patch, Gpu(capability // 10, 100, SHARED_BYTES[capability]))

    def launcher(function, grid):
        def build(*args, **kwargs):
            compiled = function.run(*args, grid=grid, warmup=True, **kwargs)
            built[compiled.hash] = compiled

        return build

    # No kernel runs, so there are no flags or counts to read.
    patch.setattr(ReadBack, "by_rank", lambda self: [[0] * len(Census)])
    launch_through(patch, launcher)
    return built


def linear(tokens, hidden_size, dtype=torch.bfloat16, vocab=4096, bias=False, **options):
    hidden, weight = (
        torch.zeros(rows, hidden_size, dtype=dtype, requires_grad=True) for rows in (tokens, vocab)
    )
    offsets = torch.zeros(vocab, dtype=dtype, requires_grad=True) if bias else None
    return mx.LinearLogits(hidden, weight, bias=offsets, **options)


def call_everything():
    labels = torch.zeros(64, dtype=torch.long)
    tight = {"memory_budget": 64 * 256 * 6}
    mask = torch.ones(8, 8, 4096, dtype=torch.bool).transpose(0, 1)
    lists = mx.Support(torch.arange(863), torch.arange(65).masked_fill(torch.arange(65) == 64, 863))
    top_k = mx.TopK(torch.arange(4).expand(64, 4), torch.full((64, 4), -2.0))
    values = torch.zeros(8, 8, 4096, dtype=torch.bfloat16, requires_grad=True).transpose(0, 1)
    dense = mx.DenseLogits(values)

    for smoothing in (0.0, 0.1):
        mx.cross_entropy(linear(64, 2048, **tight), labels, label_smoothing=smoothing).backward()
    mx.distillation_loss(linear(64, 2048), linear(64, 2048)).loss.backward()
    mx.distillation_loss(linear(64, 2048), top_k).loss.backward()
    heaviest = linear(64, 2048, bias=True, softcap=30.0)
    mx.token_stats(heaviest, labels, entropy=True, argmax=True).entropy.sum().backward()
    mx.cross_entropy(linear(64, 58, bias=True, softcap=30.0), labels)  # too odd for TMA
    for dtype in (torch.float16, torch.float32):
        mx.cross_entropy(linear(64, 100, dtype, **tight), labels, label_smoothing=0.1).backward()
    for logits, ids, support in (
        (linear(64, 2048), labels, lists),
        (dense, labels.view(8, 8), mask),
    ):
        stats = mx.token_stats(logits, ids, entropy=True, support=support)
        (stats.log_prob + stats.entropy).sum().backward()
    for kind in ("cross_entropy", "reverse_kl", "jsd"):
        mx.distillation_loss(dense, mx.Probabilities(dense.values), kind=kind).loss.backward()


def vary_the_token_count():
    for tokens in (1, 2, 15, 16, 17, 127, 128, 129, 1000, 4096):
        mx.cross_entropy(linear(tokens, 64), torch.zeros(tokens, dtype=torch.long)).backward()
        yield


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    units = [name for name in ("mma.sync", "wgmma", "tcgen05") if name in compiled.asm["ptx"]]
    record = {"name": compiled.name, "shared": compiled.metadata.shared, "units": units}
    return record | {"registers": registers, "stack": stack}


if __name__ == "__main__":
    built = compile_instead_of_launching(int(sys.argv[1]))
    call_everything()
    counts = [len(built) for _ in vary_the_token_count()]
    print(json.dumps({"kernels": list(map(describe, built.values())), "counts": counts}))
