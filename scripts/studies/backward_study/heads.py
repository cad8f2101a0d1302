"""The heads that the study compares."""

from typing import NamedTuple

import torch
from torch import Tensor

import megatron_xent as mx

HEADS = ("exact", "sampled", "fp8", "stock")


class Head(NamedTuple):
    name: str
    samples: int | None = None

    def logits(self, hidden: Tensor, weight: Tensor) -> mx.LinearLogits | mx.DenseLogits:
        """Stock rounds as Megatron does: the logits and their gradient to bf16."""
        if self.name == "stock":
            return mx.DenseLogits(hidden @ weight.T)
        return mx.LinearLogits(
            hidden, weight, fp8_backward=self.name == "fp8", backward_samples=self.samples
        )

    def cross_entropy(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        if self.name == "stock":  # PyTorch's own loss, so that one run owes nothing to ours
            logits = (hidden @ weight.T).float().flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, labels.flatten())
        return mx.cross_entropy(self.logits(hidden, weight), labels)


EXACT = Head("exact")
