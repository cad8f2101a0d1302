"""The top-p recipe under tensor and sequence parallelism, against the unsharded layer in fp64."""

import pytest
import torch

from tests.support import nucleus
from tests.support.doc_samples import recipe
from tests.support.sharded import WIDTH, Sharded


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_top_p_without_top_k(device, group, sequence_parallel, is_padded):
    shape, vocab_size = (4 * group.size(), 2), 2 * WIDTH * group.size() - 7 * is_padded
    case = Sharded(
        device,
        group,
        shape=shape,
        width=2 * WIDTH,
        dtype=torch.float32,
        sequence_parallel=sequence_parallel,
        temperature=nucleus.temperatures(shape, device),
        vocab_size=vocab_size if is_padded else None,
    )
    exact = case.exact_logits()
    allowed = nucleus.allowed_ids(exact, top_p=0.9)
    assert allowed.sum(-1).min() < 256 and allowed.sum(-1).max() > 0.8 * vocab_size

    log_prob = recipe("filtered_log_prob")(case.logits(), case.labels, -1, 0.9, chunk=3)
    case.compare(log_prob, nucleus.log_prob(exact, case.labels, allowed))
