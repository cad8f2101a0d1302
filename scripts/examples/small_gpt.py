"""What the examples share: a process group and a small Megatron GPT, on a GPU or on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from scripts.shims import cpu_megatron

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
if not ON_GPU:
    cpu_megatron.install()


@contextmanager
def tensor_parallel() -> Iterator[None]:
    """Make all of torchrun's ranks one tensor-parallel group, or this process alone without it."""
    torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
    backend = "nccl" if ON_GPU else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    yield
    dist.destroy_process_group()


def build_gpt(*, layers: int, hidden_size: int, vocab_size: int) -> torch.nn.Module:
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=hidden_size,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,  # the same weights on any device and at any TP size
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size,
        max_sequence_length=64,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    return model.to(DEVICE)


def gpt_inputs(tokens: Tensor) -> tuple[Tensor, Tensor, None]:
    """A GPTModel's `input_ids`, `position_ids` and `attention_mask` (None means causal)."""
    return tokens, torch.arange(tokens.shape[1], device=DEVICE).expand_as(tokens), None


def print_once(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)
