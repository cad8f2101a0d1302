"""Megatron-Bridge's `finetune` on packed sequences, with Transformer Engine's layers, in bf16.

scripts/test.sh --in bridge --gpu -s
"""

import pytest
import torch

from tests.distributed.frameworks.bridge_runs import (
    IS_OLD,
    AtStart,
    assert_fused,
    configure,
    instructions,
    train,
)
from tests.distributed.frameworks.on_gpu import (
    HIDDEN,
    INIT_STD,
    MARKS,
    SAMPLES,
    VOCABULARY,
    assert_on_transformer_engine,
    show_differences,
)
from tests.support.megatron_models import RANKS, needs
from tests.support.megatron_training import TOLERANCES, assert_close_in_norm, assert_sampled

# isort: split
from megatron.bridge.data.packing import PackedSequenceSpecs
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config as configs
from megatron.bridge.training.finetune import finetune

from megatron_xent.frameworks.bridge import FusedLMHead

pytestmark = [*MARKS, needs(not IS_OLD, "Megatron-Bridge 0.8")]
BF16, LENGTH = torch.bfloat16, 1024


def qwen_like(tied):
    return GPTModelProvider(
        **{"num_layers": 2, "hidden_size": HIDDEN, "num_attention_heads": 4},
        **{"seq_length": LENGTH, "vocab_size": VOCABULARY, "init_method_std": INIT_STD},
        **{"position_embedding_type": "rope", "normalization": "RMSNorm", "qk_layernorm": True},
        **{"hidden_dropout": 0.0, "attention_dropout": 0.0, "add_bias_linear": False},
        **{"tensor_model_parallel_size": RANKS, "sequence_parallel": RANKS > 1},
        **{"bf16": True, "params_dtype": BF16, "share_embeddings_and_output_weights": tied},
        gradient_accumulation_fusion=False,  # stock's head would need Apex
    )


def packing(kind):
    """The dataset's options, and the rows in a micro-batch."""
    if kind == "in-batch":
        return {"enable_in_batch_packing": True, "dataloader_type": "single"}, 4
    specs = PackedSequenceSpecs(LENGTH, num_tokenizer_workers=1)
    return {"enable_offline_packing": True, "offline_packing_specs": specs}, 1


@pytest.mark.parametrize(("kind", "tied"), [("offline", False), ("in-batch", True)])
def test_finetuning_on_packed_sequences(shared_path, kind, tied):
    base, packs = str(shared_path / "base"), []
    saving = configs.CheckpointConfig(save=base, save_interval=1, save_optim=False)
    train(configure(qwen_like(tied), steps=1, checkpoint=saving))

    def count_sequences(model, args, kwargs):
        packs.append(len(kwargs["packed_seq_params"].cu_seqlens_q) - 1)

    def check(model):
        assert_on_transformer_engine(model)
        model.register_forward_pre_hook(count_sequences, with_kwargs=True)

    def run(*switch):
        options, rows = packing(kind)
        config = configure(
            qwen_like(tied),
            dataset=instructions(shared_path, 96, 200, VOCABULARY, seq_length=LENGTH, **options),
            train=configs.TrainingConfig(
                train_iters=3, micro_batch_size=rows, global_batch_size=2 * rows
            ),
            checkpoint=configs.CheckpointConfig(pretrained_checkpoint=base),
            validation=configs.ValidationConfig(eval_iters=0, eval_interval=9),
        )
        record = train(config, AtStart(check), *switch, entry=finetune)
        record.first_step = record.metrics[0]["lm loss"], record.gradients[0]
        return record

    stock = run()
    exact = run(FusedLMHead(strict=True))
    sampled = run(FusedLMHead(strict=True, backward_samples=SAMPLES))
    show_differences("fused against stock", *exact.first_step, *stock.first_step)
    show_differences("sampled against fused", *sampled.first_step, *exact.first_step)

    assert len(packs) == 3 * 3 * 2 and min(packs) > 1
    loss_tolerance, tolerance = TOLERANCES[BF16]
    for fused in (exact, sampled):
        assert_fused(fused, stock)
        torch.testing.assert_close(fused.metrics, stock.metrics, atol=loss_tolerance, rtol=0)
    for key, gradient in stock.gradients[0].items():
        assert gradient.any(), key
        assert_close_in_norm(exact.gradients[0][key], gradient, tolerance, key)
    assert f"{SAMPLES} samples a token" in sampled.lines[0]
    assert sampled.metrics[0] == pytest.approx(exact.metrics[0], rel=1e-6)
    assert_sampled(sampled.gradients[0], exact.gradients[0], SAMPLES, BF16)
