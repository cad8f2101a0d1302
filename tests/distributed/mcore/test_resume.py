"""Which flags a checkpoint's saved arguments bring back. tests/mcore resumes real runs."""

from argparse import Namespace

import pytest
import torch.distributed as dist

pytest.importorskip("megatron.core")

from megatron_xent.mcore._training.resume import omitted_flags

SHAPING = {"fused_lm_head_softcap": 2.0, "fused_lm_head_mask_padding": True}


def flags(**changes):
    """Just the attributes that the first release saved."""
    names = ("budget_mb", "softcap", "label_smoothing", "z_loss")
    defaults = {f"fused_lm_head_{name}": None for name in names}
    defaults.update(fused_lm_head_mask_padding=False, fused_lm_head_no_skip=False)
    return Namespace(**{"fused_lm_head": True, **defaults, **changes})


@pytest.mark.parametrize(
    ("saved", "given", "omitted", "warning"),
    [
        (flags(**SHAPING, fused_lm_head_z_loss=0.1), flags(), SHAPING, None),
        (flags(**SHAPING), flags(**SHAPING), {}, None),
        (
            flags(**SHAPING),
            flags(fused_lm_head_softcap=3.0),
            {"fused_lm_head_mask_padding": True},
            "3.0 changes the model: the checkpoint was trained with --fused-lm-head-softcap",
        ),
        (flags(), flags(fused_lm_head_mask_padding=True), {}, "trained without it"),
        (flags(fused_lm_head_softcap=2.0), Namespace(), {}, "only restored under --fused-lm-head"),
        (Namespace(), flags(**SHAPING), {}, None),
        (flags(fused_lm_head=False), flags(**SHAPING), {}, None),
        (None, flags(), {}, None),
        (flags(), flags(fused_lm_head_backward_samples=128), {}, None),
        (flags(fused_lm_head_backward_samples=128), flags(), {}, None),
    ],
    ids=[
        "omitted",
        "same",
        "differs",
        "added",
        "no-flag",
        "stock",
        "stock-by-launcher",
        "no-args",
        "starts-sampling",
        "stops-sampling",
    ],
)
def test_what_comes_back_and_what_rank_0_says(capsys, recwarn, saved, given, omitted, warning):
    assert omitted_flags(saved, given) == omitted
    speaks = dist.get_rank() == 0
    assert capsys.readouterr().out.count("is restored from the checkpoint") == len(omitted) * speaks
    assert [warning in str(it.message) for it in recwarn] == [True] * (speaks and bool(warning))
