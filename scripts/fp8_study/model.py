"""A GPT in plain torch, up to its last hidden states."""

import torch
from torch import Tensor, nn
from torch.nn import functional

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
    """The head is not tied, so its rare rows learn from dW alone."""

    def __init__(self, vocab_size: int, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding, self.positions = (
            nn.Embedding(vocab_size, width),
            nn.Embedding(length, width),
        )
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Parameter(torch.empty(vocab_size, width))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=INITIAL_STD)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """X and W in bf16. The parameters stay in fp32."""
        with torch.autocast(ids.device.type, torch.bfloat16):
            hidden = self.layers(self.embedding(ids) + self.positions.weight)
        return hidden.bfloat16().flatten(0, 1), self.head.bfloat16()
