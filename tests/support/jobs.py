"""Runs scripts in processes of their own, as a user would."""

import dataclasses
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from scripts.shims.cpu_megatron import PRETRAIN_FLAGS

REPOSITORY = Path(__file__).parents[2]
PATCH = REPOSITORY / "patches" / "fused-lm-head.patch"
TIME_LIMIT = 300
TINY_GPT = shlex.split("""
    --num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16
    --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 6
    --lr 3e-3 --min-lr 3e-3 --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0
    --log-interval 1 --eval-iters 1 --eval-interval 100 --vocab-size 300 --init-method-std 0.2
""")


@dataclasses.dataclass
class Result:
    code: int
    output: str

    @property
    def losses(self):
        """Megatron's logged loss, by iteration."""
        assert self.code == 0, self.output[-5000:]
        lines = re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", self.output)
        return {int(iteration): float(loss) for iteration, loss in lines}

    @property
    def plugin_lines(self):
        return re.findall(r"megatron_xent: .*", self.output)


def python(*arguments, path=(), cwd=REPOSITORY, **environment):
    search = [*path, cwd, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, search))
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIME_LIMIT)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # which torchrun passes on to its ranks
            raise
    return Result(process.returncode, output)


def torchrun(ranks, *arguments, **options):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks)
    return python(*launcher, *arguments, **options)


def pretrain(folder, *flags, ranks=1, launcher=True, **options):
    """Train a tiny GPT through Megatron's pretrain(), on the CPU wherever the test runs."""
    text = folder / "text.txt"
    text.write_text(" ".join(f"{n} and {n} make {2 * n}." for n in range(300)))
    return torchrun(
        ranks,
        *("-m", "scripts.shims.cpu_megatron", *(("-m", "megatron_xent") if launcher else ())),
        *("scripts/pretrain_text.py", *TINY_GPT, *PRETRAIN_FLAGS, "--text-file", text, *flags),
        CUDA_VISIBLE_DEVICES="",
        CUDA_DEVICE_MAX_CONNECTIONS="1",
        **options,
    )


def patched_tree(folder):
    """A copy of the Megatron that is first on the path, with the patch applied."""
    tree = folder / "tree"
    source = next(iter(importlib.util.find_spec("megatron").submodule_search_locations))
    shutil.copytree(source, tree / "megatron")
    subprocess.run(["git", "init", "--quiet"], cwd=tree, check=True)
    subprocess.run(["git", "apply", PATCH], cwd=tree, check=True)
    return tree
