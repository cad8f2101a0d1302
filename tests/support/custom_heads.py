"""The ways in which users customise a Megatron model's head and loss."""

import types

import torch

from tests.support.megatron_models import SHARDED, VOCABULARY
from tests.support.megatron_training import call_model

# isort: split
from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy

_WINNERS = 1, VOCABULARY - 2


def add_bias(chunk, skip_bias_add=False):
    config = chunk.config
    layer = ColumnParallelLinear(
        config.hidden_size,
        chunk.vocab_size,
        config=config,
        init_method=config.init_method,
        bias=True,
        skip_bias_add=skip_bias_add,
    )
    layer.weight = chunk.output_layer.weight
    layer.bias.data.normal_()
    layer.bias.requires_grad_(not skip_bias_add)
    chunk.output_layer = layer


def favour_winners(chunk):
    """Two ids on different shards win every row."""
    add_bias(chunk)
    bias = chunk.output_layer.bias
    ids = torch.arange(len(bias)) + torch.distributed.get_rank() * len(bias)
    bias.data.copy_(8.0 * torch.isin(ids, torch.tensor(_WINNERS)))


def call_with_winners(model, batch):
    labels = torch.tensor(_WINNERS).cuda()[batch["labels"] % 2]
    return call_model(model, {**batch, "labels": labels})


class Adapter(torch.nn.Module):
    """Wraps the layer and changes its output, as LoRA does."""

    def __init__(self, layer):
        super().__init__()
        self.to_wrap = layer
        self.gain = torch.nn.Parameter(torch.tensor(1.5).cuda())
        self.gather_output = layer.gather_output

    @property
    def weight(self):
        return self.to_wrap.weight

    def forward(self, *args, **kwargs):
        logits, bias = self.to_wrap(*args, **kwargs)
        return logits * self.gain, bias


class Rectifying(ColumnParallelLinear):
    def forward(self, *args, **kwargs):
        logits, bias = super().forward(*args, **kwargs)
        return logits.clamp(min=0), bias


def wrap_layer(chunk):
    chunk.output_layer = Adapter(chunk.output_layer)


def subclass_layer(chunk):
    chunk.output_layer.__class__ = Rectifying


def read_logits(layer, inputs, output):
    output[0].sum()


def hook_layer(chunk):
    def shift_logits(layer, inputs, output):
        return output[0].roll(1, -1), None

    chunk.output_layer.register_forward_hook(shift_logits)


def replace_loss(chunk):
    def squared_loss(model, labels, logits):
        return type(model).compute_language_model_loss(model, labels, logits).square() / 8

    chunk.compute_language_model_loss = types.MethodType(squared_loss, chunk)


def set_on_config(name, value):
    """For options that Megatron would refuse on this hardware, or this release lacks."""
    return SHARDED.but(prepare=lambda chunk: setattr(chunk.config, name, value))


def process_output(hidden_states, output_layer, output_weight, labels, **context):
    logits, _ = output_layer(hidden_states, weight=output_weight)
    assert type(logits) is torch.Tensor
    return 2 * vocab_parallel_cross_entropy(logits, labels.T.contiguous()).T


def call_with_processor(model, batch):
    return call_model(model, {**batch, "output_processor": process_output})


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def extend(instance, mixin):
    """As Megatron-Bridge does for Gemma: the new class has the name of the old."""
    instance.__class__ = type(type(instance).__name__, (mixin, type(instance)), {})


def in_layer(change):
    class Mixin(torch.nn.Module):
        def forward(self, *args, **kwargs):
            logits, bias = super().forward(*args, **kwargs)
            return change(logits), bias

    return lambda chunk: extend(chunk.output_layer, Mixin)


def in_forward(change):
    class Mixin(torch.nn.Module):
        def forward(self, labels=None, **arguments):
            logits = change(super().forward(**arguments))
            if labels is None:
                return logits
            return self.compute_language_model_loss(labels, logits.transpose(0, 1).contiguous())

    return lambda chunk: extend(chunk, Mixin)


def in_loss_method(change):
    class Mixin(torch.nn.Module):
        def compute_language_model_loss(self, labels, logits):
            losses = super().compute_language_model_loss(labels, change(logits))
            return losses - losses.mean() / 2  # which reads the masked tokens too

    return lambda chunk: extend(chunk, Mixin)


def cap(logits):
    return 3 * torch.tanh(logits / 3)


def take_address(logits):
    """What a C++ extension does, past both of torch's Python hooks."""
    torch.utils.dlpack.to_dlpack(logits)
    return logits


def smoothed(logits, labels, tp_group=None, **_):
    return vocab_parallel_cross_entropy(logits, labels, 0.2)


def loss_in_forward(chunk):
    class Mixin:
        def forward(self, labels, **arguments):
            return smoothed(super().forward(**arguments), labels)

    extend(chunk, Mixin)
