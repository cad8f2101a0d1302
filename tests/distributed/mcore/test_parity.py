"""A patched model trains as the stock one does, in every set-up, and forms no logits."""

import pytest
import torch

from tests.support.custom_heads import add_bias, call_with_winners, favour_winners
from tests.support.megatron_models import (
    FINE_GRAINED,
    MOE,
    MTP,
    MUP,
    OVERLAPPED,
    PIPELINED,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    WITH_TE,
    Setup,
    case,
    make_batch,
    needs,
    needs_mup,
    needs_ranks,
    needs_release,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    call_model,
    check_parity,
)

# isort: split

from megatron_xent.mcore import unpatch_model

pytestmark = pytest.mark.usefixtures("megatron")

BF16 = torch.bfloat16
ATTENTION_DTYPE = BF16 if WITH_TE else torch.float32  # TE's CP and packing are 16-bit only


def freeze_head(chunk):
    chunk.output_layer.weight.requires_grad_(False)


def freeze_all_but_head(chunk):
    chunk.requires_grad_(False)
    chunk.output_layer.weight.requires_grad_(True)


def tie_by_hand(chunk):
    chunk.output_layer.weight = chunk.embedding.word_embeddings.weight


@pytest.mark.parametrize(
    "setup",
    [
        case("tp", SHARDED),
        case("tp-tied", SHARDED.but(tied=True)),
        case("sp", SEQUENCE_PARALLEL, needs_ranks),
        case("sp-tied-bf16", SEQUENCE_PARALLEL.but(tied=True, dtype=BF16)),
        case("pp", PIPELINED, needs_ranks),
        case("pp-tied", PIPELINED.but(tied=True), needs_ranks),
        case("pp-interleaved", PIPELINED.but(vp=2, tied=True), needs_ranks),
        case(
            "tp-sp-pp",
            Setup(tp=2, sp=True, pp=2, tied=True),
            needs(RANKS % 4 == 0, "a multiple of 4 ranks"),
        ),
        case("cp", Setup(cp=RANKS, dtype=ATTENTION_DTYPE), needs_ranks),
        case("packed", SEQUENCE_PARALLEL.but(packed=True, dtype=ATTENTION_DTYPE)),
        case("cp-packed", Setup(cp=RANKS, packed=True, dtype=ATTENTION_DTYPE), needs_ranks),
        case("dp-overlapped", Setup(ddp=OVERLAPPED, steps=4)),
        case("dp-overlapped-tied", Setup(ddp=OVERLAPPED, steps=4, tied=True)),
        case("per-token-loss", Setup(config={"calculate_per_token_loss": True})),
        case(
            "recompute-full",
            SEQUENCE_PARALLEL.but(
                config={
                    "recompute_granularity": "full",
                    "recompute_method": "uniform",
                    "recompute_num_layers": 1,
                }
            ),
        ),
        case("recompute-selective", SHARDED.but(config={"recompute_granularity": "selective"})),
        case("frozen-head", SEQUENCE_PARALLEL.but(prepare=freeze_head)),
        case("frozen-body", SEQUENCE_PARALLEL.but(prepare=freeze_all_but_head)),
        case("bias", SEQUENCE_PARALLEL.but(prepare=add_bias)),
        case("skip-bias-add", SHARDED.but(prepare=lambda chunk: add_bias(chunk, True))),
        case("mup", SHARDED.but(config=MUP, tied=True), needs_mup),
        case("moe", Setup(ep=RANKS, config=MOE)),
        case("hybrid", SEQUENCE_PARALLEL.but(kind="hybrid", tied=True), needs_release(0, 18)),
        case("hybrid-pp", PIPELINED.but(kind="hybrid"), needs_release(0, 18), needs_ranks),
        case("mamba", SHARDED.but(kind="mamba")),
    ],
)
def test_trains_as_stock(setup):
    check_parity(setup)


@pytest.mark.parametrize(
    "setup",
    [
        case("sp", SEQUENCE_PARALLEL.but(config=MTP)),
        case("tied", SHARDED.but(config=MTP, tied=True)),
        case("pp-tied", PIPELINED.but(config=MTP, tied=True), needs_ranks),
        case("mup", SHARDED.but(config={**MTP, **MUP}), needs_mup),
        case(
            "detached-heads",
            SHARDED.but(config={**MTP, "mtp_detach_heads": True}),
            needs_release(0, 19),
        ),
        case(
            "early-backward",
            SHARDED.but(config={**MTP, "mtp_loss_early_backward": True}),
            needs_release(0, 21),
        ),
    ],
)
def test_multi_token_prediction(setup):
    assert bool(check_parity(setup).metrics[0]) == (setup.pp == 1 or _is_last_rank())


def _is_last_rank():
    return torch.distributed.get_rank() == RANKS - 1


@needs_release(0, 19)
def test_mtp_acceptance_counts_come_from_the_true_argmax():
    run = check_parity(SHARDED.but(config=MTP, prepare=favour_winners), call=call_with_winners)
    counts = {name: values for name, values in run.metrics[0].items() if "loss" not in name}
    correct, total = counts["correct_values"], counts["total_values"]
    assert ((correct > 0) & (correct < total)).all()


