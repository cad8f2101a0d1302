"""verl's training worker on a tiny Qwen3, and batches as its trainers make them.

Without a GPU and Transformer Engine, its layers are replaced by torch's, whose attention ignores
other ranks' tokens. There is no rollout server.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import re
import sys
import types
from unittest import mock

import pandas
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from verl.models.mcore import registry
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.single_controller.ray import RayWorkerGroup
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils as tu
from verl.utils.metric import reduce_metrics
from verl.workers import config as configs
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import MegatronEngineWithLMHead as Engine
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig
from verl.workers.engine_workers_tinker import TinkerTrainingWorker
from verl.workers.utils.losses import ppo_loss, sft_loss
from verl.workers.utils.padding import left_right_2_no_padding

from scripts.shims import cpu_megatron, verl_without_te
from tests.distributed.frameworks import verl_with_bridge
from tests.support.megatron_models import ON_GPU, RANKS, WITH_TE, Setup, use_layout
from tests.support.megatron_training import Run, watching

if ON_GPU:
    torch.compiler.set_stance("force_eager")  # or Megatron compiles anew for each shape
else:
    cpu_megatron.install()
    PlatformCUDA.device_name = "cpu"
    torch.cuda.mem_get_info = lambda *args: (0, 0)
WITH_BRIDGE = bool(importlib.util.find_spec("megatron.bridge"))
if WITH_BRIDGE:
    verl_with_bridge.install()
elif not WITH_TE:
    verl_without_te.install()
# Stock's head would need Apex to fuse its accumulation, and verl's default attention flash-attn.
_WITH_TE = {"gradient_accumulation_fusion": False, "attention_backend": "auto"}
OVERRIDES = _WITH_TE if WITH_TE else verl_without_te.TRANSFORMER_CONFIG

_MBRIDGES_NAMES = "mbridge.models.qwen2:Qwen2Bridge._DIRECT_MAPPING"  # a tied model changes them
SWITCH = "megatron_xent.frameworks.verl"
VOCABULARY, TOP_K = 256, 6
PROMPTS, RESPONSES = [5, 1, 9, 3], [7, 12, 1, 10]
SFT = functools.partial(sft_loss, config=None)
CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}" + (
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_model(folder, tied, **sizes):
    """A Hugging Face folder, with peaked logits."""
    fields = {
        **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"initializer_range": 0.3, "tie_word_embeddings": tied, "max_position_embeddings": 64},
    }
    config = transformers.Qwen3Config(**fields | sizes)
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
        mock.patch.object(RayWorkerGroup, "_create_worker", RayWorkerGroup._create_worker),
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
    engine["override_transformer_config"] = OVERRIDES | engine["override_transformer_config"]
    engine = configs.McoreEngineConfig(
        **{"use_dynamic_bsz": False, "use_distributed_optimizer": False, **engine},
        vanilla_mbridge=not WITH_BRIDGE,
        micro_batch_size_per_gpu=2,
        infer_micro_batch_size_per_gpu=2,
        tensor_model_parallel_size=job.tp,
        pipeline_model_parallel_size=job.pp,
        context_parallel_size=job.cp,
    )
    vars(engine)["dtype"] = job.dtype
    model = configs.HFModelConfig(path=path, external_lib=SWITCH if fused else None, **job.model)
    optimizer = configs.McoreOptimizerConfig(lr=1e-3, total_training_steps=10, clip_grad=1e9)
    config = TrainingWorkerConfig(
        **{"model_type": job.kind, "model_config": model, "engine_config": engine},
        **{"optimizer_config": optimizer, "checkpoint_config": CheckpointConfig()},
    )
    worker = TinkerTrainingWorker(config)  # which only adds methods
    worker.reset()
    return worker


def engines_in(dtype):
    """verl's own check allows only 16 bits, which would hide small errors."""

    def with_dtype(config, check=configs.McoreEngineConfig.__post_init__):
        check(config)
        vars(config)["dtype"] = dtype

    return mock.patch.object(configs.McoreEngineConfig, "__post_init__", with_dtype)


def engine_arguments(key):
    """For verl's command line."""
    return [
        *(f"{key}.tensor_model_parallel_size=2", f"{key}.vanilla_mbridge={not WITH_BRIDGE}"),
        *(f"++{key}.override_transformer_config.{name}={it}" for name, it in OVERRIDES.items()),
    ]


