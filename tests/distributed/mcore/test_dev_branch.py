"""The head of Megatron-LM's dev branch. On a release, a stand-in of the same shape plays it."""

import pytest
import torch

from tests.support.custom_heads import in_layer
from tests.support.megatron_models import (
    IS_DEV_BRANCH,
    MTP,
    SEQUENCE_PARALLEL,
    build_model,
    make_batch,
    needs,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    announcements,
    assert_fused,
    assert_same_training,
    check_parity,
    watch,
)
from tests.support.policy_losses import policy_loss_fused, policy_loss_stock

# isort: split
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear

from megatron_xent.mcore import patch_model

pytestmark = pytest.mark.usefixtures("megatron")


class LayerWithLoss(ColumnParallelLinear):
    def forward(
        self,
        input_,
        weight=None,
        runtime_gather_output=None,
        output_cross_entropy_loss=False,
        labels=None,
    ):
        assert not output_cross_entropy_loss, "that kernel needs Blackwell"
        return super().forward(input_, weight, runtime_gather_output)


class ModelWithChoice(GPTModel):
    def _postprocess(self, hidden_states, labels, loss_mask=None, **_):
        if labels is not None and self.fuse_linear_cross_entropy:
            return self.output_layer(input_=hidden_states, output_cross_entropy_loss=True)
        logits, _ = self.output_layer(input_=hidden_states, weight=None)
        if labels is None:
            return logits.transpose(0, 1).contiguous()
        return self.compute_language_model_loss(labels, logits)


def as_on_dev(chunk, linear=False):
    if not IS_DEV_BRANCH:
        chunk.__class__, chunk.output_layer.__class__ = ModelWithChoice, LayerWithLoss
    chunk.fuse_linear_cross_entropy = linear
    if linear:
        chunk.config.cross_entropy_loss_fusion = True
        chunk.config.cross_entropy_fusion_impl = "linear"


DEV = SEQUENCE_PARALLEL.but(prepare=as_on_dev)
LINEAR = DEV.but(prepare=lambda chunk: as_on_dev(chunk, linear=True))


def test_it_fuses_by_patch_model():
    check_parity(DEV)


def test_it_fuses_by_flag(parse, capsys):
    stock = Trainer(DEV, None).train()
    parse("--fused-lm-head --fused-lm-head-strict")
    run = Trainer(DEV, None).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)
    assert len(announcements(capsys)) == (torch.distributed.get_rank() == 0)


def test_it_fuses_by_model_logits():
    stock = Trainer(DEV, None, call=policy_loss_stock).train()
    run = Trainer(DEV, None, call=policy_loss_fused).train()
    assert_fused(run, stock)
    assert_same_training(run, stock)


@pytest.mark.parametrize(
    "config",
    [{}, pytest.param(MTP, marks=needs(IS_DEV_BRANCH, "the dev branch"))],
    ids=["plain", "mtp"],
)
def test_its_own_linear_fusion_gives_way(config):
    stock = Trainer(DEV.but(config=config), None).train()
    trainer = Trainer(LINEAR.but(config=config), {})
    assert_fused(trainer.train(), stock)
    assert_same_training(trainer.run, stock)
    assert trainer.chunks[0].fuse_linear_cross_entropy
    assert trainer.config.cross_entropy_fusion_impl == "linear"


def test_on_the_stock_path_linear_fusion_keeps_the_options_and_ignores_labels():
    batch, losses = without(make_batch(), "loss_mask"), []
    batch["labels"][1, ::2] = -100
    for change in (lambda z: z, lambda z: z + 0):
        model = build_model(LINEAR)
        in_layer(change)(model)
        with watch(model) as run:
            losses.append(patch_model(model, softcap=2.0)(**batch))
    assert run.logits_made == 1 and not losses[1][1, ::2].any()
    torch.testing.assert_close(*losses)
