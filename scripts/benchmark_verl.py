"""Time and peak memory of one long rollout through verl's Megatron engine and its PPO loss.

    python -m scripts.benchmark_verl [--tokens 32768] [--output results.jsonl]

Needs one GPU, and the packages in scripts/requirements/verl.txt. Weights are random.
"""

import argparse
import functools
import gc
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from mbridge.core.bridge import Bridge
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers import config as configs
from verl.workers.engine.megatron import MegatronEngineWithLMHead
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

from scripts.shims import verl_without_te

VOCABULARY = 151936
# Hidden size and layers. With none, only the embedding and a norm are left beside the head.
MODELS = {"Qwen3-0.6B's head": (1024, 0), "Qwen3-8B's head": (4096, 0), "Qwen3-0.6B": (1024, 28)}
# Ours comes last, since the switch can't be turned off again.
HEADS = {
    "stock": {},
    "use_fused_kernels": {"use_fused_kernels": True},
    "megatron_xent": {"external_lib": "megatron_xent.frameworks.verl"},
}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
WARM_UPS, REPEATS = 2, 5


def build_engine(hidden: int, layers: int, options: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Bridge, "load_weights"):
        transformers.Qwen3Config(
            architectures=["Qwen3ForCausalLM"],
            vocab_size=VOCABULARY,
            hidden_size=hidden,
            intermediate_size=3 * hidden,
            num_hidden_layers=max(layers, 1),
            num_attention_heads=16,
            num_key_value_heads=8,
            tie_word_embeddings=layers > 0,  # or a token would predict itself
        ).save_pretrained(folder)
        verl_without_te.word_tokenizer(["end"]).save_pretrained(folder)
        model = configs.HFModelConfig(path=folder, **options)
        overrides = verl_without_te.TRANSFORMER_CONFIG | RECOMPUTE | {"recompute_num_layers": 1}
        settings = configs.McoreEngineConfig(
            vanilla_mbridge=True,
            use_fused_kernels=model.use_fused_kernels,
            override_transformer_config=overrides,
        )
        optimizer = configs.McoreOptimizerConfig(total_training_steps=1)
        engine = MegatronEngineWithLMHead(model, settings, optimizer, CheckpointConfig())
        engine.initialize()
    if not layers:
        decoder = engine.module[0].module.module.decoder
        decoder.layers, decoder.config.recompute_granularity = torch.nn.ModuleList(), None
    return engine


def rollout(tokens: int) -> Any:
    """One sequence, whose first quarter is the prompt."""
    generator, prompt = torch.Generator().manual_seed(0), tokens // 4
    ids = torch.randint(VOCABULARY, (1, tokens), generator=generator)
    tensors = {
        "input_ids": ids,
        "prompts": ids[:, :prompt],
        "responses": ids[:, prompt:],
        "attention_mask": torch.ones_like(ids),
        "response_mask": torch.ones_like(ids[:, prompt:]),
        "position_ids": torch.arange(tokens)[None],
        "advantages": 1 + torch.randn(1, tokens - prompt, generator=generator),
    }
    settings = {"temperature": 0.8, "global_batch_size": 1, "calculate_entropy": True}
    settings |= {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
    return left_right_2_no_padding(tensordict_utils.get_tensordict(tensors, settings))


def measure(work: Callable[[], Any]) -> dict[str, float]:
    """The median time, and the peak beyond the weights, gradient buffers and optimizer."""
    times = []
    for _ in range(WARM_UPS + REPEATS):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held, start = torch.cuda.memory_allocated(), time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    times, peak = times[WARM_UPS:], torch.cuda.max_memory_allocated() - held
    return {
        "ms": statistics.median(times),
        "spread_ms": max(times) - min(times),
        "gib": peak / 2**30,
    }


def passes(engine: Any, batch: Any) -> Iterator[dict[str, Any]]:
    with engine.eval_mode():
        figures = measure(lambda: engine.infer_batch(batch))
        log_probs = engine.infer_batch(batch)["model_output"]["log_probs"]
    batch["old_log_probs"] = no_padding_2_padding(log_probs, batch).cpu()
    yield {"pass": "log-probs and entropy", **figures, "mean": batch["old_log_probs"].mean().item()}

    actor = configs.McoreActorConfig(
        rollout_n=1, ppo_micro_batch_size_per_gpu=1, entropy_coeff=0.01
    )
    update = functools.partial(
        engine.forward_backward_batch, batch, functools.partial(ppo_loss, actor)
    )
    # As in a worker's train_batch, less its optimizer step. An import would turn the switch on.
    if switch := sys.modules.get("megatron_xent.frameworks.verl._engine"):
        setattr(engine, switch.DROPS_RESULTS, True)
    for name, entropy in (("update", False), ("update with entropy", True)):
        tensordict_utils.assign_non_tensor(batch, calculate_entropy=entropy)
        with engine.train_mode():
            figures = measure(update)
            engine.optimizer_zero_grad()
            (loss,) = update()["loss"]
            gradients = [parameter.main_grad for parameter in engine.module[0].parameters()]
            norm = torch.nn.utils.get_total_norm(gradients).item()
        yield {"pass": name, **figures, "loss": loss, "grad_norm": norm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--output", type=Path, help="a file to write the lines to as well")
    arguments = parser.parse_args()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    verl_without_te.install()
    lines = []
    for head, model in itertools.product(HEADS, MODELS):
        case = {"gpu": torch.cuda.get_device_name(), "tokens": arguments.tokens}
        for row in passes(build_engine(*MODELS[model], HEADS[head]), rollout(arguments.tokens)):
            lines.append(json.dumps({**case, "model": model, "head": head, **row}) + "\n")
            print(lines[-1], end="", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    if arguments.output:
        arguments.output.write_text("".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