def sft_arguments(path, data):
    """Writes conversations to `data`, and returns a command line that trains six steps on them."""

    def conversation(n):
        question, answer = (" ".join(str(n * k * 37 % 250) for k in range(n)) for n in (n, 13 - n))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    pandas.DataFrame({"messages": [conversation(n) for n in range(1, 13)]}).to_parquet(data)
    return [
        *("engine=megatron", "optim=megatron", "optim.lr=1e-2", f"model.path={path}"),
        *engine_arguments("engine"),
        *(f"data.train_files={data}", f"data.val_files={data}", "data.train_batch_size=4"),
        *("data.num_workers=0", "trainer.total_epochs=2", "trainer.logger=[console]"),
        *(f"trainer.device={'cuda' if ON_GPU else 'cpu'}", "checkpoint.save_contents=[model]"),
    ]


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


def rollouts(nested=False, foreign_id=None, images=(), vocabulary=VOCABULARY, longer=1, **settings):
    """Uneven prompts and responses, with a tool's tokens masked inside a response. `images` are
    the places, by sample and from the response's start, of ids beyond the head."""
    generator = torch.Generator().manual_seed(1)
    prompts, responses = longer * torch.tensor([PROMPTS, RESPONSES])[..., None]
    count, left, right = len(prompts), int(prompts.max()), int(responses.max())
    ids = torch.randint(vocabulary, (count, left + right), generator=generator)
    for sample, place in images:
        ids[sample, left + place] = vocabulary + 7
    places = torch.arange(-left, right)
    attention = (places >= -prompts) & (places < responses)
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


def run_worker(job, path, work, fused):
    """Builds a worker, and returns what `work` and the plugin did with it."""
    record, printed = Run(), io.StringIO()
    with (
        fresh_process(),
        watching(record, transformers.AutoConfig.from_pretrained(path).vocab_size // job.tp),
        contextlib.redirect_stdout(printed),
    ):
        record.results = work(build_worker(job, path, fused))
    record.lines = fused_lines(printed.getvalue())
    return record


def fused_lines(printed):
    """Those of all ranks."""
    texts = [None] * RANKS
    dist.all_gather_object(texts, printed)
    return re.findall(r"megatron_xent: the LM head is fused.*", "".join(texts))


def last_gradients(engine):
    """Returns a dictionary that each step of the optimizer fills."""
    gradients, step = {}, engine.optimizer_step

    def record_and_step():
        for name, parameter in engine.module[0].named_parameters():
            if parameter.requires_grad:
                gradients[name] = parameter.main_grad.clone()
        return step()

    engine.optimizer_step = record_and_step
    return gradients


def metrics_of(output):
    metrics = {} if output is None else reduce_metrics(tu.get(output, "metrics"))
    return {name: x for name, x in metrics.items() if not name.startswith(("perf", "mfu"))}


def update(loss, **settings):
    def work(worker):
        gradients = last_gradients(worker.engine)
        worker.set_loss_fn(loss)
        output = worker.train_mini_batch(batch_for(loss, num_mini_batch=1, **settings))
        return metrics_of(output), gradients

    return work


def per_token(output):
    results = {} if output is None else output
    return {name: x.values().detach() for name, x in results.items() if name != "metrics"}


def log_probs(**settings):
    return lambda worker: per_token(worker.infer_batch(rollouts(compute_loss=False, **settings)))


def ppo(**options):
    return functools.partial(ppo_loss, config=actor_config(**options))


def assert_fused(ours, stock, lines=1):
    assert (ours.logits_made, ours.warnings, len(ours.lines)) == (0, [], lines)
    made = torch.tensor(stock.logits_made).cuda()
    dist.all_reduce(made)
    assert made > 0 and not stock.lines


def batch_for(loss, **settings):
    batch = rollouts(**settings)
    if loss is SFT:  # its mask covers whole sequences
        rows = zip(PROMPTS, RESPONSES, batch["response_mask"], strict=True)
        masks = [F.pad(mask[:response], (prompt, 0)) for prompt, response, mask in rows]
        batch["loss_mask"] = torch.nested.as_nested_tensor(masks, layout=torch.jagged)
    return batch
