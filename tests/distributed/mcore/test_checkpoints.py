"""Checkpoints pass between fused and stock models, and between tensor-parallel sizes."""

import pytest
import torch

from tests.support.megatron_models import (
    RANKS,
    RELEASE,
    Setup,
    build_model,
    make_batch,
    without,
)

# isort: split
from megatron.core import dist_checkpointing, parallel_state

from megatron_xent.mcore import patch_model

pytestmark = pytest.mark.usefixtures("megatron")


def sharded_state(model):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(metadata={"dp_cp_group": group})


@pytest.mark.parametrize(
    ("saver_is_fused", "tied", "saver_tp", "loader_tp"),
    [
        (True, False, RANKS, 1),
        (True, True, 1, RANKS),
        (False, False, 1, RANKS),
        (False, True, RANKS, 1),
    ],
    ids=["fused-to-stock", "fused-to-stock-tied", "stock-to-fused", "stock-to-fused-tied"],
)
def test_round_trip(shared_path, saver_is_fused, tied, saver_tp, loader_tp):
    if RELEASE < (0, 18):
        pytest.importorskip("psutil", reason="this release's writer hangs without psutil")

    def build(tp, fused, seed):
        shape = {"hidden_size": 32 * RANKS, "num_attention_heads": RANKS}
        model = build_model(Setup(tp=tp, tied=tied, config=shape), seed)
        return patch_model(model) if fused else model

    batch = without(make_batch(), "loss_mask")
    saver = build(saver_tp, saver_is_fused, seed=1)
    expected = saver(**batch)
    dist_checkpointing.save(sharded_state(saver), str(shared_path))

    loader = build(loader_tp, not saver_is_fused, seed=2)
    assert not torch.allclose(loader(**batch), expected, atol=0.1)
    state = dist_checkpointing.load(sharded_state(loader), str(shared_path), strict="raise_all")
    loader.load_state_dict(state)
    torch.testing.assert_close(loader(**batch), expected, atol=2e-5, rtol=0)
    torch.distributed.barrier()  # before rank 0 removes the folder
