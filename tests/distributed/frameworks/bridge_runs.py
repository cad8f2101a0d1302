"""Whole runs of Megatron-Bridge's trainer on tiny models, and what they logged."""

# ruff: noqa: E402  (Bridge can be imported only once the shims are in place)

import contextlib
import dataclasses
import io
import json
import random
import re
from unittest import mock

import torch
import torch.distributed as dist

from tests.distributed.frameworks import bridge_on_cpu
from tests.support.megatron_models import ON_GPU, RANKS, _shared_gloo_group
from tests.support.megatron_training import TOLERANCES, Run, assert_close_in_norm, watching

bridge_on_cpu.install()

from megatron.bridge import __version__
from megatron.bridge.data.base import DatasetProvider
from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
from megatron.bridge.models.distillation_provider import (
    convert_to_distillation_provider,
)
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config as configs
from megatron.bridge.training import gpt_step, initialize
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.distill import distill
from megatron.bridge.training.post_training.distillation import ModelOptDistillConfig
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.tokenizers.config import TokenizerConfig
from megatron.core.utils import unwrap_model

IS_OLD = __version__.startswith("0.6")
VOCABULARY, LENGTH = 384, 32


def provider(kind=GPTModelProvider, *, tp=RANKS, pp=1, sp=False, dtype=torch.float32, **changes):
    fields = {
        "num_layers": pp,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "seq_length": LENGTH,
        "vocab_size": VOCABULARY,
        "init_method_std": 0.3,  # for peaked logits
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "position_embedding_type": "rope",
        "share_embeddings_and_output_weights": False,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "sequence_parallel": sp,
        "bf16": dtype == torch.bfloat16,
        **dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), dtype),
        "cross_entropy_loss_fusion": dtype == torch.bfloat16,  # it may round its gradient to that
        "transformer_layer_spec": local_layer_spec,
        **dict.fromkeys(("masked_softmax_fusion", "gradient_accumulation_fusion"), False),
        **dict.fromkeys(("persist_layer_norm", "apply_rope_fusion"), False),
    }
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: it for name, it in fields.items() if name in known} | changes)


def distilling(student=None, teacher=None, **settings):
    student = student or provider()
    layout = {
        "tp": student.tensor_model_parallel_size,
        "pp": student.pipeline_model_parallel_size,
        "sp": student.sequence_parallel,
        "dtype": student.params_dtype,
    }
    teacher = teacher or provider(hidden_size=48, **layout)
    return convert_to_distillation_provider(student, teacher, ModelOptDistillConfig(**settings))


def sample(index):
    generator = torch.Generator().manual_seed(index)
    ids = torch.randint(VOCABULARY - 10, (LENGTH + 1,), generator=generator)
    weights = torch.randint(1, 4, (LENGTH,), generator=generator).float()
    weights[: 3 + index % 11] = 0  # a prompt, whose labels are real ids
    return {
        "tokens": ids[:-1],
        "labels": ids[1:],
        "loss_mask": weights,
        "position_ids": torch.arange(LENGTH),
    }


@dataclasses.dataclass
class RandomText(DatasetProvider):
    seq_length: int = LENGTH
    skip_getting_attention_mask_from_dataset: bool = True

    def build_datasets(self, context):
        return [[sample(64 * split + index) for index in range(32)] for split in range(3)]


LOADER = {"num_workers": 0, "pin_memory": False}


def instructions(folder, count=16, words=12, vocabulary=VOCABULARY, **options):
    """For Bridge's own SFT dataset, which masks the prompts."""
    if dist.get_rank() == 0 and not (folder / "training.jsonl").exists():
        draw = random.Random(0)

        def text():
            return " ".join(map(str, draw.sample(range(vocabulary - 2), draw.randint(5, words))))

        rows = (json.dumps({"input": text(), "output": text()}) for _ in range(count))
        (folder / "training.jsonl").write_text("\n".join(rows) + "\n")
    dist.barrier()
    options = {"seq_length": LENGTH, "do_validation": False, "do_test": False, **LOADER, **options}
    return GPTSFTDatasetConfig(dataset_root=str(folder), **options)


