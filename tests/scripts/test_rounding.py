"""The table of what 16-bit logits do to a ratio and a margin, at a toy's size."""

import re

import torch

from scripts.accuracy import rounding
from tests.support.reference import make_problem


def test_the_gap_closes_with_fp32_logits_or_with_rounding_on_both_sides(tmp_path, capsys):
    problem = make_problem((2 * rounding.RESPONSE,), 16, 300, torch.bfloat16, "cpu")
    torch.save(vars(problem), tmp_path / "states.pt")
    rounding.main(["--states", str(tmp_path / "states.pt")])
    bf16, fp16, fp32, both = map(float, re.findall(r"(\S+) on average", capsys.readouterr().out))
    assert bf16 > 4 * fp16 > 1e-3 and max(fp32, both) < 1e-5
