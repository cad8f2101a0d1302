"""Trains a `Setup` through Megatron's own schedules, DDP and optimizer, and compares two runs."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from unittest import mock

import torch

from tests.support.megatron_models import (
    BATCH,
    LENGTH,
    RANKS,
    build_chunks,
    make_batch,
    token_weights,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler, MTPLossLoggingHelper
from megatron.core.utils import get_attr_wrapped_model
from torch.distributed.tensor import DTensor

from megatron_xent._lazy.values import real_logits
from megatron_xent.mcore import patch_model

# Of a token's loss, and of a gradient's norm. Stock rounds 16-bit logits, which the fused head
# does not: at logits up to 8, that alone moves a bf16 loss by up to 2**-5.
TOLERANCES = {
    torch.float32: (2e-5, 1e-4),
    torch.bfloat16: (4e-2, 2e-2),
    torch.float16: (5e-3, 2e-2),
}


@dataclasses.dataclass
class Run:
    """What one rank saw, step by step."""

    losses: list = dataclasses.field(default_factory=list)  # of the counted tokens
    gradients: list = dataclasses.field(default_factory=list)
    metrics: list = dataclasses.field(default_factory=list)  # MTP's
    updated: list = dataclasses.field(default_factory=list)
    logits_made: int = 0
    warnings: list = dataclasses.field(default_factory=list)
    has_head: bool = False


@contextlib.contextmanager
def watching(run, rows):
    """Records the plugin's warnings, and each time that logits with these rows are formed."""

    def counting(product):
        def call(hidden, weight, *args, **kwargs):
            run.logits_made += len(weight) == rows
            return product(hidden, weight, *args, **kwargs)

        return call

    def forming(*args):
        run.logits_made += 1
        return real_logits(*args)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("megatron_xent._lazy.tensor.real_logits", forming))
        for name in (
            "linear_with_grad_accumulation_and_async_allreduce",
            "linear_with_frozen_weight",
        ):
            product = getattr(layers, name)
            spy = functools.update_wrapper(counting(product), product)
            stack.enter_context(mock.patch.object(layers, name, spy))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield run
    run.warnings += [str(w.message) for w in caught if "megatron_xent:" in str(w.message)]


def watch(chunk):
    return watching(Run(), chunk.vocab_size // chunk.config.tensor_model_parallel_size)


def is_fused(model):
    with watch(model) as run:
        model(**make_batch())
    return run.logits_made == 0


def announcements(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "megatron_xent" in line]


def call_model(model, batch):
    """The counted tokens' losses, and 0 for the rest."""
    mask = batch["loss_mask"]
    inner = get_attr_wrapped_model(model, "post_process", return_model_obj=True)
    if "loss_mask" not in inspect.signature(inner.forward).parameters:  # MambaModel of 0.16
        batch = {name: value for name, value in batch.items() if name != "loss_mask"}
    return model(**batch), lambda losses: losses * mask


def light_prompts(model, batch):
    """Like `call_model`, but masked tokens are trained on too."""
    return model(**batch), lambda losses: losses * (batch["loss_mask"] + 0.1)


class Trainer:
    """`options` are patch_model's, and None trains stock. `call` replaces `call_model`."""

    def __init__(
        self, setup, options, *, call=call_model, wrapper=DistributedDataParallel, optimizer=None
    ):
        self.setup, self.call = setup, call
        self.chunks = build_chunks(setup)
        self.config = self.chunks[0].config
        self.run = Run(has_head=self.chunks[-1].post_process)
        self.microbatches = 2 * setup.pp if setup.vp else 2
        MTPLossAutoScaler.set_loss_scale(torch.tensor(1.0))  # or the last run's would linger
        self.schedule = get_forward_backward_func()
        if options is not None:
            with self._watching():
                patch_model(self.chunks, **options)
        self.models = [self._wrap(chunk, wrapper) for chunk in self.chunks]
        self.config.finalize_model_grads_func = finalize_model_grads
        if setup.ddp.get("overlap_grad_reduce"):
            no_sync = [model.no_sync for model in self.models]
            self.config.no_sync_func = no_sync if setup.vp else no_sync[0]
        self.optimizer = self._make_optimizer(optimizer or {}) if setup.steps > 1 else None

    def _watching(self):
        return watching(self.run, self.chunks[0].vocab_size // self.setup.tp)

    def _wrap(self, chunk, wrapper):
        chunk.model_type = ModelType.encoder_or_decoder
        if self.setup.dtype != torch.float32:
            chunk = Float16Module(self.config, chunk)
        ddp = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True, **self.setup.ddp})
        return wrapper(self.config, ddp, chunk)

    def _make_optimizer(self, changes):
        fields = {
            # So large an epsilon keeps Adam from blowing up the rounding errors of tiny gradients.
            "adam_eps": 0.1,
            "lr": 0.05,
            "clip_grad": 0.0,
            "params_dtype": self.setup.dtype,
            "bf16": self.config.bf16,
            "fp16": self.config.fp16,
            "use_distributed_optimizer": self.setup.ddp.get("use_distributed_optimizer", False),
            "overlap_param_gather": self.setup.ddp.get("overlap_param_gather", False),
        }
        optimizer = get_megatron_optimizer(OptimizerConfig(**{**fields, **changes}), self.models)
        self.config.grad_scale_func = optimizer.scale_loss
        return optimizer

    def _batches(self, step):
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        for index in range(self.microbatches):
            seed = (step * self.microbatches + index) * RANKS + replica
            batch = make_batch(seed, LENGTH // self.setup.cp, 1 if self.setup.packed else BATCH)
            if self.setup.packed:
                batch["packed_seq_params"] = self._packing()
            yield batch

    def _packing(self):
        """A short sequence and a long one."""
        cut = 4 * self.setup.cp
        starts = torch.tensor([0, cut, LENGTH], dtype=torch.int32).cuda()
        return PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=starts,
            cu_seqlens_kv=starts,
            max_seqlen_q=LENGTH - cut,
            max_seqlen_kv=LENGTH - cut,
        )

    def _forward_step(self, batches, model, return_schedule_plan=False):
        batch = next(batches)
        if return_schedule_plan:
            plan = get_attr_wrapped_model(model, "build_schedule_plan")(**batch)
            output, counted = plan, lambda losses: losses * batch["loss_mask"]
        else:
            output, counted = self.call(model, batch)

        def loss_func(output):
            losses = counted(output)
            count = batch["loss_mask"].sum().int()
            return (losses * token_weights(losses)).sum(), count, losses.detach()

        return output, loss_func

    def step(self, step=0, evaluate=False):
        for model in self.models:
            model.train(not evaluate)
            model.zero_grad_buffer()
        if self.optimizer:
            self.optimizer.zero_grad()
        MTPLossLoggingHelper.tracker.clear()
        with self._watching(), torch.set_grad_enabled(not evaluate):
            losses = self.schedule(
                forward_step_func=self._forward_step,
                data_iterator=[self._batches(step) for _ in self.models],
                model=self.models,
                num_microbatches=self.microbatches,
                seq_length=LENGTH,
                micro_batch_size=1 if self.setup.packed else BATCH,
                forward_only=evaluate,
            )
        self.run.losses.append([loss.clone() for loss in losses])
        tracked = MTPLossLoggingHelper.tracker.items()
        self.run.metrics.append({k: v.clone() for k, v in tracked if torch.is_tensor(v)})
        self.run.gradients.append({} if evaluate else self._gradients())
        if self.optimizer and not evaluate:
            self.run.updated.append(self.optimizer.step()[0])
        return self.run

    def train(self):
        for step in range(self.setup.steps):
            self.step(step)
        if self.setup.ddp.get("overlap_param_gather"):
            self.step(evaluate=True)  # which waits for the gathers that are under way
        return self.run

    def _gradients(self):
        gradients = {}
        for index, model in enumerate(self.models):
            for name, parameter in model.named_parameters():
                if isinstance(parameter, DTensor):  # FSDP
                    if parameter.grad is not None:
                        gradients[index, name] = parameter.grad.to_local().clone()
                elif parameter.requires_grad:
                    gradients[index, name] = parameter.main_grad.clone()
        return gradients


