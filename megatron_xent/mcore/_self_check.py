"""The self-check's ways through Megatron: our layer, and the stock head to measure against."""

from collections.abc import Callable
from functools import cache

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent.mcore._layer import FusedOutputLayer
from megatron_xent.mcore._training.flags import check_constructors


def layer_losses(logits: LinearLogits, labels: Tensor) -> Tensor:
    check_constructors()
    ranks = 1 if logits.group is None else logits.group.size()
    width, hidden_size = logits.weight.shape
    layer = FusedOutputLayer(
        hidden_size,
        ranks * width,
        config=ModelParallelConfig(tensor_model_parallel_size=ranks),
        init_method=None,
        bias=False,
        skip_weight_param_allocation=True,
        tp_group=logits.group,
        vocab_size=logits.vocab_size,
    )
    return layer(logits.hidden[:, None], logits.weight, labels=labels[None])[0]


@cache
def lone_group(device: torch.device) -> dist.ProcessGroup:
    """The tensor-parallel group at TP = 1, in a process that has no other group."""
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    return parallel_state.get_tensor_model_parallel_group()


def stock_loss(
    hidden_size: int, vocab: int, device: torch.device
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """From X [N, H], W [V, H] and labels to the mean cross-entropy."""
    group = lone_group(device)
    # NCCL allocates on first use, which must come before the logits fill the GPU.
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    layer = ColumnParallelLinear(
        hidden_size,
        vocab,
        config=ModelParallelConfig(),
        init_method=None,
        bias=False,
        skip_weight_param_allocation=True,
        tp_group=group,
    )

    def loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits, _ = layer(hidden[:, None], weight)
        return vocab_parallel_cross_entropy(logits, labels[:, None]).mean()

    return loss
