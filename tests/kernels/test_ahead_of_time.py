"""Every kernel builds for each supported GPU, fits it, and uses its tensor cores.

Spill is a thread's stack, in bytes. It costs time and changes no result. With `-rP`, pytest prints
every variant's.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support.interpreter import GPUS, LACKS_GLUON_FEATURES, TRITON

MMA_INSTRUCTIONS = {80: "mma.sync", 86: "mma.sync", 90: "wgmma", 100: "tcgen05", 120: "mma.sync"}
GEMMS = "_summarize_on_hopper", "_summarize_product", "_product_gradient"
SPILL_LIMIT = 100
# Losses that miss the limit, by Triton and GPU. The list is exact, so mending one shows here too.
KNOWN_SPILLS = {("3.9", 100): {"linear teacher"}}
# A bias or a softcap misses it too.
MOST_SPILL, MOST_SPILL_OF_LONG_SOFTCAP = 312, 1352
# Top-k's epilogue also stores the logits, and has bounds of its own: plain, and otherwise.
MOST_SPILL_OF_TOP_K = 152, 496
MOST_SPILL_OF_FP8 = 8  # on Triton 3.8, and none on the others


def build(capability, *calls):
    """The GEMM kernels that the calls add, after checking what holds for every kernel."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", str(capability), *calls]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    gives_way = capability == 90 and LACKS_GLUON_FEATURES
    assert run.stderr.count("can't build the Hopper kernel") == gives_way, run.stderr
    print(run.stdout)
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert max(it["shared"] for it in kernels) <= GPUS[capability].shared_bytes
    assert not [it for it in kernels if it["call"] == "other numbers of tokens"]
    gemms = [it for it in kernels if it["name"] in GEMMS and it["call"] != "torch.float32"]
    assert all(MMA_INSTRUCTIONS[capability] in it["units"] for it in gemms)
    assert any(it["name"] == GEMMS[0] for it in gemms) == (capability == 90 and not gives_way)
    fp8 = [it for it in kernels if it["name"] in ("_tail_product", "_split")]
    assert bool(fp8) == (capability == 90 and not gives_way and "every_kernel" in calls)
    assert all(it["units"] == ["wgmma"] for it in fp8 if it["name"] == "_tail_product")
    assert all(it["stack"] <= MOST_SPILL_OF_FP8 for it in fp8)
    assert all(it["shared"] > 64 << 10 for it in fp8), "a loop is no longer pipelined"
    return gemms


@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.slow_if("80", "86", "100", "120")
def test_every_kernel_builds(capability):
    gemms = build(capability, "every_kernel", "every_token_count")
    spills = [it["stack"] for it in gemms if it["call"] == "log-probs, recompute"]
    assert len(spills) == 2 and max(spills) < (1 if capability == 90 else SPILL_LIMIT)


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.slow
def test_every_variant_builds(capability):
    gemms = build(capability, "every_variant")
    if capability != 90:
        plain = [it for it in gemms if "softcap" not in it["call"] and "bias" not in it["call"]]
        ranking = [it for it in gemms if it["call"].startswith("top k")]
        spilling = [it for it in plain if it["stack"] >= SPILL_LIMIT and it not in ranking]
        losses = {it["call"].rsplit(", ", 1)[0] for it in spilling}
        assert losses == KNOWN_SPILLS.get((TRITON, capability), set())
        for it in gemms:
            limit = MOST_SPILL_OF_TOP_K[it not in plain] if it in ranking else MOST_SPILL
            limit = MOST_SPILL_OF_LONG_SOFTCAP if "softcap 1000" in it["call"] else limit
            assert it["stack"] <= limit, it
    if capability == 90 and not LACKS_GLUON_FEATURES:
        general = {it["call"].split(",")[0] for it in gemms if it["name"] == "_summarize_product"}
        assert general <= {"mask", "top-k teacher", "linear teacher"}
