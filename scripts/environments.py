"""Runs the tests that need other packages: scripts/test.sh --in ENVIRONMENT [arguments]

Each environment installs its packages into a folder of its own, `.venv-NAME`, which goes ahead of
the installed ones on the path. So all share one torch, and Megatron, which changes course wherever
it can import ModelOpt or transformers, sees neither in other tests.

A framework runs over gloo on MEGATRON_XENT_RANKS ranks, 2 by default. slime, miles and nemo_rl run
from the checkout that MEGATRON_XENT_SLIME, ..._MILES or ..._NEMO_RL names. slime and miles also
need their own patched Megatron-LM, in MEGATRON_XENT_SLIME_MEGATRON or ..._MILES_MEGATRON.
With --gpu, bridge and verl run on Transformer Engine's layers instead, which you must install.
With --ray, and last of all when there are no arguments, verl runs in a local Ray cluster.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version as installed_version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "scripts" / "requirements"

MEGATRONS = ("0.16.1", "0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0")
TRITONS = ("3.4.0", "3.5.1", "3.6.0", "3.7.1", "3.8.0", "3.9.0")
MODELOPT = "0.49.0"
TRANSFORMERS, PEFT, ACCELERATE = "5.27.1", "0.22.0", "1.16.0"
FRAMEWORKS = sorted(path.stem for path in REQUIREMENTS.glob("*.txt"))
FROM_CHECKOUTS = ("slime", "miles", "nemo_rl")
WITH_OWN_MEGATRON = ("slime", "miles")
FRAMEWORK_FLAGS = {"--gpu": "_on_gpu", "--ray": "_under_ray"}

PYTEST = ("-m", "pytest", "-q", "--disable-warnings")
TWO_WORKERS = ("-n", "2", "--dist", "worksteal")


class Failure(Exception):
    """Its text is for the user."""


def megatron(*arguments: str) -> None:
    """[--patch] [version | path ...]: the parity suite, or the patch, on each megatron-core"""
    is_patch = arguments[:1] == ("--patch",)
    releases = arguments[is_patch:] or MEGATRONS
    if is_patch:
        suite = [*PYTEST, "tests/mcore/test_patch.py"]
    else:
        tests = "tests/distributed/mcore"
        suite = [*_torchrun(2), *PYTEST, tests, "--ignore", f"{tests}/test_modelopt.py"]

    def passes(release: str) -> bool:
        try:
            folder, label = _megatron_folder(release), Path(release).name
            _python(*suite, path=[folder], label=label)
            if not is_patch and (folder / "train_rl.py").exists():
                _python(*PYTEST, "tests/mcore/test_checkout.py", path=[folder], label=label)
        except Failure as failure:
            print(f"error: {failure}", file=sys.stderr)
            return False
        return True

    with ThreadPoolExecutor(2 if is_patch else 1) as pool:
        results = list(pool.map(passes, releases))
    if failed := [it for it, passed in zip(releases, results, strict=True) if not passed]:
        raise Failure(f"failed on megatron-core {' '.join(failed)}")
    print(f"Passed on megatron-core {' '.join(releases)}.")


def triton(*versions: str) -> None:
    """[version ...]: tests/kernels on each Triton, with every variant built ahead of time"""
    for version in versions or TRITONS:
        print(f"== Triton {version}")
        folder = ROOT / ".venv-triton" / version
        _require(folder, "triton", version, "--no-deps")
        _python(*PYTEST, *TWO_WORKERS, "tests/kernels", path=[folder])
    print(f"Passed on Triton {' '.join(versions or TRITONS)}.")


def modelopt(*arguments: str) -> None:
    """[pytest arguments]: the tests against NVIDIA's ModelOpt"""
    folder = ROOT / ".venv-modelopt"
    if not _has(folder, "nvidia-modelopt", MODELOPT):
        # Its requirements, but for torch and what comes with torch and Megatron.
        needs = "nvidia-ml-py omegaconf pulp<4 pydantic regex requests rich safetensors tqdm"
        _install(folder, *needs.split())
        _install(folder, "--no-deps", "scipy", f"nvidia-modelopt=={MODELOPT}")
    tests = "tests/distributed/mcore/test_modelopt.py"
    _python(*_torchrun(2), *PYTEST, tests, *arguments, path=[folder])


