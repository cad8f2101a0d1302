"""A file here needs its framework, so runs only when named, as by scripts/test_framework.sh."""

from pathlib import Path


def pytest_ignore_collect(collection_path, config):
    named = {Path(argument.split("::")[0]).name for argument in config.args}
    return None if collection_path.name in named else True
