"""Every kernel builds for each supported GPU, fits it, and uses its tensor cores."""

import json
import os
import subprocess
import sys

import pytest
import triton

from tests.support.ahead_of_time import SHARED_BYTES

MMA_INSTRUCTIONS = {80: "mma.sync", 90: "wgmma", 100: "tcgen05"}
IS_TUNED = triton.__version__.startswith("3.6.")  # the only one that gets Hopper's own kernel


@pytest.mark.parametrize("capability", MMA_INSTRUCTIONS)
@pytest.mark.slow_if("80", "100")
def test_builds(capability):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", str(capability)]
    report = json.loads(subprocess.check_output(command, env=environment))
    kernels = report["kernels"]
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES[capability]
    specialised = ["_summarize_on_hopper"] if capability == 90 and IS_TUNED else []
    assert len(set(report["counts"])) == 1, "a new number of tokens compiled a kernel"
    spills = {}
    for name in ("_summarize_product", "_product_gradient", *specialised):
        plainest = next(kernel for kernel in kernels if kernel["name"] == name)
        assert MMA_INSTRUCTIONS[capability] in plainest["units"]
        if plainest["stack"]:
            spills[name] = plainest["stack"]
    if spills and not IS_TUNED:
        pytest.xfail(f"the tiles are tuned for Triton 3.6, and this one spills bytes: {spills}")
    assert not spills
