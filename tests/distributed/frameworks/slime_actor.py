"""Runs the training actor of slime or miles on the CPU, from its own command line.

Their parser, `init` and `train` are real, and so is all that those reach: the model provider, the
weight swaps, the reloadable process groups, the passes, the losses and the optimizer. Ray, SGLang,
checkpoints and attention are replaced.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import os
import sys
import zlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn

from scripts.shims import cpu_megatron
from tests.distributed.frameworks.absent import mock_packages

VOCABULARY = 1024
ROLLOUTS = 2
ABSENT = {
    *("httpx", "huggingface_hub", "mooncake", "polars", "ray", "requests", "sglang"),
    *("sglang_router", "tokenizers", "torch_memory_saver", "transformers", "wandb"),
}
FLAGS = f"""
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 2 --seq-length 64
    --position-embedding-type rope --untie-embeddings-and-output-weights --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --spec {__name__} layer_spec
    --vocab-size {VOCABULARY} --tokenizer-type NullTokenizer --data-pad-size-multiplier 4
    --num-rollout 2 --rollout-batch-size 4 --n-samples-per-prompt 2 --global-batch-size 4
    --micro-batch-size 2 --lr 0.01 --adam-eps 0.1 --clip-grad 0 --lr-decay-style constant
    --accumulate-allreduce-grads-in-fp32 --debug-train-only --num-gpus-per-node 1
    --cp-comm-type all_gather
    {" ".join(cpu_megatron.PRETRAIN_FLAGS)}
"""
# Prompt and response lengths, two samples to a micro-batch.
MIXED = [(5, 11), (9, 4), (1, 18), (12, 1), (3, 7), (14, 9), (6, 6), (2, 13)]
LONG = [(40, 150 + 7 * sample) for sample in range(8)]
# In each layout of context parallelism, some micro-batch leaves a rank without a response token.
PROMPT_HEAVY = [(30, 2), (4, 0), (3, 2), (29, 0), (5, 11), (9, 4), (31, 1), (14, 2)]


class Mixer(torch.nn.Module):
    """Stands in for attention. Like it, it needs all context-parallel ranks, in backward too."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, hidden, **kwargs):
        from megatron.core import mpu

        mean = hidden.mean(0, keepdim=True)
        if mpu.get_context_parallel_world_size() > 1:
            mean = dist.nn.all_reduce(mean, group=mpu.get_context_parallel_group())
        return hidden.roll(1, 0) / 2 + mean, None


def layer_spec(args, config, vp_stage):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.module = Mixer
    return spec


def load_checkpoint(model, optimizer, *args, **kwargs):
    """Weights with peaked logits. The reference, which has no optimizer, is near the actor."""
    from megatron.core import mpu

    for name, parameter in (pair for chunk in model for pair in chunk.named_parameters()):
        is_sharded = getattr(parameter, "tensor_model_parallel", False)
        shard = mpu.get_tensor_model_parallel_rank() if is_sharded else 0
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + shard)
        weight, change = torch.randn(2, *parameter.shape, generator=generator)
        weight = 0.25 * (weight if optimizer else weight + change / 10) + (parameter.dim() == 1)
        parameter.data.copy_(weight)
    if optimizer:
        optimizer.reload_model_params()
    return 0, 0


def _unwrapped(chunk):
    return _unwrapped(chunk.module) if hasattr(chunk, "module") else chunk


