"""The FP8 backward's table of errors, at a toy's size."""

import re

import pytest

from scripts.accuracy import fp8 as accuracy

pytestmark = pytest.mark.usefixtures("fp8_kernels")


def test_the_table_of_errors(capsys):
    accuracy.main(["--random", "32x2000", "--tokens", "200"])
    errors = re.findall(r"fused, FP8 +dX (\S+), dW (\S+);", capsys.readouterr().out)
    assert len(errors) == 4 and all(1e-3 < float(it) < 4e-3 for it in errors[0])