@pytest.mark.parametrize("fusion", [False, True], ids=["unfused", "accumulation-fusion"])
@pytest.mark.parametrize(
    "setup",
    [
        case("fp32-main-grad", SEQUENCE_PARALLEL.but(dtype=BF16)),
        case("bf16-main-grad", SHARDED.but(dtype=BF16, ddp={"grad_reduce_in_fp32": False})),
        case("tied", SHARDED.but(tied=True)),
        case("tied-by-hand", SHARDED.but(prepare=tie_by_hand)),
        case("pp-tied-mtp", PIPELINED.but(tied=True, config=MTP), needs_ranks),
    ],
)
def test_weight_gradient_goes_straight_into_main_grad(setup, fusion):
    stock = Trainer(setup, None).train()
    trainer = Trainer(setup, {})
    # Set late, since the model's other stock layers would ask for Apex.
    trainer.config.gradient_accumulation_fusion = fusion
    assert_same_training(trainer.train(), stock, setup.dtype)
    assert_fused(trainer.run, stock)
    if stock.has_head:
        chunk = trainer.chunks[-1]
        weight = (
            chunk.shared_embedding_or_output_weight() if setup.tied else chunk.output_layer.weight
        )
        assert weight.grad_added_to_main_grad
        is_untied = not setup.tied and setup.prepare is not tie_by_hand
        assert weight.sparse_placeholder_grad == is_untied


def test_a_hook_on_the_weight_sees_and_changes_its_gradient():
    def double_gradient(chunk):
        chunk.output_layer.weight.register_hook(lambda gradient: 2 * gradient)

    check_parity(SHARDED.but(prepare=double_gradient))


def test_autograd_grad_under_ddp_gets_the_gradient_and_spares_main_grad():
    def gradient(options):
        trainer = Trainer(SHARDED, options)
        weight, norm = (
            trainer.chunks[0].output_layer.weight,
            trainer.chunks[0].decoder.final_layernorm,
        )
        loss = trainer.models[0](**without(make_batch(), "loss_mask")).sum()
        torch.autograd.grad(loss, norm.weight)
        (result,) = torch.autograd.grad(
            trainer.models[0](**without(make_batch(), "loss_mask")).sum(), weight
        )
        assert not weight.main_grad.any()
        return result

    torch.testing.assert_close(gradient({}), gradient(None), atol=1e-4, rtol=0)


def test_fused_and_stock_microbatches_add_up():
    """A stock gradient must not be lost after a fused one has gone into main_grad."""

    def unpatch_after_first(model, batch):
        result = call_model(model, batch)
        unpatch_model(model)
        return result

    mixed = Trainer(SHARDED, {}, call=unpatch_after_first).train()
    assert mixed.logits_made == 1
    assert_same_training(mixed, Trainer(SHARDED, None).train())


def test_fp16_skips_the_overflow_step_and_goes_on():
    scaling = {"initial_loss_scale": 2.0**40, "hysteresis": 1, "min_loss_scale": 1.0}
    runs = []
    for options in (None, {}):
        trainer = Trainer(SHARDED.but(dtype=torch.float16, steps=2), options, optimizer=scaling)
        trainer.step(0)
        assert trainer.optimizer.get_loss_scale() == 2.0**39
        optimizer = getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])[0]
        optimizer.grad_scaler._scale.fill_(2.0**10)
        trainer.step(1)
        runs.append(trainer.step(2, evaluate=True))
    stock, fused = runs
    assert fused.updated == [False, True]
    assert_fused(fused, stock)
    assert_same_training(fused, stock, torch.float16)


@pytest.mark.parametrize(
    "setup", [case("sp-mtp", SEQUENCE_PARALLEL.but(config=MTP)), case("pp", PIPELINED, needs_ranks)]
)
def test_evaluation(setup):
    stock, fused = (Trainer(setup, options).step(evaluate=True) for options in (None, {}))
    assert_fused(fused, stock)
    assert_same_training(fused, stock)


@pytest.mark.parametrize("config", [{}, MTP], ids=["plain", "mtp"])
@pytest.mark.parametrize("label", [-100, -1, 10**6])
def test_any_label_is_fine_where_the_mask_is_0(label, config):
    def call(model, batch):
        labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, label)
        return call_model(model, {**batch, "labels": labels.int()})

    check_parity(SHARDED.but(config=config), call=call)


def test_native_loss_fusion_gives_way():
    stock = Trainer(SHARDED, None).train()
    fused = Trainer(SHARDED.but(config={"cross_entropy_loss_fusion": True}), {}).train()
    assert_fused(fused, stock)
    assert_same_training(fused, stock)


@needs_ranks
def test_fine_grained_1f1b_plan():
    check_parity(Setup(ep=RANKS, dtype=BF16, config=FINE_GRAINED))