def transformers(*arguments: str) -> None:
    """[pytest arguments]: the Hugging Face recipe. The slow tests download SmolLM2"""
    folder = ROOT / ".venv-transformers"
    _require(folder, "transformers", TRANSFORMERS)
    # Their dependencies are all here by now, and would include a second torch.
    _require(folder, "peft", PEFT, "--no-deps")
    _require(folder, "accelerate", ACCELERATE, "--no-deps")
    _python(*PYTEST, "tests/recipes/test_transformers.py", *arguments, path=[folder])


def framework(environment: str, *arguments: str, ranks: int | None = None) -> None:
    """[--gpu | --ray] [pytest arguments]: that framework's switch, against the framework itself"""
    name = environment.partition("-")[0]
    flag = next((it for it in arguments if it in FRAMEWORK_FLAGS), "")
    tests = _framework_tests(name, flag)
    if not (ROOT / tests).exists():
        raise Failure(f"{name} has no tests for {flag}")
    path = []
    if name in FROM_CHECKOUTS:
        path.append(_checkout(_variable(name), name))
    if name in WITH_OWN_MEGATRON:
        path.append(_checkout(f"{_variable(name)}_MEGATRON", "megatron"))

    # The files list every package, so that none brings its own torch or needs a GPU to build.
    folder, requirements = ROOT / f".venv-{environment}", REQUIREMENTS / f"{environment}.txt"
    installed = folder / "installed"
    if not installed.exists() or installed.read_bytes() != requirements.read_bytes():
        shutil.rmtree(folder, ignore_errors=True)
        _install(folder, "--no-deps", "-r", str(requirements))
        shutil.copy(requirements, installed)

    launcher = _torchrun(1 if flag == "--ray" else ranks or os.getenv("MEGATRON_XENT_RANKS") or 2)
    devices = {} if flag == "--gpu" else {"CUDA_VISIBLE_DEVICES": ""}
    others = (it for it in arguments if it not in FRAMEWORK_FLAGS)
    _python(*launcher, *PYTEST, tests, *others, path=[*path, folder], **devices)
    if not arguments and (ROOT / _framework_tests(name, "--ray")).exists():
        framework(environment, "--ray")


