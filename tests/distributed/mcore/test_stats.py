"""The figures of --fused-lm-head-log-stats, against plain torch on the gathered logits."""

import argparse
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.custom_heads import wrap_layer
from tests.support.megatron_models import (
    MTP,
    SEQUENCE_PARALLEL,
    SHARDED,
    Setup,
    build_model,
    make_batch,
    token_weights,
    without,
)
from tests.support.megatron_training import watch

# isort: split
from megatron.core import parallel_state

from megatron_xent.mcore import patch_from_arguments, patch_model
from megatron_xent.mcore._training import flags as _flags
from megatron_xent.mcore._training import stats as _stats

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.fixture
def stats(monkeypatch):
    """Without the training loop, which older wheels lack. tests/mcore runs it."""
    monkeypatch.setattr(_flags, "log_with_megatron", lambda: None)
    monkeypatch.setattr(_stats, "STEP_STATS", _stats._StepStats())
    return _stats.STEP_STATS


@torch.no_grad()
def main_logits(model, batch):
    with (
        mock.patch.object(model, "mtp_process", False),
        mock.patch.object(model.config, "mtp_num_layers", None),
    ):
        return model(**without(batch, "labels"), runtime_gather_output=True).double()


def log_stats(model, z_loss):
    flags = {"fused_lm_head": True, "fused_lm_head_log_stats": True, "fused_lm_head_z_loss": z_loss}
    return patch_from_arguments(model, argparse.Namespace(**flags))


@pytest.mark.parametrize(
    ("setup", "z_loss"),
    [
        (SEQUENCE_PARALLEL, 0.01),
        (Setup(), 0.01),
        (SHARDED.but(config=MTP), None),
        (SHARDED.but(prepare=wrap_layer), 0.01),
        (SHARDED.but(prepare=wrap_layer), None),
    ],
    ids=["sp", "dp", "mtp", "stock-z-loss", "stock"],
)
def test_they_cover_the_counted_tokens_of_all_microbatches_and_replicas(stats, setup, z_loss):
    model, replicas = build_model(setup), dist.get_world_size() // setup.tp
    batches, columns = [make_batch(seed) for seed in range(2 * replicas)], []
    for batch in batches:
        logits = main_logits(model, batch)
        batch["labels"][:, ::3] = logits.argmax(-1)[:, ::3]
        batch["loss_mask"] *= token_weights(batch["loss_mask"])
        batch["labels"][1, 3] = -100
        weights = batch["loss_mask"] * (batch["labels"] >= 0)
        columns.append([weights, logits.argmax(-1) == batch["labels"], logits.logsumexp(-1)])
    weights, hits, logsumexp = map(torch.stack, zip(*columns, strict=True))
    expected = {
        "token accuracy": (weights * hits).sum() / weights.sum(),
        "mean logsumexp": (weights * logsumexp).sum() / weights.sum(),
        "max logsumexp": logsumexp[weights > 0].max(),
        "lm z-loss": (z_loss or 0) * (weights * logsumexp**2).sum() / weights.sum(),
    }

    with watch(model) as run:
        log_stats(model, z_loss)
        model(**make_batch(seed=99))
        stats.take()
        for batch in batches[parallel_state.get_data_parallel_rank() :: replicas]:
            model.train()(**batch)
            model.eval()(**make_batch(seed=98))
    assert (run.logits_made == 0) == (setup.prepare is not wrap_layer)
    assert 0.2 < expected["token accuracy"] < 0.5
    torch.testing.assert_close(stats.take(), expected, check_dtype=False, rtol=1e-5, atol=0)
    assert not any(stats.take().values())


def test_they_change_no_bit_of_the_loss(stats):
    model, batch = build_model(), make_batch()
    expected = patch_model(model, z_loss=0.01)(**batch)
    assert torch.equal(log_stats(model, 0.01)(**batch), expected)
    assert stats.take()["mean logsumexp"] > 0