def configure(model, *, steps=2, skip_train=False, **changes):
    fields = {
        "model": model,
        "train": configs.TrainingConfig(train_iters=steps, micro_batch_size=2, global_batch_size=4),
        "validation": configs.ValidationConfig(
            eval_iters=1, eval_interval=9, skip_train=skip_train
        ),
        # So large an epsilon keeps Adam from blowing up the rounding errors of tiny gradients.
        "optimizer": configs.OptimizerConfig(
            lr=0.01,
            min_lr=0.01,
            adam_eps=0.1,
            clip_grad=0.0,
            bf16=model.bf16,
            params_dtype=model.params_dtype,
        ),
        "scheduler": configs.SchedulerConfig(
            lr_decay_style="constant",
            override_opt_param_scheduler=True,
            start_weight_decay=0.0,
            end_weight_decay=0.0,
        ),
        "ddp": configs.DistributedDataParallelConfig(grad_reduce_in_fp32=True),
        "dataset": RandomText(dataloader_type="single", **LOADER),
        "logger": configs.LoggerConfig(log_interval=1),
        "tokenizer": TokenizerConfig(
            tokenizer_type="NullTokenizer", vocab_size=model.vocab_size - 1
        ),
        "checkpoint": configs.CheckpointConfig(),
        "dist": configs.DistributedInitConfig(distributed_backend=dist.get_backend()),
    }
    return configs.ConfigContainer(**{**fields, **changes})


@dataclasses.dataclass
class Record(Run, Callback):
    """`losses` are what the model returned, and `metrics` what Bridge logs."""

    lines: list = dataclasses.field(default_factory=list)  # that the plugin printed, on any rank
    __hash__ = object.__hash__

    def on_train_start(self, context):
        context.model[-1].register_forward_hook(self._keep_output)

    def _keep_output(self, model, args, output):
        self.losses.append(output.detach().clone())

    def on_train_step_end(self, context):
        self.metrics.append({name: float(value) for name, value in context.loss_dict.items()})
        self.gradients.append(
            {
                (index, name): parameter.main_grad.clone()
                for index, chunk in enumerate(context.model)
                for name, parameter in chunk.named_parameters()
                if parameter.requires_grad
            }
        )

    def on_eval_end(self, context):
        self.metrics.append({name: float(it) for name, it in context.total_loss_dict.items()})

    on_test_end = on_eval_end


class AtStart(Callback):
    """Changes the language model of the last chunk."""

    def __init__(self, change):
        self.change = change

    def on_train_start(self, context):
        self.change(unwrap_model(context.model[-1]))


def train(config, *callbacks, entry=pretrain, step=gpt_step.forward_step):
    """One run, started as a user starts it."""
    if hasattr(config.model, "teacher"):
        # 0.6.2's `distill` is this call of `pretrain`, without the callbacks.
        entry = pretrain if IS_OLD else distill
        step = gpt_step.forward_step_modelopt if step is gpt_step.forward_step else step
    record, printed = Record(), io.StringIO()
    with (
        watching(record, config.model.vocab_size // config.model.tensor_model_parallel_size),
        contextlib.redirect_stdout(printed),
        mock.patch.object(dist, "new_group", dist.new_group if ON_GPU else _shared_gloo_group),
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch.object(gpt_step, "get_batch", gpt_step.get_batch),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(initialize.destroy_global_state)
        entry(config, step, callbacks=[*callbacks, record])
    lines = [None] * RANKS
    dist.all_gather_object(lines, re.findall(r"megatron_xent: .*", printed.getvalue()))
    record.lines = [line for own in lines for line in own]
    record.has_head = any(record.metrics)
    return record


def assert_same(run, stock, dtype=torch.float32, tokens=1):
    loss_tolerance, tolerance = TOLERANCES[dtype]
    assert stock.metrics
    torch.testing.assert_close(run.metrics, stock.metrics, atol=tokens * loss_tolerance, rtol=0)
    for step, (ours, theirs) in enumerate(zip(run.gradients, stock.gradients, strict=True)):
        assert ours.keys() == theirs.keys() and any(it.any() for it in theirs.values())
        for key, gradient in theirs.items():
            assert_close_in_norm(ours[key], gradient, tolerance, f"{key}, step {step}")


def assert_fused(run, stock):
    assert (stock.logits_made > 0) == stock.has_head, "the watch for logits does not work"
    assert (run.logits_made, run.warnings, stock.lines) == (0, [], [])
    assert len(run.lines) == 1 and "the LM head is fused" in run.lines[0], run.lines
