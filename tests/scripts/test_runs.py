"""The demo, the examples and the step benchmark, run on the CPU as users run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("megatron.core")

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]


def run(*command, cwd=ROOT):
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "MEGATRON_XENT_PYTHON": sys.executable,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
    }
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def series(name, output):
    return [float(value) for value in re.findall(rf"{name} (\d+\.\d+)", output)]


@pytest.mark.slow
def test_the_demo_trains_both_heads_alike_on_a_file_from_another_folder(tmp_path):
    text = (ROOT / "scripts/examples/demo.py").read_text(encoding="utf-8")
    (tmp_path / "my text.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    output = run(ROOT / "scripts/demo.sh", "my text.txt", "--steps", "20", cwd=tmp_path)

    before_flag, after_flag = output.split("The same command with --fused-lm-head")
    assert "No GPU found" in before_flag
    assert "megatron_xent:" not in before_flag
    assert "schedule" in after_flag
    stock, fused = (
        [step["loss"] for step in json.loads((tmp_path / f"demo-output/{name}.json").read_text())]
        for name in ("stock", "fused")
    )
    assert len(stock) == 20
    assert stock[-1] < stock[0] - 1
    assert fused == pytest.approx(stock, rel=1e-4)
    assert (tmp_path / "demo-output/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_grpo_raises_the_reward():
    rewards = series("reward", run(sys.executable, "-m", "scripts.examples.grpo"))
    assert rewards[0] < 0.35
    assert rewards[-1] > 0.7


@pytest.mark.slow
def test_distillation_lowers_the_kl():
    divergences = series("KL", run(sys.executable, "-m", "scripts.examples.distill"))
    assert 0 < divergences[-1] < divergences[0] / 4


@pytest.mark.slow
def test_the_step_benchmark_rotates_the_heads_on_one_model(tmp_path):
    tiny = """
        --num-layers 1 --hidden-size 32 --ffn-hidden-size 32 --kv-channels 4 --vocab-size 512
        --seq-length 16 --global-batch-size 4 --transformer-impl local --distributed-backend gloo
        --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion
        --position-embedding-type learned_absolute
        --text-file scripts/examples/demo.py --heads stock native sampled --rounds 3
    """
    command = [*TORCHRUN, "1", "scripts/shims/cpu_megatron.py", "scripts/benchmark_step.py"]
    output = run(*command, *tiny.split(), "--output", tmp_path / "steps.json")

    steps = json.loads((tmp_path / "steps.json").read_text())["steps"]
    timed = " ".join(step["head"] for step in steps if not step["warm_up"])
    assert timed == "stock native sampled sampled native stock native sampled stock"
    assert {(step["head"], step["fused"]) for step in steps} == {
        ("stock", False),
        ("native", False),
        ("sampled", True),
    }
    assert "sampled backward (128 samples a token)" in output
    assert [line.split()[0] for line in output.splitlines()[-3:]] == [
        "Megatron",
        "Megatron's",
        "with",
    ]
