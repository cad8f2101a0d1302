"""Tiny Megatron models in any parallel layout, built the same way on every supported release."""

import dataclasses
import functools
import importlib.util
import os
import re
from collections.abc import Callable
from unittest import mock

import pytest
import torch

pytest.importorskip("megatron.core")

from megatron.core import __version__, parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp

RANKS = int(os.environ.get("WORLD_SIZE", 1))
RELEASE = tuple(map(int, re.findall(r"\d+", __version__)[:2]))
IS_DEV_BRANCH = bool(importlib.util.find_spec("megatron.core.transformer.linear_cross_entropy"))
ON_GPU = torch.cuda.is_available()
WITH_TE = ON_GPU and HAVE_TE
VOCABULARY = 840  # splits over 1 to 8 ranks
BATCH = 2
LENGTH = 16 * RANKS


def needs(condition, reason):
    return pytest.mark.skipif(not condition, reason=f"needs {reason}")


needs_gpu = needs(ON_GPU, "a GPU")
needs_te = needs(WITH_TE, "a GPU and Transformer Engine")
needs_ranks = needs(RANKS > 1, "two ranks or more")


def case(name, setup, *marks):
    return pytest.param(setup, id=name, marks=marks)


def needs_release(*release):
    return needs(release <= RELEASE, f"megatron-core {release[0]}.{release[1]}")


# On the dev branch, stock GPTModel fails when it is given labels under muP.
needs_mup = needs(RELEASE >= (0, 17) and not IS_DEV_BRANCH, "a megatron-core whose muP trains")


@dataclasses.dataclass(frozen=True)
class Setup:
    """A model and how it is trained. Ranks that the layout leaves over are data-parallel."""

    tp: int = 1
    pp: int = 1
    vp: int | None = None
    cp: int = 1
    ep: int = 1
    sp: bool = False
    tied: bool = False
    kind: str = "gpt"
    dtype: torch.dtype = torch.float32
    packed: bool = False
    steps: int = 1
    config: dict = dataclasses.field(default_factory=dict)
    unchecked: dict = dataclasses.field(default_factory=dict)  # set after the config's checks
    model: dict = dataclasses.field(default_factory=dict)
    ddp: dict = dataclasses.field(default_factory=dict)
    prepare: Callable = lambda chunk: None  # changes a chunk before it is patched and wrapped

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


SHARDED = Setup(tp=RANKS)
SEQUENCE_PARALLEL = Setup(tp=RANKS, sp=True)
PIPELINED = Setup(pp=RANKS)

MTP = {"mtp_num_layers": 2}
MUP = {"use_mup": True, "mup_base_hidden_size": 16}
MOE = {
    "num_moe_experts": 2 * RANKS,
    "add_bias_linear": False,
    "moe_aux_loss_coeff": 0.01,
    "moe_token_dispatcher_type": "alltoall",
}
FINE_GRAINED = {**MOE, "overlap_moe_expert_parallel_comm": True}
OVERLAPPED = {
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "bucket_size": 10_000,
}

_layouts = {}


def _parallel_globals():
    return {k: v for k, v in vars(parallel_state).items() if re.fullmatch(r"_[A-Z_0-9]+", k)}


_UNINITIALISED = _parallel_globals()


_gloo_group = functools.cache(torch.distributed.new_group)


def _shared_gloo_group(ranks=None, **options):
    """Each gloo group has a thread that polls, and hundreds of them starve a small machine."""
    return _gloo_group(tuple(range(RANKS) if ranks is None else ranks))


def use_layout(setup):
    """Switch parallel_state. Groups are kept for later tests, since NCCL is slow to make them."""
    layout = (setup.tp, setup.pp, setup.vp, setup.cp, setup.ep)
    vars(parallel_state).update(_layouts.get(layout, _UNINITIALISED))
    if layout in _layouts:
        return
    new_group = torch.distributed.new_group if ON_GPU else _shared_gloo_group
    with mock.patch.object(torch.distributed, "new_group", new_group):
        parallel_state.initialize_model_parallel(
            setup.tp,
            setup.pp,
            setup.vp,
            context_parallel_size=setup.cp,
            expert_model_parallel_size=setup.ep,
        )
    _layouts[layout] = _parallel_globals()


def make_config(setup):
    fields = {
        "num_layers": setup.pp * (setup.vp or 1),
        "hidden_size": 32 * max(setup.tp, 2),
        "num_attention_heads": max(setup.tp, 2) if setup.tp % 2 == 0 else setup.tp,
        "kv_channels": 32,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": setup.tp,
        "pipeline_model_parallel_size": setup.pp,
        "virtual_pipeline_model_parallel_size": setup.vp,
        "context_parallel_size": setup.cp,
        "expert_model_parallel_size": setup.ep,
        "sequence_parallel": setup.sp and setup.tp > 1,
        "params_dtype": setup.dtype,
        "pipeline_dtype": setup.dtype,
        "bf16": setup.dtype == torch.bfloat16,
        "fp16": setup.dtype == torch.float16,
        "deallocate_pipeline_outputs": True,
    }
    config = TransformerConfig(**{**fields, **setup.config})
    vars(config).update(setup.unchecked)
    return config


