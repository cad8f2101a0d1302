"""What only a GPU can run: FP8, Transformer Engine's loss, and both FSDPs."""

import pytest
import torch

from tests.support.custom_heads import cap, in_layer
from tests.support.megatron_models import (
    FINE_GRAINED,
    RANKS,
    SHARDED,
    WITH_TE,
    Setup,
    needs_gpu,
    needs_ranks,
    needs_release,
    needs_te,
)
from tests.support.megatron_training import (
    TOLERANCES,
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    check_parity,
)
from tests.support.policy_losses import policy_loss_fused, policy_loss_stock

# isort: split
from megatron.core.distributed import TorchFullyShardedDataParallel
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

pytestmark = [needs_gpu, pytest.mark.usefixtures("megatron")]

BF16 = torch.bfloat16
TE_LOSS = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}


@needs_te
@pytest.mark.parametrize("loss", [{}, TE_LOSS], ids=["stock-loss", "te-loss"])
@pytest.mark.parametrize("recipe", [None, "delayed", "tensorwise", "blockwise"])
def test_transformer_engine(recipe, loss):
    config = {"hidden_size": 128 * RANKS, "kv_channels": 128, **loss}
    if recipe:
        if torch.cuda.get_device_capability() < (9, 0):
            pytest.skip("needs FP8")
        config.update(fp8="hybrid" if recipe == "delayed" else "e4m3", fp8_recipe=recipe)

    def tolerance_of(name):
        # Behind an FP8 layer, any change to a gradient moves some entries by a whole FP8 step.
        is_before_fp8 = recipe is None or "output_layer" in name or "final_layernorm" in name
        return TOLERANCES[BF16][1] if is_before_fp8 else 2**-3

    check_parity(SHARDED.but(dtype=BF16, config=config), tolerance_of)


def megatron_fsdp(strategy="optim_grads_params", **changes):
    ddp = {
        "use_megatron_fsdp": True,
        "gradient_reduce_div_fusion": False,
        "grad_reduce_in_fp32": False,
        "use_distributed_optimizer": True,
        "data_parallel_sharding_strategy": strategy,
        "overlap_grad_reduce": True,
        "overlap_param_gather": True,
    }
    return Setup(ddp=ddp, **changes)


class FsdpTrainer(Trainer):
    """Trains for three steps, and checks that the first batch has been learnt."""

    def __init__(self, setup, options, wrapper=FullyShardedDataParallel, **arguments):
        pytest.importorskip("einops", reason="Megatron-FSDP needs einops")
        super().__init__(setup.but(steps=3), options, wrapper=wrapper, **arguments)

    def train(self):
        run = super().train()
        first = run.losses[0][0].clone()
        self.step(0, evaluate=True)
        assert run.losses[-1][0].sum() < first.sum() - 1, "the model did not learn"
        return run


@needs_ranks
@pytest.mark.parametrize(
    "setup",
    [
        megatron_fsdp(),
        megatron_fsdp(tied=True),
        megatron_fsdp("optim_grads"),
        pytest.param(
            megatron_fsdp(config={"mtp_num_layers": 1, "mtp_kl_loss_weight": 0.5}),
            marks=needs_release(0, 21),
        ),
    ],
    ids=["parameters", "parameters-tied", "gradients", "mtp-kl"],
)
def test_megatron_fsdp(setup):
    stock, fused = (FsdpTrainer(setup, options).train() for options in (None, {}))
    assert_fused(fused, stock)
    assert_same_training(fused, stock)


@needs_ranks
@pytest.mark.parametrize("reads", [False, True])
def test_megatron_fsdp_with_a_layer_of_one_s_own(reads):
    setup = megatron_fsdp(prepare=in_layer(lambda z: cap(z.clamp(min=-2) if reads else z)))
    stock, run = (FsdpTrainer(setup, options).train() for options in (None, {}))
    assert_stock_because(run, "clamp") if reads else assert_fused(run, stock)
    assert_same_training(run, stock)


@needs_ranks
@needs_release(0, 19)
def test_megatron_fsdp_under_the_fine_grained_1f1b_plan():
    setup = megatron_fsdp(ep=RANKS, dtype=BF16, config=FINE_GRAINED)
    stock, fused = (FsdpTrainer(setup, options).step() for options in (None, {}))
    assert_fused(fused, stock)
    assert_same_training(fused, stock, BF16)


@needs_ranks
def test_megatron_fsdp_knows_the_head_as_column_parallel():
    def head_attributes(options):
        weight = FsdpTrainer(megatron_fsdp(), options).chunks[0].output_layer.weight
        return getattr(weight, "_tensor_parallel_mode", None), weight.placements

    assert head_attributes({}) == head_attributes(None)


@needs_ranks
def test_model_logits_under_megatron_fsdp_are_dense():
    stock = FsdpTrainer(megatron_fsdp(), None, call=policy_loss_stock).train()
    run = FsdpTrainer(megatron_fsdp(), None, call=policy_loss_fused).train()
    assert_stock_because(run, "Megatron-FSDP")
    assert_same_training(run, stock)


@needs_ranks
def test_torch_fsdp2_stays_stock():
    setup = Setup(config={"transformer_impl": "transformer_engine" if WITH_TE else "local"})
    stock, run = (
        Trainer(setup, options, wrapper=TorchFullyShardedDataParallel).train()
        for options in (None, {})
    )
    assert_stock_because(run, "FSDP2")
    assert_same_training(run, stock)
