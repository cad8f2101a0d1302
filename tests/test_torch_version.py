"""Which versions of torch pip accepts, and which the package does once it is installed."""

import contextlib
import importlib
import re

import pytest
import torch
from packaging.requirements import Requirement
from torch.torch_version import TorchVersion

from megatron_xent import _torch_version
from tests.support.jobs import REPOSITORY


@pytest.mark.parametrize(
    ("version", "is_supported"),
    [
        ("2.8.0+cu128", False),
        ("2.9.0a0+50eac811a6.nv25.09", True),
        ("2.9.1+cu128", True),
        ("2.11.0a0+eb65b36914.nv26.02", True),
        ("2.17.0.dev20261201", True),
    ],
)
def test_pip_and_the_import_agree(monkeypatch, version, is_supported):
    tomllib = pytest.importorskip("tomllib")  # new in Python 3.11
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    (requirement,) = map(Requirement, project["dependencies"])
    assert requirement.specifier.contains(version) == is_supported

    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    refusal = pytest.raises(ImportError, match=re.escape(f"2.9 or later, got {version}"))
    with contextlib.nullcontext() if is_supported else refusal:
        importlib.reload(_torch_version)
