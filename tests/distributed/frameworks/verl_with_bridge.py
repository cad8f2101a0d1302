"""Lets verl build its model through Megatron-Bridge, as it does by default."""

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from scripts.shims.verl_without_te import Attention
from tests.distributed.frameworks.bridge_on_cpu import importing_absent_packages
from tests.support.megatron_models import WITH_TE


def torch_layer(num_experts, qk_layernorm, **options):
    spec = get_gpt_layer_local_spec(qk_layernorm=qk_layernorm, normalization="RMSNorm")
    spec.submodules.self_attention.submodules.core_attention = Attention
    return spec


def install():
    with importing_absent_packages():
        import verl.models.mcore.bridge  # noqa: F401
        from megatron.bridge.models import gpt_provider
        from megatron.bridge.peft import utils

    if not WITH_TE:
        gpt_provider.get_gpt_layer_with_transformer_engine_spec = torch_layer
        utils.HAVE_TE = False
