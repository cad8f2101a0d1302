"""The head of a patched Megatron model, on one GPU."""

from typing import Any

import torch

from megatron_xent._self_check.timing import Step
from scripts.benchmark.inputs import Inputs


def patched_head(
    inputs: Inputs, budget: int, masked_share: float = 0.0, masked_weight: float = 0.0
) -> Step:
    """What a GPTModel runs after its last layer, with dW going into an fp32 `main_grad`.

    `loss_mask` is 0 for a share of the tokens, and the loss gives those `masked_weight`.
    """
    from megatron_xent.mcore import patch_model

    model = patch_model(last_stage(inputs), memory_budget=budget)
    weight = model.output_layer.weight
    labels = inputs.labels[None]
    loss_mask = (inputs.masked(masked_share).labels[None] >= 0).float()
    weights = loss_mask.clamp(min=masked_weight)
    unused = ("input_ids", "position_ids", "rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin")

    def step() -> object:
        weight.grad_added_to_main_grad = False
        losses = model._postprocess(
            hidden_states=inputs.hidden[:, None],
            labels=labels,
            loss_mask=loss_mask,
            **dict.fromkeys(unused),
        )
        loss = (losses * weights).sum() / loss_mask.sum()
        loss.backward()
        gradient, inputs.hidden.grad, weight.grad = inputs.hidden.grad, None, None
        if not weight.grad_added_to_main_grad:
            raise RuntimeError("the head stayed stock")
        return gradient

    return step


def last_stage(inputs: Inputs, **fields: Any) -> Any:
    """A GPTModel with these inputs' weight, and no embedding. Its one small layer never runs."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    from megatron_xent.mcore._self_check import lone_group

    lone_group(inputs.weight.device)
    vocab, hidden_size = inputs.weight.shape
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden_size,
        num_attention_heads=1,
        kv_channels=64,
        ffn_hidden_size=64,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
        **fields,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab,
        max_sequence_length=len(inputs.labels),
        pre_process=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    weight = model.output_layer.weight
    weight.data = inputs.weight.detach()
    # As Megatron's DDP leaves a parameter.
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    weight.grad_added_to_main_grad = False
    return model
