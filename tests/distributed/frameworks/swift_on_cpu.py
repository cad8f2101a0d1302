"""Lets ms-swift train without a GPU: Transformer Engine's layers in plain torch.

mcore-bridge builds its decoders from those alone. The LM head is Megatron's, and is not replaced.
"""

import functools
import importlib
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from scripts.shims import cpu_megatron


def parameter(config, *shape, fill=None):
    values = torch.randn(shape) * 0.1 if fill is None else torch.full(shape, fill)
    return torch.nn.Parameter(values.to(config.params_dtype))


class TELinear(torch.nn.Module):
    parallel_mode = "duplicated"

    def __init__(self, input_size, output_size, *, config, bias, **ignored):
        from megatron.core import parallel_state, tensor_parallel

        super().__init__()
        assert not bias
        self.config, self.use_bias, self.bias = config, False, None
        self.sequence_parallel = config.sequence_parallel
        self.tp_size = parallel_state.get_tensor_model_parallel_world_size()
        shape = [output_size, input_size]
        split = {"column": 0, "row": 1}.get(self.parallel_mode)
        if split is not None:
            shape[split] //= self.tp_size
        self.out_features, self.in_features = shape
        self.weight = parameter(config, *shape)
        if split is not None:
            tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, split, 1)

    def forward(self, x):
        return F.linear(x, self.weight), None


class TEColumnParallelLinear(TELinear):
    parallel_mode = "column"

    def forward(self, x):
        from megatron.core import tensor_parallel

        if self.sequence_parallel:
            return super().forward(tensor_parallel.gather_from_sequence_parallel_region(x))
        return super().forward(tensor_parallel.copy_to_tensor_model_parallel_region(x))


class TERowParallelLinear(TELinear):
    parallel_mode = "row"

    def forward(self, x):
        from megatron.core import tensor_parallel

        part, _ = super().forward(x)
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(part), None
        return tensor_parallel.reduce_from_tensor_model_parallel_region(part), None


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    return_layernorm_output = False

    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = parameter(config, input_size, fill=1.0)
        self.layer_norm_weight.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        normed = F.rms_norm(x, x.shape[-1:], self.layer_norm_weight, 1e-6)
        result, _ = super().forward(normed)
        return (result, normed) if self.return_layernorm_output else result, None


class TENorm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=1e-6, **ignored):
        super().__init__()
        self.eps, self.weight = eps, parameter(config, hidden_size, fill=1.0)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class TEDotProductAttention(torch.nn.Module):
    """Causal over this rank's tokens. It ignores packing's borders, which the head can't tell."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, query, key, value, *args, **kwargs):
        is_packed = query.dim() == 3
        operands = (x.unsqueeze(1) if is_packed else x for x in (query, key, value))
        heads_first = (x.permute(1, 2, 0, 3) for x in operands)
        mixed = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        mixed = mixed.permute(2, 0, 1, 3).flatten(2)
        return mixed.squeeze(1) if is_packed else mixed


LAYERS = {
    layer.__name__: layer
    for layer in (
        *(TELinear, TEColumnParallelLinear, TERowParallelLinear, TELayerNormColumnParallelLinear),
        *(TENorm, TEDotProductAttention),
    )
}
# mcore-bridge only names these.
UNUSED = ("TEGroupedLinear", "TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear")
UNUSED += ("TEFusedMLP",)


@functools.cache
def install():
    os.environ["HF_HUB_OFFLINE"] = "1"
    cpu_megatron.install()
    torch.jit._state.disable()  # TorchScript, which transformers uses, fails on those shims
    let_gloo_gather_scalars()
    let_gloo_average_metrics()
    replace_transformer_engine()
    adapt_mcore_bridge()


def let_gloo_gather_scalars():
    gather = dist.all_gather_into_tensor
    dist.all_gather_into_tensor = lambda whole, part, *args, **kwargs: gather(
        whole, torch.atleast_1d(part), *args, **kwargs
    )


def let_gloo_average_metrics():
    """swift's DPO metrics require grad. gloo's thread divides them in place while the caller
    also rewrites their autograd history, which now and then is a segmentation fault."""
    reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **kwargs: reduce(tensor.detach(), *args, **kwargs)


def adapt_mcore_bridge():
    import mcore_bridge
    from megatron.core.utils import unwrap_model

    # It seeds Megatron's random streams only when it counts a device.
    with_device = mock.patch.object(torch.cuda, "device_count", lambda: 1)
    mcore_bridge.set_random_seed = with_device(mcore_bridge.set_random_seed)
    if not hasattr(mcore_bridge, "unwrap_model"):  # 1.8.0 has dropped it, and swift imports it
        mcore_bridge.unwrap_model = unwrap_model


def replace_transformer_engine():
    specs = importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    provider = importlib.import_module("megatron.core.extensions.transformer_engine_spec_provider")
    extension = importlib.import_module("megatron.core.extensions.transformer_engine")
    layers = {**LAYERS, **{name: type(name, (torch.nn.Module,), {}) for name in UNUSED}}
    for module in (extension, provider, specs):
        vars(module).update(layers)
    vars(specs).update(HAVE_TE=True, TESpecProvider=provider.TESpecProvider)

    # Only now, so that Megatron goes on without it.
    for name in ("transformer_engine", "transformer_engine.pytorch"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__spec__ = importlib.machinery.ModuleSpec(name, None)
        sys.modules[name].__version__ = "2.0.0"
