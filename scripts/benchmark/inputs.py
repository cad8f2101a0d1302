"""The shapes that have names, and a batch of inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import megatron_xent as mx
from megatron_xent._self_check.timing import Step
from megatron_xent._self_check.workload import Shape, floor, random_inputs

DEVICE = "cuda"
# With the logits' own noise, this gives the likeliest ten ids a third of the mass, and a row's 128
# draws about 40 distinct ids.
ZIPF_EXPONENT = 1.4
_CHUNK = 1024  # tokens whose logits are formed at a time

SHAPES = {
    "A": Shape(8192, 4096, 128256),
    "B": Shape(16384, 1024, 151936),
    "C": Shape(8192, 4096, 16128),
    "D": Shape(32768, 4096, 128256),
    "E": Shape(2169, 896, 151936),
    "F": Shape(16384, 4096, 151936),
    "tiny": Shape(128, 256, 4096),
    "small": Shape(700, 1536, 32064),
    "large": Shape(20000, 2560, 131072),
}
MODELS = {  # hidden size, vocabulary
    "gpt2": (768, 50257),
    "llama2-7b": (4096, 32000),
    "llama3-8b": (4096, 128256),
    "llama3-70b": (8192, 128256),
    "qwen3-0.6b": (1024, 151936),
    "qwen3-8b": (4096, 151936),
    "gemma2-2b": (2304, 256000),  # without its softcap, which most peers lack
    "deepseek-v3": (7168, 129280),
}


@dataclass(frozen=True)
class Inputs:
    hidden: Tensor
    weight: Tensor
    labels: Tensor

    @classmethod
    def random(cls, shape: Shape, seed: int = 0) -> "Inputs":
        return cls(*random_inputs(shape, DEVICE, seed))

    @classmethod
    def zipf(cls, shape: Shape) -> "Inputs":
        """As in text: a few ids are likely in most rows, and a label is a draw from its row."""
        inputs = cls.random(shape)
        prior = -ZIPF_EXPONENT * torch.arange(1, shape.vocab + 1, device=DEVICE).log()
        with torch.no_grad():
            # In a column of its own, since a bias would run other kernels.
            inputs.hidden[:, 0], inputs.weight[:, 0] = 1, prior - prior.mean()
        labels = [torch.multinomial(part.exp(), 1)[:, 0] for part in inputs._log_probs()]
        return cls(inputs.hidden, inputs.weight, torch.cat(labels))

    def to(self, dtype: torch.dtype) -> "Inputs":
        operands = (it.detach().to(dtype).requires_grad_() for it in (self.hidden, self.weight))
        return Inputs(*operands, self.labels)

    def top_k(self, count: int) -> mx.TopK:
        log_probs, ids = zip(*(part.topk(count) for part in self._log_probs()), strict=True)
        return mx.TopK(torch.cat(ids), torch.cat(log_probs))

    def _log_probs(self) -> Iterator[Tensor]:
        for part in self.hidden.detach().split(_CHUNK):
            yield (part @ self.weight.detach().T).float().log_softmax(1)

    def masked(self, share: float) -> "Inputs":
        """The same, with this share of the tokens ignored, at random."""
        order = torch.randperm(len(self.labels), device=DEVICE)
        ignored = order[: round(share * len(order))]
        return Inputs(self.hidden, self.weight, self.labels.index_fill(0, ignored, -100))

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        trained = [tensor for tensor in (self.hidden, self.weight) if tensor.requires_grad]
        return torch.autograd.grad(loss, trained)

    def floor(self, *, forward_only: bool = False) -> Step:
        return floor(self.hidden, self.weight, forward_only=forward_only)
