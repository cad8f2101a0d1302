"""Installing the package, with any of its extras, leaves a container's own packages alone."""

import pytest
from packaging.requirements import Requirement

from tests.support.jobs import REPOSITORY


def test_only_what_the_package_imports_has_bounds():
    """pip replaces what is out of bounds, such as a Transformer Engine built for that container."""
    tomllib = pytest.importorskip("tomllib")  # new in Python 3.11
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    lines = sum(project["optional-dependencies"].values(), project["dependencies"])
    bounded = {it.name for it in map(Requirement, lines) if it.specifier}
    assert bounded == {"torch", "megatron-core"}