def build_chunks(setup, seed=0):
    """This rank's pipeline chunks, unwrapped. The same seed gives the same weights."""
    use_layout(setup)
    torch.manual_seed(seed + parallel_state.get_pipeline_model_parallel_rank())
    model_parallel_cuda_manual_seed(seed + parallel_state.get_pipeline_model_parallel_rank())
    config = make_config(setup)
    chunks = []
    for stage in range(setup.vp) if setup.vp else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        arguments = {
            "vocab_size": VOCABULARY,
            "max_sequence_length": LENGTH,
            "pre_process": parallel_state.is_pipeline_first_stage(**place),
            "post_process": parallel_state.is_pipeline_last_stage(**place),
            "share_embeddings_and_output_weights": setup.tied,
            **setup.model,
        }
        build = _gpt if setup.kind == "gpt" else _hybrid
        chunk = build(setup, config, stage, arguments).cuda()
        _sharpen(chunk)
        setup.prepare(chunk)
        chunks.append(chunk)
    return chunks


def build_model(setup=SHARDED, seed=0):
    (chunk,) = build_chunks(setup, seed)
    return chunk


def layer_spec(setup, config):
    experts = {"num_experts": config.num_moe_experts}
    if WITH_TE:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**experts)
        can_attend = setup.cp == 1 or setup.dtype != torch.float32
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**experts)
        can_attend = setup.cp == 1 and not setup.packed
    if not can_attend:
        spec.submodules.input_layernorm = IdentityOp
        causal = spec.submodules.self_attention.params  # which MTP's layer checks
        spec.submodules.self_attention = ModuleSpec(IdentityOp, params=causal)
        spec.submodules.self_attn_bda = IdentityFuncOp
    return spec


def _gpt(setup, config, stage, arguments):
    spec = layer_spec(setup, config)
    if config.mtp_num_layers:
        arguments["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, spec, use_transformer_engine=WITH_TE, vp_stage=stage
        )
    return GPTModel(config, spec, vp_stage=stage, **arguments)


def _hybrid(setup, config, stage, arguments):
    """Attention layers only: Mamba's mixer needs mamba-ssm, and never meets the head."""
    if RELEASE >= (0, 18):
        from megatron.core.models.hybrid.hybrid_block import HybridStack as Stack
        from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules as Submodules
    else:
        from megatron.core.ssm.mamba_block import MambaStack as Stack
        from megatron.core.ssm.mamba_block import MambaStackSubmodules as Submodules
    if setup.kind == "hybrid":
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model
    else:
        from megatron.core.models.mamba.mamba_model import MambaModel as Model

    attention = layer_spec(setup, config)
    attention.submodules.pre_mlp_layernorm = attention.submodules.mlp = IdentityOp
    attention.submodules.mlp_bda = IdentityFuncOp
    submodules, mtp_heads = Submodules(attention_layer=attention), config.mtp_num_layers or 0
    if mtp_heads:
        submodules.mtp_block_spec = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, attention, use_transformer_engine=WITH_TE, vp_stage=stage
        )
    # The stack's final norm is always Transformer Engine's.
    spec = ModuleSpec(Stack, params={"post_layer_norm": WITH_TE}, submodules=submodules)
    if RELEASE >= (0, 17):
        arguments["hybrid_layer_pattern"] = "|".join("*" * setup.pp) + "/*" * mtp_heads
    else:
        arguments.update(hybrid_override_pattern="*" * setup.pp, hybrid_attention_ratio=1.0)
    return Model(config, spec, **arguments)


def _sharpen(chunk):
    """Freshly initialised logits are nearly uniform, which would hide errors in the softmax."""
    factor = 1.5 / (chunk.config.init_method_std * chunk.config.hidden_size**0.5)
    with torch.no_grad():
        for name, parameter in chunk.named_parameters():
            if name.endswith(("word_embeddings.weight", "output_layer.weight")):
                parameter.mul_(factor)
            elif name.endswith("position_embeddings.weight"):
                # Or a tied head would give each token's own id a logit that grows with the width.
                parameter.mul_(5 * factor)


def make_batch(seed=0, length=LENGTH, batch=BATCH, vocabulary=VOCABULARY):
    """A model's arguments, with labels on every shard and a quarter of the tokens masked."""
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(vocabulary, (2, batch, length), generator=generator)
    loss_mask = (torch.rand(batch, length, generator=generator) > 0.25).float()
    labels[0, :9] = torch.linspace(0, vocabulary - 1, 9).long()
    loss_mask[0, :9] = 1
    tensors = {
        "input_ids": tokens,
        "position_ids": torch.arange(length).repeat(batch, 1),
        "labels": labels,
        "loss_mask": loss_mask,
    }
    return {"attention_mask": None, **{name: value.cuda() for name, value in tensors.items()}}


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


def token_weights(like):
    """An uneven upstream gradient."""
    return 1 + torch.arange(like.numel(), device=like.device).view(like.shape).cos() / 2
