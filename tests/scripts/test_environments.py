"""The runner of the tests that need other packages. CI runs it on the real ones."""

import os
import subprocess
import sys

import pytest

from scripts import environments


def script(name, *arguments, cwd):
    env = {"PATH": os.environ["PATH"], "MEGATRON_XENT_PYTHON": sys.executable}
    command = [environments.ROOT / "scripts" / name, *arguments]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "command, message",
    [
        ("test.sh --in", "name one of these"),
        ("test_framework.sh vrel", "verl-bridge"),
        ("test_framework.sh slime", "set MEGATRON_XENT_SLIME to a checkout"),
        ("test_releases.sh --patch nowhere", "nowhere is neither a version nor"),
    ],
)
def test_bad_arguments_are_named(tmp_path, command, message):
    result = script(*command.split(), cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr


def test_every_checkout_is_tested_and_a_failure_is_named(tmp_path):
    for name, status in (("bad", 1), ("good", 0)):
        (tmp_path / name / "megatron" / "core").mkdir(parents=True)
        # In pytest's place, which shows that the checkout leads the path.
        (tmp_path / name / "pytest.py").write_text(f"print('ran'); raise SystemExit({status})")
    result = script("test_releases.sh", "--patch", "bad", "good", cwd=tmp_path)
    assert "[bad] ran" in result.stdout and "[good] ran" in result.stdout
    assert result.returncode == 1 and result.stderr.endswith("failed on megatron-core bad\n")
    assert script("test_releases.sh", "--patch", "good", cwd=tmp_path).returncode == 0
