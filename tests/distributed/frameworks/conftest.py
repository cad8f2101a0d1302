"""A file here needs its framework, so runs only when named, as by scripts/test_framework.sh."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite(f"{__package__}.bridge_runs", f"{__package__}.verl_on_cpu")


def pytest_ignore_collect(collection_path, config):
    named = {Path(argument.split("::")[0]).name for argument in config.args}
    return None if collection_path.name in named else True
