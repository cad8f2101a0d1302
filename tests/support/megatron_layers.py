"""An output layer on its own: how to make one, its inputs, and its unsharded losses."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.megatron_models import RANKS, SHARDED, VOCABULARY, use_layout

# isort: split
from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from megatron_xent.mcore import FusedOutputLayer

HIDDEN, LENGTH, BATCH = 48, 3 * RANKS, 4


def shard(tensor):
    return tensor.chunk(RANKS)[dist.get_rank()]


def make_layer(weight, bias=None, kind=FusedOutputLayer, config=None, layout=SHARDED, **arguments):
    use_layout(layout)
    model_parallel_cuda_manual_seed(0)
    config = ModelParallelConfig(
        tensor_model_parallel_size=RANKS, params_dtype=weight.dtype, **(config or {})
    )
    rows, columns = weight.shape
    layer = kind(
        columns,
        rows,
        config=config,
        init_method=torch.nn.init.zeros_,
        bias=bias is not None,
        **arguments,
    )
    if layer.weight is not None:
        layer.weight.data.copy_(shard(weight))
    if bias is not None:
        layer.bias.data.copy_(shard(bias))
    return layer


def random_inputs(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(LENGTH, BATCH, HIDDEN, generator=generator)
    weight = torch.randn(VOCABULARY, HIDDEN, generator=generator) * 3 / HIDDEN**0.5
    bias = torch.randn(VOCABULARY, generator=generator)
    labels = torch.linspace(0, VOCABULARY - 1, BATCH * LENGTH).long().view(BATCH, LENGTH)
    return *(tensor.to(dtype).cuda() for tensor in (hidden, weight, bias)), labels.cuda()


def unsharded_losses(
    logits, labels, softcap=None, vocab_size=None, label_smoothing=0.0, z_loss=0.0
):
    """[b, s] losses of [s, b, V] logits."""
    logits = logits.double().transpose(0, 1)[..., :vocab_size]
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(
        logits.transpose(1, 2), labels, reduction="none", label_smoothing=label_smoothing
    )
    return losses + z_loss * logits.logsumexp(-1).square()


ALL_OPTIONS = {"softcap": 5.0, "vocab_size": VOCABULARY - 9, "label_smoothing": 0.1, "z_loss": 0.01}
