"""`mtp_kl_loss_weight`: stock's loss, metrics and gradients, without logits."""

import pytest
import torch

from tests.support.custom_heads import (
    add_bias,
    call_with_winners,
    cap,
    favour_winners,
    in_layer,
    in_loss_method,
)
from tests.support.megatron_models import (
    MTP,
    MUP,
    PIPELINED,
    RANKS,
    SEQUENCE_PARALLEL,
    SHARDED,
    Setup,
    case,
    needs_ranks,
    needs_release,
    without,
)
from tests.support.megatron_training import (
    Trainer,
    assert_fused,
    assert_same_training,
    assert_stock_because,
    check_parity,
)

# isort: split
from megatron.core.models.gpt import gpt_model

import megatron_xent as mx
from megatron_xent._terms.softmax import SoftmaxTerm

pytestmark = [pytest.mark.usefixtures("megatron"), needs_release(0, 21)]

# With so large a share, an error in the KL's gradient can't hide behind the main loss's.
KL = {**MTP, "mtp_kl_loss_weight": 0.7, "mtp_loss_scaling_factor": 4.0}
HOT = {**KL, "mtp_kd_logit_temperature": 2.0, "mtp_ce_loss_weight": 0.4}


@pytest.mark.parametrize(
    "setup",
    [
        case("sp", SEQUENCE_PARALLEL.but(config=KL)),
        case("temperature-tied", SHARDED.but(config=HOT, tied=True)),
        case(
            "own-scale-bias", SHARDED.but(config={**HOT, "mtp_kd_loss_scale": 3}, prepare=add_bias)
        ),
        case("scale-of-0", SHARDED.but(config={**HOT, "mtp_kd_loss_scale": 0.0})),
        case("kl-alone", SEQUENCE_PARALLEL.but(config={**HOT, "mtp_ce_loss_weight": 0.0})),
        case("mup", SHARDED.but(config={**HOT, **MUP})),
        case("detached-heads", SHARDED.but(config={**HOT, "mtp_detach_heads": True})),
        case("early-backward", SHARDED.but(config={**HOT, "mtp_loss_early_backward": True})),
        case("per-token", SHARDED.but(config={**HOT, "calculate_per_token_loss": True})),
        case("packed-sp", SEQUENCE_PARALLEL.but(config=HOT, packed=True)),
        case("pp-tied", PIPELINED.but(config=HOT, tied=True), needs_ranks),
        case("cp", Setup(cp=RANKS, config=HOT), needs_ranks),
        case("cp-packed", Setup(cp=RANKS, config=HOT, packed=True), needs_ranks),
        case("hybrid", SEQUENCE_PARALLEL.but(config=HOT, kind="hybrid")),
        case("capped-layer", SEQUENCE_PARALLEL.but(config=HOT, prepare=in_layer(cap))),
        case("own-loss", SHARDED.but(config=HOT, prepare=in_loss_method(lambda z: z * 2))),
    ],
)
def test_trains_as_stock(setup):
    run = check_parity(setup)
    assert not run.has_head or any("kd" in name for name in run.metrics[0])


def test_a_small_budget_changes_nothing():
    setup = SEQUENCE_PARALLEL.but(config=HOT)
    stock, run = (Trainer(setup, it).train() for it in (None, {"memory_budget": 100_000 * RANKS}))
    assert_fused(run, stock)
    assert_same_training(run, stock)


def test_the_cross_entropy_takes_no_gemm_of_its_own(monkeypatch):
    passes, forward = [], SoftmaxTerm.summarize
    monkeypatch.setattr(SoftmaxTerm, "summarize", lambda *it: passes.append(1) or forward(*it))
    counts = []
    for config in ({}, HOT, MTP):
        passes.clear()
        Trainer(SHARDED.but(config=config), {}).train()
        counts.append(len(passes))
    assert counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("ce_weight", [0.4, 0.0])
def test_acceptance_counts_come_from_the_true_argmax(ce_weight):
    setup = SHARDED.but(config={**HOT, "mtp_ce_loss_weight": ce_weight}, prepare=favour_winners)
    metrics = check_parity(setup, call=call_with_winners).metrics[0]
    assert (
        (metrics["correct_values"] > 0) & (metrics["correct_values"] < metrics["total_values"])
    ).all()


def test_a_replaced_mtp_loss_may_weigh_the_two_losses_as_it_likes(monkeypatch):
    stock = gpt_model.process_mtp_loss

    def with_tripled_cross_entropy(compute_language_model_loss, **arguments):
        def tripled(labels, logits):
            return 3 * compute_language_model_loss(labels, logits)

        return stock(compute_language_model_loss=tripled, **arguments)

    monkeypatch.setattr(gpt_model, "process_mtp_loss", with_tripled_cross_entropy)
    check_parity(SHARDED.but(config=HOT))


def test_a_layer_that_reads_its_logits_stays_stock():
    setup = SEQUENCE_PARALLEL.but(config=HOT, prepare=in_layer(lambda z: z.clamp(min=-2)))
    stock, run = (Trainer(setup, options).train() for options in (None, {}))
    assert_stock_because(run, "clamp")
    assert_same_training(run, stock)


def test_a_call_without_labels_trains_its_mtp_heads():
    def call(model, batch):
        def counted(logits):
            group = None if isinstance(logits, mx.LazyLogits) else torch.distributed.group.WORLD
            logits = logits if group is None else mx.DenseLogits(logits, group=group)
            return -mx.token_stats(logits, batch["labels"]).log_prob

        return model(**without(batch, "labels")), counted

    setup = SHARDED.but(config=HOT)
    stock, run = (Trainer(setup, it, call=call).train() for it in (None, {"lazy_logits": True}))
    assert_fused(run, stock)
    assert_same_training(run, stock)
