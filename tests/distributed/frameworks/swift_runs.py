"""Runs `megatron pt`, `sft` and `rlhf` from their command lines, on a tiny Qwen3."""

import contextlib
import copy
import dataclasses
import io
import itertools
import json
import os
import random
import string
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed.frameworks import swift_on_cpu

swift_on_cpu.install()

import swift.megatron  # noqa: E402
from accelerate import PartialState  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from swift.megatron.callbacks import MegatronCallback, megatron_callbacks_map  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # noqa: E402
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config  # noqa: E402

from megatron_xent.frameworks.swift import PLUGIN  # noqa: E402
from tests.support.megatron_models import SHARDED, use_layout  # noqa: E402
from tests.support.megatron_training import Run, watching  # noqa: E402

VOCABULARY = 2048
STEPS = 2
CLOCKS = ("elapsed_time", "remaining_time", "train_speed(s/it)", "iteration")
# Adam's large epsilon keeps it from blowing up the rounding errors of tiny gradients.
# Megatron's fused cross-entropy rounds its gradient to bf16, even in an fp32 model.
COMMON = f"""
    --model_type qwen3 --template qwen3_nothinking --use_hf true --check_model false
    --torch_dtype float32 --bf16 false --fp16 false --ddp_backend gloo --max_length 128
    --micro_batch_size 2 --global_batch_size 8 --train_iters {STEPS} --logging_steps 1
    --lr 0.01 --lr_decay_style constant --adam_eps 0.1 --clip_grad 0 --lora_dropout 0
    --dataloader_num_workers 0 --dataloader_pin_memory false --dataset_num_proc 1
    --add_version false --cross_entropy_loss_fusion false
""".split()


def write_model(folder, seed, tied=False):
    # Shuffled, so that the letters land on every shard.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"<unused{n}>" for n in range(VOCABULARY - len(letters) - 3))]
    random.Random(0).shuffle(tokens)
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    ).save_pretrained(folder)

    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=8,
        tie_word_embeddings=tied,
        initializer_range=0.3,  # for peaked logits
        architectures=["Qwen3ForCausalLM"],
    )
    config.save_pretrained(folder)
    torch.manual_seed(0)
    weights = AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(seed)
    nearby = {name: weight + 0.01 * torch.randn_like(weight) for name, weight in weights.items()}
    if tied:
        del nearby["lm_head.weight"]
    save_file(nearby, folder / "model.safetensors")


def text(generator):
    return "".join(generator.choices(string.ascii_letters, k=generator.randint(4, 24)))


def write_datasets(folder):
    generator = random.Random(0)

    def said(role, **more):
        return {"role": role, "content": text(generator), **more}

    def chat(**more):
        return {"messages": [said("user"), said("assistant")], **more}

    def weighted():
        turns = [(said("user"), said("assistant", loss_scale=scale)) for scale in (0.3, 2.0)]
        return {"messages": [message for turn in turns for message in turn]}

    rows = {
        "chat": lambda n: chat(channel="ab"[n % 2]),
        "weighted": lambda n: weighted(),
        "text": lambda n: {"messages": [said("assistant")]},
        "pairs": lambda n: chat(rejected_response=text(generator)),
        "rated": lambda n: chat(label=bool(n % 2)),
        "classes": lambda n: {"messages": [said("user")], "label": n % 2},
        "prompts": lambda n: {"messages": [said("user")]},
        "similar": lambda n: {
            "messages": [said("user")],
            "positive_messages": [[said("user")]],
            "negative_messages": [[said("user")]],
        },
    }
    for name, row in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(n)) + "\n" for n in range(32)))


def write_inputs(folder):
    write_model(folder / "policy", 1)
    write_model(folder / "other", 2)
    write_model(folder / "tied", 1, tied=True)
    write_datasets(folder)


class RolloutServer:
    """In the place of vLLM's client. It answers with random letters."""

    enable_lora = enable_multi_turn = use_gym_env = False

    def __init__(self, tokenizer):
        self.tokenizer, self.generator = tokenizer, random.Random(0)

    def get_engine_type(self):
        pass

    reset_mm_cache = get_engine_type

    def infer(self, infer_requests, request_config):
        return [self.answer(text(self.generator)) for _ in infer_requests]

    def answer(self, words):
        from swift.infer_engine import protocol

        message, ids = protocol.ChatMessage("assistant", words), self.tokenizer.encode(words)
        choice = protocol.ChatCompletionResponseChoice(0, message, "stop", token_ids=ids)
        response = protocol.ChatCompletionResponse("", [choice], protocol.UsageInfo(0, 0, 0))
        return protocol.RolloutOutput(response=response)


def stub_rollout(stack):
    from swift.megatron.pipelines.train.rlhf import MegatronRLHF
    from swift.megatron.trainers import grpo_trainer, rollout_mixin, vocab_parallel_utils
    from swift.rewards import orms

    # swift gathers the completions through accelerate, which without a GPU sees a single rank.
    PartialState._reset_state()
    PartialState(cpu=True)

    def vowels(completions, **columns):
        return [float(sum(map(words.count, "aeiou"))) for words in completions]

    patches = [
        mock.patch.object(
            MegatronRLHF, "_prepare_vllm_client", lambda s: RolloutServer(s.tokenizer)
        ),
        mock.patch.object(rollout_mixin, "is_vllm_available", lambda: True),
        mock.patch.object(rollout_mixin.MegatronRolloutMixin, "_move_model_to_vllm"),
        mock.patch.dict(orms, vowels=lambda args: vowels),
        # So that the next run starts from swift's own functions again.
        *(mock.patch.dict(vars(module)) for module in (grpo_trainer, vocab_parallel_utils)),
    ]
    for patch in patches:
        stack.enter_context(patch)


