"""verl's PPO update on packed sequences, with Transformer Engine's layers, in bf16.

scripts/test.sh --in verl --gpu -s, and likewise in verl-bridge
"""

import pytest
import torch

from tests.distributed.frameworks.on_gpu import (
    HIDDEN,
    INIT_STD,
    MARKS,
    SAMPLES,
    VOCABULARY,
    assert_on_transformer_engine,
    show_differences,
)
from tests.distributed.frameworks.verl_on_cpu import (
    Job,
    assert_fused,
    ppo,
    rollouts,
    run_worker,
    save_model,
    update,
)
from tests.support.megatron_models import RANKS
from tests.support.megatron_training import TOLERANCES, assert_close_in_norm, assert_sampled

# isort: split
from verl.workers.utils.padding import no_padding_2_padding

pytestmark = MARKS
BF16 = torch.bfloat16
SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 2 * HIDDEN},
    **{"head_dim": 64, "initializer_range": INIT_STD, "max_position_embeddings": 1024},
}
BATCH = {"vocabulary": VOCABULARY, "longer": 32, "temperature": torch.tensor([0.8, 1, 1.2, 0.9])}


def on_policy_update(worker):
    """As in a trainer, the old log-probs are the actor's own, so that no ratio is clipped."""
    assert_on_transformer_engine(worker.engine.module[0])
    batch = rollouts(compute_loss=False, **BATCH)
    output = worker.infer_batch(batch)
    old = [None if output is None else no_padding_2_padding(output["log_probs"].cpu(), batch)]
    torch.distributed.broadcast_object_list(old)  # only one rank gets the results
    known = {"old_log_probs": old[0].float(), "ref_log_prob": old[0].float() - 0.1}
    return update(ppo(), **BATCH, **known)(worker)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_actors_update(tmp_path, monkeypatch, tied):
    job = Job(tp=RANKS, dtype="bfloat16", tied=tied, engine={"use_distributed_optimizer": True})
    path = save_model(tmp_path, tied, **SIZES)

    def run(fused):
        record = run_worker(job, path, on_policy_update, fused)
        record.metrics, record.gradients = record.results
        record.step = record.metrics.get("loss"), record.gradients
        return record

    monkeypatch.setenv("MEGATRON_XENT_STRICT", "1")
    stock, exact = run(False), run(True)
    monkeypatch.setenv("MEGATRON_XENT_BACKWARD_SAMPLES", str(SAMPLES))
    sampled = run(True)
    show_differences("fused against stock", *exact.step, *stock.step)
    show_differences("sampled against fused", *sampled.step, *exact.step)

    _, tolerance = TOLERANCES[BF16]
    assert_fused(exact, stock)
    assert_fused(sampled, stock, lines=2)  # the second names the backward
    for fused in (exact, sampled):
        assert abs(fused.metrics.get("actor/ppo_kl", 0)) < 1e-5
    assert exact.metrics == pytest.approx(stock.metrics, rel=tolerance, abs=1e-4)
    for key, gradient in stock.gradients.items():
        assert gradient.any(), key
        assert_close_in_norm(exact.gradients[key], gradient, tolerance, key)
    assert f"{SAMPLES} samples a token" in sampled.lines[1]
    for fused in (exact, sampled):
        fused.metrics.pop("grad_norm", None)
    assert sampled.metrics == pytest.approx(exact.metrics, rel=1e-5, abs=1e-6)
    assert_sampled(sampled.gradients, exact.gradients, SAMPLES, BF16)
