"""The sampled backward's table of errors, at a toy's size."""

import re

from scripts.accuracy import sampled


def test_each_loss_errs_less_with_more_samples_and_least_with_none(capsys):
    sampled.main(["--random", "32x2000", "--tokens", "200"])
    tables = capsys.readouterr().out.split("bf16 logits")[1:]
    assert len(tables) == 3
    for table in tables:
        errors = re.findall(r"(?:fused|K = \d+) +dX (\S+), dW (\S+);", table)
        of_dx, of_dw = zip(*errors, strict=True)
        if table is tables[-1]:  # a dense teacher's dW stays exact
            assert len(set(of_dw)) == 1 and float(of_dw[0]) < 5e-3
        for column in (of_dx,) if table is tables[-1] else (of_dx, of_dw):
            exact, few, some, many = map(float, column)
            assert 0 < exact < 5e-3 and exact < many < some < few / 2  # at least as 1 / √K