def release(*checkouts: str) -> None:
    """[path ...]: all that CI has no time for, also on these Megatron-LM checkouts. Takes hours"""
    start, test, failures = time.monotonic(), str(ROOT / "scripts" / "test.sh"), []

    def say(news: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        print(f"\n=== {minutes}:{seconds:02}  {news}")

    def stage(title: str, work: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """The others run after a failure too, so that one run shows them all."""
        say(title)
        try:
            work(*arguments, **options)
        except Failure as failure:
            failures.append(f"{title}: {failure}")

    stage("Every test, with 1 to 4 ranks", _run, [test, "--all"])
    others = [it for it in MEGATRONS if it != installed_version("megatron-core")]
    stage("The parity suite, on the other megatron-cores", megatron, *others, *checkouts)
    stage("The patch, on each megatron-core", megatron, "--patch", *MEGATRONS, *checkouts)
    stage("ModelOpt", modelopt)
    stage("The Hugging Face recipe, on real models", transformers)
    skipped = [name for name in FROM_CHECKOUTS if not os.getenv(_variable(name))]
    for name in (it for it in FRAMEWORKS if it not in skipped):
        stage(f"The switch in {name}", framework, name)
        layouts = "-k", "context or pipeline and not pipelined"
        stage(f"The switch in {name}, with 4 ranks", framework, name, *layouts, ranks=4)
    others = [it for it in TRITONS if it != installed_version("triton")]
    stage("Every variant of the kernels, on the other Tritons", triton, *others)
    core = ["engine/test_skipping", "losses/test_compile", "losses/test_cross_entropy"]
    of_core = [test, "-q", "--disable-warnings", *TWO_WORKERS, *(f"tests/{it}.py" for it in core)]
    of_megatron = [test, "--in", "megatron", "0.21.0"]  # no other imports with the newest torch
    for torch in ("oldest", "newest"):
        stage(f"The core, on the {torch} torch", _run, of_core, MEGATRON_XENT_TORCH=torch)
        stage(f"Megatron, on the {torch} torch", _run, of_megatron, MEGATRON_XENT_TORCH=torch)
    outcome = "Failed" if failures else "Passed"
    say(f"{outcome}, with no checkout of {' '.join(skipped)}" if skipped else outcome)
    if failures:
        raise Failure("\n".join(["these stages failed:", *failures]))


def _megatron_folder(release: str) -> Path:
    if re.fullmatch(r"\d+\.[0-9a-z.]+", release):
        folder = ROOT / ".venv-megatron" / release
        _require(folder, "megatron-core", release, "--no-deps")
        return folder
    if not Path(release, "megatron", "core").is_dir():
        raise Failure(f"{release} is neither a version nor a Megatron-LM checkout")
    return Path(release).resolve()


def _framework_tests(name: str, flag: str) -> str:
    return f"tests/distributed/frameworks/test_{name}{FRAMEWORK_FLAGS.get(flag, '')}.py"


def _variable(framework: str) -> str:
    return f"MEGATRON_XENT_{framework.upper()}"


def _checkout(variable: str, package: str) -> Path:
    folder = os.getenv(variable)
    if not folder or not Path(folder, package).is_dir():
        raise Failure(f"set {variable} to a checkout that has the package {package}")
    return Path(folder).resolve()


def _has(folder: Path, package: str, version: str) -> bool:
    return (folder / f"{package.replace('-', '_')}-{version}.dist-info").is_dir()


def _require(folder: Path, package: str, version: str, *options: str) -> None:
    if not _has(folder, package, version):
        _install(folder, f"{package}=={version}", *options)


def _install(folder: Path, *arguments: str) -> None:
    # An interpreter named by MEGATRON_XENT_PYTHON may have no uv.
    if find_spec("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "install", "--upgrade"]
    _python("-m", *installer, "--quiet", "--target", str(folder), *arguments)


def _torchrun(ranks: int | str) -> list[str]:
    return ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]


def _python(*arguments: str, path: Sequence[Path] = (), label: str = "", **variables: str) -> None:
    """Runs this interpreter, with `path` ahead of its packages."""
    folders = filter(None, [*map(str, path), os.getenv("PYTHONPATH")])
    _run([sys.executable, *arguments], label, PYTHONPATH=os.pathsep.join(folders), **variables)


def _run(command: list[str], label: str = "", **variables: str) -> None:
    """Runs a command in the repository. A `label` starts each line of its output."""
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if label else {}
    environment = os.environ | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, errors="replace", **piped) as process:
        for line in process.stdout or ():
            print(f"[{label}] {line}", end="")
    if process.returncode:
        raise Failure(f"status {process.returncode} from {' '.join(command)}")


OWN = {it.__name__: it for it in (megatron, triton, modelopt, transformers, release)}
ENVIRONMENTS: dict[str, Callable[..., None]] = {
    **OWN,
    **{name: partial(framework, name) for name in FRAMEWORKS},
}


def usage() -> str:
    entries = [f"  {name} {function.__doc__}" for name, function in OWN.items()]
    return "\n".join([__doc__, *entries, f"  {' | '.join(FRAMEWORKS)} {framework.__doc__}"])


def main(name: str = "", *arguments: str) -> None:
    if name not in ENVIRONMENTS:
        sys.exit(f"{usage()}\n\nerror: name one of these environments")
    os.environ.setdefault("UV_SYSTEM_CERTS", "true")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # imports take three times as long without it
    try:
        ENVIRONMENTS[name](*arguments)
    except Failure as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(*sys.argv[1:])