@dataclasses.dataclass
class SwiftRun(Run):
    lines: list = dataclasses.field(default_factory=list)  # the plugin's, from all ranks


def recorder(run):
    class Recorder(MegatronCallback):
        def on_train_begin(self):
            run.has_head = self.trainer.unwrapped_models[-1].post_process

        def on_step_end(self):
            chunks = torch.nn.ModuleList(self.trainer.unwrapped_models)
            trained = ((name, it) for name, it in chunks.named_parameters() if it.requires_grad)
            run.gradients.append({name: it.main_grad.clone() for name, it in trained})
            self.state.should_save = False

        def on_log(self, logs):
            self.state.should_save = False
            run.metrics.append({name: logs[name] for name in logs if name not in CLOCKS})

    return Recorder


def command_line(folder, flags, setup=SHARDED):
    layout = f"""
        --tensor_model_parallel_size {setup.tp} --pipeline_model_parallel_size {setup.pp}
        --context_parallel_size {setup.cp} --sequence_parallel {setup.sp}
    """
    places = "--model {0}/policy --output_dir {0}/output"
    return [word.format(folder) for word in (*COMMON, *f"{layout} {places} {flags}".split())]


def train(folder, line, setup=SHARDED, *, plugins=(PLUGIN,), main=None):
    """`line` is a command and its flags, in which {0} is the folder of `write_inputs`."""
    command, flags = line.split(maxsplit=1)
    main = main or getattr(swift.megatron, f"megatron_{command.replace('pt', 'pretrain')}_main")
    arguments = [*command_line(folder, flags, setup), "--callbacks", "recorder"]
    if plugins:
        arguments += ["--external_plugins", *map(str, plugins)]
    use_layout(setup)
    run, printed = SwiftRun(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(as_in_a_new_process())
        megatron_callbacks_map["recorder"] = recorder(run)
        if "grpo" in flags or "gkd" in flags:
            stub_rollout(stack)
        stack.enter_context(contextlib.redirect_stdout(printed))
        with watching(run, VOCABULARY // setup.tp):
            main(arguments)
    lines = [None] * dist.get_world_size()
    dist.all_gather_object(lines, printed.getvalue().splitlines())
    run.lines = [line for own in lines for line in own if line.startswith("megatron_xent:")]
    return run


def rollouts_of(folder, line):
    """The micro-batches of each step of a stock run of GRPO."""
    from swift.megatron.trainers import MegatronGRPOTrainer

    steps = []
    with mock.patch.object(
        MegatronGRPOTrainer, "_on_train_step_batch", lambda _, it: steps.append(copy.deepcopy(it))
    ):
        train(folder, line, plugins=())
    return steps


def as_ray_worker(steps, arguments, loss="swift.ray.megatron.loss.grpo.GRPOLoss"):
    """Stands for Ray and for swift's driver, which hands a worker its micro-batches."""
    with pytest.MonkeyPatch.context() as patch:
        weight_transfer = "swift.ray.megatron.checkpoint_engine"
        for name in ("ray", "ray.runtime_env", "ray.util.scheduling_strategies", weight_transfer):
            stub = mock.MagicMock(__spec__=None, CheckpointEngineMixin=object)
            patch.setitem(sys.modules, name, stub)
        from swift.ray.megatron.megatron_worker import MegatronWorker
    worker = MegatronWorker()
    with mock.patch("swift.ray.megatron.driver_utils._dict_to_argv", lambda config: arguments):
        worker.init_actor({}, loss)
    passes = {"old": worker.compute_logps, "ref": worker.compute_ref_logps}
    if "--teacher_model" in arguments:
        worker.init_teacher_model(None)
        worker.compute_teacher_logps(copy.deepcopy(steps[0][:1]))
    worker.setup({"eval_iters": 0})
    for batches in copy.deepcopy(steps):
        for batch, (name, compute) in itertools.product(batches, passes.items()):
            rows = [
                log_probs for row in compute([copy.deepcopy(batch)]) for log_probs in row.values()
            ]
            setattr(batch["grpo_batch"], f"{name}_per_token_logps", torch.stack(rows))
        worker.train_step(batches)


@contextlib.contextmanager
def as_in_a_new_process():
    """Forgets the plugins afterwards, and keeps the process groups. Nothing is plotted."""
    from swift.megatron.pipelines.train import sft

    try:
        with (
            mock.patch.dict(megatron_callbacks_map, tensorboard=MegatronCallback),
            mock.patch.object(sys, "path", list(sys.path)),
            mock.patch.object(os, "environ", os.environ),  # `datasets` replaces it with a copy
            mock.patch.object(dist, "destroy_process_group"),
            mock.patch.object(sft, "plot_images"),
        ):
            yield
    finally:
        for name in [name for name in sys.modules if name.startswith("_swift_external_")]:
            del sys.modules[name]
