"""What Triton 3.4 asks of the kernels. CI has a newer one, so it can only read their source."""

import ast
import graphlib
import shutil

import pytest

from megatron_xent.kernels.machine import OLDEST_TRITON
from scripts.environments import TRITONS
from tests.support.jobs import REPOSITORY, python


def test_the_oldest_that_is_accepted_is_tested_before_a_release():
    assert tuple(map(int, TRITONS[0].split("."))) == (*OLDEST_TRITON, 0)


def test_no_device_function_recurses():
    calls = {}
    for path in (REPOSITORY / "megatron_xent" / "kernels" / "gpu").rglob("*.py"):
        for function in ast.parse(path.read_bytes()).body:
            if "triton.jit" in map(ast.unparse, getattr(function, "decorator_list", ())):
                called = (it.func for it in ast.walk(function) if isinstance(it, ast.Call))
                calls.setdefault(function.name, set()).update(map(ast.unparse, called))
    assert "store_tile" in calls
    graphlib.TopologicalSorter(calls).prepare()


@pytest.mark.slow
def test_a_changed_constant_is_not_served_from_the_disk_cache(tmp_path):
    def cache_key():
        code = (
            "from megatron_xent.kernels.gpu.forward.general import _summarize_values as kernel;"
            "print(kernel.function.cache_key)"
        )
        result = python("-B", "-c", code, cwd=tmp_path, TRITON_INTERPRET="0")
        assert result.code == 0, result.output
        return result.output.split()[-1]

    shutil.copytree(REPOSITORY / "megatron_xent", tmp_path / "megatron_xent")
    before, constants = cache_key(), tmp_path / "megatron_xent/kernels/gpu/constants.py"
    assert cache_key() == before
    constants.write_text(constants.read_text() + "LOG2E = tl.constexpr(1.5)\n")
    assert cache_key() != before
