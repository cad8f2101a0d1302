"""Builds kernels for a GPU that isn't there, and runs none.

    python -m tests.support.ahead_of_time 90 every_kernel every_variant

makes those calls of `variants`, and prints a JSON record of each kernel that they add. It needs a
process of its own, without Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import chain

import pytest
import triton
from triton.backends.compiler import GPUTarget

from megatron_xent._inputs.read_back import ReadBack
from megatron_xent.kernels.tables import Census
from tests.support import variants
from tests.support.interpreter import GPUS, route_to_kernels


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
    route_to_kernels(patch, GPUS[capability])

    def launcher(function, grid):
        def build(*args, **kwargs):
            compiled = function.run(*args, grid=grid, warmup=True, **kwargs)
            built[compiled.hash] = compiled

        return build

    # No kernel runs, so there are no flags or counts to read.
    patch.setattr(ReadBack, "by_rank", lambda self: [[0] * len(Census)])
    launch_through(patch, launcher)
    return built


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
    capability, *groups = sys.argv[1:]
    built = compile_instead_of_launching(int(capability))
    known = 0
    for call in chain.from_iterable(getattr(variants, group)() for group in groups):
        for compiled in list(built.values())[known:]:
            print(json.dumps({"call": call, **describe(compiled)}), flush=True)
        known = len(built)