def assert_close_in_norm(actual, expected, tolerance, name=""):
    error, size = (actual.double() - expected.double()).norm(), expected.double().norm()
    assert error <= tolerance * size, f"{name} is off by {error / size:.2e} of its norm"


def assert_same_training(actual, expected, dtype=torch.float32, tolerance_of=None):
    loss_tolerance, tolerance = TOLERANCES[dtype]
    assert all(bool(losses) == expected.has_head for losses in expected.losses)
    torch.testing.assert_close(actual.losses, expected.losses, atol=loss_tolerance, rtol=0)
    torch.testing.assert_close(actual.metrics, expected.metrics, atol=0, rtol=tolerance)
    assert actual.updated == expected.updated
    for step, gradients in enumerate(expected.gradients):
        assert actual.gradients[step].keys() == gradients.keys()
        if expected.updated[step : step + 1] == [False]:
            continue
        assert not gradients or any(gradient.any() for gradient in gradients.values())
        for key, gradient in gradients.items():
            limit = tolerance_of(key[1]) if tolerance_of else tolerance
            assert_close_in_norm(
                actual.gradients[step][key], gradient, limit, f"{key}, step {step}"
            )


def assert_sampled(gradients, exact, samples, dtype=torch.float32):
    """Further from the exact gradients than rounding, and as near as so many samples must come.

    An entry that is drawn with probability p·K has a variance under p / K, so a row of G, whose
    norm is about 1, is off by at most 1 / √K on average.
    """
    assert gradients and gradients.keys() == exact.keys()
    for key, gradient in exact.items():
        assert_close_in_norm(gradients[key], gradient, 2 / samples**0.5, key)
    ours, theirs = (torch.cat([it[key].flatten() for key in exact]) for it in (gradients, exact))
    error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
    assert TOLERANCES[dtype][1] < error < 1.25 / samples**0.5, f"off by {error:.2e}"


def assert_fused(run, stock):
    assert (stock.logits_made > 0) == stock.has_head, "the watch for logits does not work"
    assert (run.logits_made, run.warnings) == (0, [])


def assert_stock_because(run, cause):
    assert run.logits_made > 0 or not run.has_head
    assert len(run.warnings) == run.has_head and all(cause in text for text in run.warnings)


def check_parity(setup, tolerance_of=None, **trainer):
    stock = Trainer(setup, None, **trainer).train()
    fused = Trainer(setup, {}, **trainer).train()
    assert_fused(fused, stock)
    assert_same_training(fused, stock, setup.dtype, tolerance_of)
    return fused
