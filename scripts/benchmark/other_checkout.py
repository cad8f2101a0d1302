"""The benchmark's cases on another checkout of the package, in this process.

Two versions can't share a name, since each registers operators under it. So the other one is
imported from a renamed copy, together with a copy of the cases that calls it.
"""

import atexit
import importlib
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import megatron_xent
from scripts.benchmark.contender import Contender
from scripts.benchmark.inputs import Shape

# A subpackage, so that neither version takes the other's wrappers of Megatron for a stranger's.
PACKAGE = "megatron_xent.other"
BENCHMARK = "benchmark_other"
# The timer, the floor and Megatron's process group stay this checkout's.
_MODULE = re.compile(r"(?<![\w.])megatron_xent(?=\.\w| import | as )(?![.\w]*\._self_check)")
_OPERATOR_OR_ATTRIBUTE = re.compile(r"(?<=[._])megatron_xent|megatron_xent(?=::|_)")


@cache
def cases_of(checkout: Path) -> dict[str, Callable[[Shape], list[Contender]]]:
    """Imports the package in `checkout`. A process can do so for one checkout only."""
    if not (checkout / "megatron_xent" / "__init__.py").is_file():
        raise ValueError(f"{checkout} has no package megatron_xent")
    if PACKAGE in sys.modules:
        raise ValueError("another checkout has been imported already")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    _copy_renamed(checkout / "megatron_xent", folder / "megatron_xent" / "other")
    _copy_renamed(Path(__file__).parent, folder / "path" / BENCHMARK)
    megatron_xent.__path__.append(str(folder / "megatron_xent"))
    sys.path.append(str(folder / "path"))
    return importlib.import_module(f"{BENCHMARK}.cases").CASES


def _copy_renamed(source: Path, target: Path) -> None:
    for file in source.rglob("*.py"):
        text = _OPERATOR_OR_ATTRIBUTE.sub("megatron_xent_other", file.read_text())
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_MODULE.sub(PACKAGE, text).replace("scripts.benchmark", BENCHMARK))
