"""verl's `forward_kl_topk`: the terms of the KL at the teacher's ids, and none for the rest."""

import torch
from torch import Tensor

from megatron_xent import TokenStats


def top_k_outputs(
    student: TokenStats, teacher_ids: Tensor, teacher_log_probs: Tensor, floor: float | None
) -> dict[str, Tensor]:
    """Each token's loss, and what verl logs beside it. Both log-probs are clamped at `floor`.

    An id of -1 counts towards the teacher's mass alone.
    """
    assert student.log_probs_at is not None and student.top_k is not None
    ours, theirs = student.log_probs_at, teacher_log_probs
    if floor is not None:
        ours, theirs = ours.clamp(min=floor), theirs.clamp(min=floor)
    theirs, is_known = theirs.to(ours.dtype), teacher_ids >= 0
    terms = (theirs.exp() * (theirs - ours)).where(is_known, 0)

    with torch.no_grad():
        # A search, since comparing all pairs would take K * K bytes for each token.
        likeliest, wanted = student.top_k.ids.sort().values, teacher_ids.long()
        places = torch.searchsorted(likeliest, wanted).clamp(max=likeliest.shape[-1] - 1)
        is_shared = is_known & (likeliest.gather(-1, places) == wanted)
        shared = is_shared.sum(-1)
        metrics = {
            "student_mass": ours.exp().where(is_known, 0).sum(-1),
            "teacher_mass": theirs.exp().sum(-1),
            "overlap_count": shared,
            "overlap_token_advantage": -terms.where(is_shared, 0).sum(-1) / shared.clamp(min=1),
        }
    return {"distillation_losses": terms.sum(-1), **metrics}