def make_rollout(args, seed, lengths):
    generator = torch.Generator().manual_seed(seed)
    responses = [response for _, response in lengths]
    totals = [prompt + response for prompt, response in lengths]
    masks = [(torch.rand(size, generator=generator) > 0.2).int() for size in responses]
    steps = len(lengths) // args.global_batch_size
    return {
        "tokens": [torch.randint(VOCABULARY, (size,), generator=generator) for size in totals],
        "total_lengths": totals,
        "response_lengths": responses,
        "loss_masks": masks,
        "rollout_mask_sums": torch.stack([mask.sum() for mask in masks]).float(),
        "rewards": torch.randn(len(lengths), generator=generator).tolist(),
        "rollout_log_probs": [-8 + torch.randn(size, generator=generator) for size in responses],
        "micro_batch_indices": torch.arange(len(lengths)).view(-1, args.micro_batch_size).tolist(),
        "num_microbatches": [args.global_batch_size // args.micro_batch_size] * steps,
    }


@dataclasses.dataclass
class Seen:
    """What one rank saw in a run."""

    passes: list = dataclasses.field(default_factory=list)  # what each log-prob pass returned
    metrics: list = dataclasses.field(default_factory=list)  # of each step
    gradients: list = dataclasses.field(default_factory=list)
    fused_calls: list = dataclasses.field(default_factory=list)  # logits, labels and options
    lines: list = dataclasses.field(default_factory=list)  # printed by the plugin, on any rank
    warnings: list = dataclasses.field(default_factory=list)
    logits_made: int = 0
    has_head: bool = False
    micro_batches: int = 0  # of a rollout
    dtype: torch.dtype = torch.float32


class Driver:
    """A subclass fills in where the two frameworks differ."""

    name: str
    scorers_module: str
    losses_module: str
    sampling = ""  # flags for its sampling masks
    init_arguments: dict = {}

    def __init__(self):
        cpu_megatron.install()
        from megatron.core.models.gpt import GPTModel

        if "mtp_kwargs" not in inspect.signature(GPTModel.forward).parameters:
            pytest.fail(f"this Megatron-LM lacks the patches of {self.name}'s Dockerfile")
        mock_packages(ABSENT)
        # Before the tests' layouts take note of `new_group`, so that their groups are wrapped.
        self.module("utils.reloadable_process_group").monkey_patch_torch_dist()
        self.actor = self.module("backends.megatron_utils.actor")
        self.steps = self.module("backends.megatron_utils.model")
        self.scorers, self.losses = map(self.module, (self.scorers_module, self.losses_module))
        self.hook = f"megatron_xent.frameworks.{self.name}.hook"
        self.init_flag = f"--custom-megatron-init-path {self.hook}"
        self.pass_flag = f"--custom-megatron-before-log-prob-hook-path {self.hook}"
        self.step_flag = f"--custom-megatron-before-train-step-hook-path {self.hook}"
        self.both_flags = f"{self.pass_flag} {self.step_flag}"

    def module(self, path):
        return importlib.import_module(f"{self.name}.{path}")

    def replacements(self, dtype):
        """(owner, name, value) for what lies outside the path."""
        raise NotImplementedError

    def run(
        self, flags, *, dtype=torch.float32, role="actor", lengths=MIXED, prepare=None, **changes
    ):
        """Two rollouts of two steps. `changes` go to the parsed arguments, and `prepare` gets the
        actor before it trains."""
        from tests.support.megatron_training import watching

        seen, printed = Seen(dtype=dtype), io.StringIO()
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(printed))
            stack.enter_context(self.as_a_new_process())
            for replacement in (*self._shared_replacements(), *self.replacements(dtype)):
                stack.enter_context(mock.patch.object(*replacement))
            args = self._parse(flags, dtype, changes)
            actor = self._start(args, role)
            stack.callback(self.actor.reload_process_groups)  # an actor that offloads ends asleep
            seen.has_head = _unwrapped(actor.model[-1]).post_process
            seen.micro_batches = len(lengths) // args.micro_batch_size
            if prepare:
                prepare(actor)
            stack.enter_context(watching(seen, VOCABULARY // args.tensor_model_parallel_size))
            stack.enter_context(self._recording(actor, seen))
            for rollout_id in range(ROLLOUTS):
                actor.train(rollout_id, make_rollout(args, rollout_id, lengths))
                # With --overlap-grad-reduce, slime would refuse the one that it has just set.
                actor.model[0].config.no_sync_func = None
        everywhere = [None] * dist.get_world_size()
        dist.all_gather_object(everywhere, printed.getvalue().splitlines())
        seen.lines = [line for own in everywhere for line in own if "megatron_xent:" in line]
        return seen

    def _parse(self, flags, dtype, changes):
        here = os.path.dirname(__file__)  # for paths that must exist, and are never read
        line = f"train.py {FLAGS} --actor-num-gpus-per-node {dist.get_world_size()}"
        argv = [*line.split(), "--load", here, "--ref-load", here, *flags.split()]
        with mock.patch.object(sys, "argv", argv):
            args = self.module("utils.arguments").parse_args()
        # Their command lines offer only 16 bits.
        vars(args).update(changes, bf16=dtype == torch.bfloat16, params_dtype=dtype)
        args.rank = dist.get_rank()
        return args

    def _start(self, args, role):
        actor = object.__new__(self.actor.MegatronTrainRayActor)
        vars(actor).update(args=args, role=role, with_ref=args.use_kl_loss, with_opd_teacher=False)
        vars(actor).update(_rank=args.rank, _indep_dp_store_addr=None, _heartbeat=mock.Mock())
        actor.init(args, role, with_ref=actor.with_ref, **self.init_arguments)
        return actor

    def _shared_replacements(self):
        from megatron.core import num_microbatches_calculator

        initialize = self.module("backends.megatron_utils.initialize")
        yield num_microbatches_calculator, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None
        yield initialize, "_initialize_distributed", _use_layout
        yield initialize, "_build_tokenizer", mock.Mock()
        yield self.actor.TrainRayActor, "init", mock.Mock()
        yield self.module("utils.distributed_utils"), "GLOO_GROUP", dist.group.WORLD
        yield self.module("utils.misc").SingletonMeta, "_instances", {}  # the timers
        yield (
            torch,
            "empty_like",
            lambda x, real=torch.empty_like, pin_memory=0, **kw: real(x, **kw),
        )
        for owner in (self.actor, self.steps):
            yield owner, "load_checkpoint", load_checkpoint
            yield owner, "clear_memory", mock.Mock()
        for name in vars(self.actor):
            if name.startswith("UpdateWeight") or name == "print_memory":
                yield self.actor, name, mock.MagicMock()

    @contextlib.contextmanager
    def as_a_new_process(self):
        """Undo what the hook has rebound."""
        names = ("get_log_probs_and_entropy", "get_forward_backward_func")
        modules = [it for it in sys.modules.values() if not isinstance(it, mock.Mock)]
        states = [getattr(module, "__dict__", {}) for module in modules]
        before = [(it, name, it[name]) for it in states for name in names if name in it]
        try:
            yield
        finally:
            sys.modules.pop(self.hook.removesuffix(".hook"), None)
            for state, name, value in before:
                state[name] = value

    @contextlib.contextmanager
    def _recording(self, actor, seen):
        from megatron_xent.frameworks.slime import _responses

        def spy(owner, name, note):
            @functools.wraps(real := getattr(owner, name))
            def call(*args, **kwargs):
                note(result := real(*args, **kwargs), args, kwargs)
                return result

            return mock.patch.object(owner, name, call)

        def step(real=actor.optimizer.step):
            chunks = enumerate(actor.model)
            named = {(i, name): x for i, chunk in chunks for name, x in chunk.named_parameters()}
            seen.gradients.append(
                {k: x.main_grad.clone() for k, x in named.items() if x.requires_grad}
            )
            return real()

        with (
            mock.patch.object(actor.optimizer, "step", step),
            spy(self.actor, "forward_only", lambda result, *_: seen.passes.append(result)),
            spy(self.steps, "train_one_step", lambda result, *_: seen.metrics.append(result[0])),
            spy(
                _responses, "token_stats", lambda _, args, kw: seen.fused_calls.append((*args, kw))
            ),
        ):
            yield


def _use_layout(args):
    from tests.support.megatron_models import Setup, use_layout

    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    vp, cp = args.virtual_pipeline_model_parallel_size, args.context_parallel_size
    use_layout(Setup(tp=tp, pp=pp, vp=vp, cp=cp))
