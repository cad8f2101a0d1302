"""verl's training worker on a tiny Qwen3, and batches as its trainers make them.

Transformer Engine's layers are replaced by torch's, whose attention ignores other ranks' tokens.
There is no Ray cluster and no rollout server.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from verl.models.mcore import registry
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils as tu
from verl.workers import config as configs
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import MegatronEngineWithLMHead as Engine
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
from verl.workers.engine_workers_tinker import TinkerTrainingWorker
from verl.workers.utils.padding import left_right_2_no_padding

from scripts.shims import cpu_megatron, verl_without_te
from tests.distributed.frameworks import verl_with_bridge
from tests.support.megatron_models import ON_GPU, RANKS, Setup, use_layout

if ON_GPU:
    torch.compiler.set_stance("force_eager")  # or Megatron compiles anew for each shape
else:
    cpu_megatron.install()
    PlatformCUDA.device_name = "cpu"
    torch.cuda.mem_get_info = lambda *args: (0, 0)
WITH_BRIDGE = bool(importlib.util.find_spec("megatron.bridge"))
verl_with_bridge.install() if WITH_BRIDGE else verl_without_te.install()

_MBRIDGES_NAMES = "mbridge.models.qwen2:Qwen2Bridge._DIRECT_MAPPING"  # a tied model changes them
SWITCH = "megatron_xent.frameworks.verl"
VOCABULARY, TOP_K = 256, 6
PROMPTS, RESPONSES = [5, 1, 9, 3], [7, 12, 1, 10]
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}" + (
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_model(folder, tied):
    """A Hugging Face folder, with peaked logits."""
    config = transformers.Qwen3Config(
        **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"initializer_range": 0.3, "tie_word_embeddings": tied, "max_position_embeddings": 64},
    )
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(config).bfloat16()
    words = ["end", "system", "user", "assistant", *map(str, range(VOCABULARY - 4))]
    tokenizer = verl_without_te.word_tokenizer(words, chat_template=CHAT)
    # save_pretrained writes on rank 0 alone, and each rank has a folder of its own.
    with mock.patch.object(dist, "is_initialized", lambda: False):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def fresh_process():
    """Undoes the switch afterwards, so that importing it again switches it on again."""
    with (
        mock.patch.object(Engine, "initialize", Engine.initialize),
        mock.patch.object(Engine, "_lm_head_logits_processor", Engine._lm_head_logits_processor),
        mock.patch.object(TrainingWorker, "train_batch", TrainingWorker.train_batch),
        mock.patch.object(EngineRegistry, "new", vars(EngineRegistry)["new"]),
        mock.patch.dict(vars(registry)),
        mock.patch.dict({} if WITH_BRIDGE else _MBRIDGES_NAMES),
        mock.patch.dict("os.environ", VERL_ENGINE_DEVICE="cuda", WORLD_SIZE=str(RANKS)),
    ):
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.startswith(SWITCH)]:
                del sys.modules[name]


@dataclasses.dataclass
class Job:
    tp: int = 2
    pp: int = 1
    cp: int = 1
    dtype: str = "float32"
    tied: bool = False
    kind: str = "language_model"
    engine: dict = dataclasses.field(default_factory=dict)
    model: dict = dataclasses.field(default_factory=dict)


def use_groups(job):
    use_layout(Setup(tp=job.tp, pp=job.pp, cp=job.cp))
    model_parallel_cuda_manual_seed(0)


def build_worker(job, path, fused):
    use_groups(job)
    engine = {"override_transformer_config": {}, **job.engine}
    engine["override_transformer_config"] = (
        verl_without_te.TRANSFORMER_CONFIG | engine["override_transformer_config"]
    )
    engine = configs.McoreEngineConfig(
        **{"use_dynamic_bsz": False, "use_distributed_optimizer": False, **engine},
        vanilla_mbridge=not WITH_BRIDGE,
        micro_batch_size_per_gpu=2,
        infer_micro_batch_size_per_gpu=2,
        tensor_model_parallel_size=job.tp,
        pipeline_model_parallel_size=job.pp,
        context_parallel_size=job.cp,
    )
    vars(engine)["dtype"] = job.dtype  # verl offers only 16 bits, which would hide small errors
    model = configs.HFModelConfig(path=path, external_lib=SWITCH if fused else None, **job.model)
    optimizer = configs.McoreOptimizerConfig(lr=1e-3, total_training_steps=10, clip_grad=1e9)
    config = TrainingWorkerConfig(
        **{"model_type": job.kind, "model_config": model, "engine_config": engine},
        **{"optimizer_config": optimizer, "checkpoint_config": CheckpointConfig()},
    )
    worker = TinkerTrainingWorker(config)  # which only adds methods
    worker.reset()
    return worker


def actor_config(**options):
    fields = {"entropy_coeff": 0.05, "use_kl_loss": True, "kl_loss_coef": 0.1, **options}
    return configs.McoreActorConfig(rollout_n=1, ppo_micro_batch_size_per_gpu=2, **fields)


def distillation(floor):
    from verl.trainer.distillation.losses import distillation_ppo_loss

    loss = configs.DistillationLossConfig(
        **{"loss_mode": "forward_kl_topk", "topk": TOP_K, "use_policy_gradient": False},
        **{"log_prob_min_clamp": floor, "loss_max_clamp": None},
    )
    settings = types.SimpleNamespace(distillation_loss=loss)  # the rest describes teachers' servers
    return functools.partial(
        distillation_ppo_loss, config=actor_config(), distillation_config=settings
    )


def rollouts(nested=False, foreign_id=None, images=(), **settings):
    """Uneven prompts and responses, with a tool's tokens masked inside a response. `images` are
    the places, by sample and from the response's start, of ids beyond the head."""
    generator = torch.Generator().manual_seed(1)
    count, left, right = len(PROMPTS), max(PROMPTS), max(RESPONSES)
    ids = torch.randint(VOCABULARY, (count, left + right), generator=generator)
    for sample, place in images:
        ids[sample, left + place] = VOCABULARY + 7
    places = torch.arange(-left, right)
    attention = (places >= -torch.tensor(PROMPTS)[:, None]) & (
        places < torch.tensor(RESPONSES)[:, None]
    )
    response_mask = attention[:, left:].long()
    response_mask[1, 3:6] = 0
    noise = torch.randn(3, count, right, generator=generator)
    teacher = (3 * torch.randn(*ids.shape, VOCABULARY, generator=generator)).log_softmax(-1)
    teacher = teacher.topk(TOP_K)
    if foreign_id is not None:
        teacher.indices[:, ::2, 1] = foreign_id
    tensors = {
        **{"input_ids": ids, "prompts": ids[:, :left], "responses": ids[:, left:]},
        **{"attention_mask": attention.long(), "response_mask": response_mask},
        "position_ids": (attention.cumsum(1) - 1).clamp(min=0),
        **{"advantages": noise[0], "old_log_probs": noise[1] - 7, "ref_log_prob": noise[2] - 7},
        **{"values": noise[1], "returns": noise[2]},
        **{"teacher_ids": teacher.indices.int(), "teacher_logprobs": teacher.values},
    }
    defaults = {"temperature": 0.8, "calculate_entropy": True, "global_batch_size": count}
    settings = defaults | settings
    tensors |= {name: x for name, x in settings.items() if isinstance(x, torch.Tensor)}
    settings = {name: x for name, x in settings.items() if name not in tensors}
    batch = left_right_2_no_padding(tu.get_tensordict(tensors, settings))
    return _without_padding(batch, attention, left) if nested else batch


def _without_padding(batch, attention, left):
    """As the trainer that is built on TransferQueue holds them."""

    def jagged(name, mask):
        rows = [row[kept] for row, kept in zip(batch[name], mask, strict=True)]
        batch[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)

    jagged("prompts", attention[:, :left])
    for name in (
        *("responses", "response_mask", "loss_mask"),
        *("advantages", "old_log_probs", "ref_log_prob"),
    ):
        jagged(name, attention[:, left:])
    return batch.exclude("attention_mask", "max_response_len")
