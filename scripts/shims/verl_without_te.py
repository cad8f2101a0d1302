"""Lets verl build a Qwen3 through mbridge without Transformer Engine. For tests and a benchmark."""

import functools
import itertools
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from scripts.shims import cpu_megatron

# Megatron's fusions that need Transformer Engine or Apex.
TRANSFORMER_CONFIG = {
    "apply_rope_fusion": False,
    "masked_softmax_fusion": False,
    "persist_layer_norm": False,
    "transformer_impl": "local",
}


class Attention(torch.nn.Module):
    """torch's causal attention, for packed sequences too. Context-parallel ranks don't meet."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *args: Any, packed_seq_params: Any = None, **kw: Any
    ) -> Tensor:
        if packed_seq_params is None:
            return _attend(q, k, v).flatten(2)
        bounds = packed_seq_params.cu_seqlens_q.tolist()
        context_ranks = bounds[-1] // len(q)
        lengths = [(end - start) // context_ranks for start, end in itertools.pairwise(bounds)]
        sequences = zip(*(x[:, None].split(lengths) for x in (q, k, v)), strict=True)
        return torch.cat([_attend(*sequence) for sequence in sequences])[:, 0]


def _attend(*qkv: Tensor) -> Tensor:
    """[s, b, heads, d] in and out."""
    q, k, v = (x.permute(1, 2, 0, 3) for x in qkv)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.permute(2, 0, 1, 3)


def word_tokenizer(words: list[str], **options: Any) -> Any:
    """verl wants a tokenizer beside every model. The first word ends and pads a sequence."""
    ids = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[0], pad_token=words[0], **options
    )


@functools.cache
def install() -> None:
    from mbridge.core import bridge, llm_bridge
    from megatron.core.models.gpt import gpt_layer_specs

    cpu_megatron.allow_missing_transformer_engine()

    def torch_layers(config: Any, use_transformer_engine: bool, vp_stage: Any = None) -> Any:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, False, normalization="RMSNorm", vp_stage=vp_stage
        )
        for layer in spec.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = Attention
        return spec

    llm_bridge.get_gpt_decoder_block_spec = torch_layers
    to_hugging_face = bridge.Bridge._weight_name_mapping_mcore_to_hf

    def from_te_name(self: Any, name: str) -> list[str]:
        """Transformer Engine keeps each norm inside the linear layer that follows it."""
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        return to_hugging_face(self, name)

    bridge.Bridge._weight_name_mapping_mcore_to_hf = from_te_name
