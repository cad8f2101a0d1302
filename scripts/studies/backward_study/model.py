"""A GPT in plain torch, up to its last hidden states."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from scripts.backward_study.regimes import Recipe

HEAD_SIZE = 64
INITIAL_STD = 0.02


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Gpt(nn.Module):
    """Unless the head is tied, its rare rows learn from dW alone."""

    def __init__(self, recipe: Recipe, is_tied: bool = False) -> None:
        super().__init__()
        width = recipe.width
        self.embedding = nn.Embedding(recipe.vocab_size, width)
        self.positions = nn.Embedding(recipe.length, width)
        self.layers = nn.Sequential(*(Layer(width) for _ in range(recipe.layers)))
        self.norm = nn.LayerNorm(width)
        untied = nn.Parameter(torch.empty(recipe.vocab_size, width))
        self.head = self.embedding.weight if is_tied else untied
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=INITIAL_STD)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """X and W in bf16. The parameters stay in fp32."""
        with torch.autocast(ids.device.type, torch.bfloat16):
            embedded = self.embedding(ids) + self.positions.weight[: ids.shape[1]]
            hidden = self.norm(self.layers(embedded))
        return hidden.bfloat16(), self.head.bfloat16()
