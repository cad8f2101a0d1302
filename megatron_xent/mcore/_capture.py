"""A request for the main head's logits in place of its loss."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent._call.stamp import stamped
from megatron_xent.mcore._deferred import DeferredLogits


@dataclasses.dataclass
class Capture:
    temperature: float | Tensor
    obstacle: str | None = None
    logits: LinearLogits | None = None  # None if they are real
    output: Tensor | None = None  # what the model was given to return

    def take(self, logits: Tensor, describe: Callable[..., LinearLogits]) -> Tensor:
        """Note the [b, s, V] logits, and return what the model's wrappers can pass on."""
        if isinstance(logits, DeferredLogits):
            if logits.is_pending and logits.batch_first:
                with logits.shared.projection.product.as_when_called():
                    self.logits = stamped(describe(logits, self.temperature))
                logits = torch.empty(0, dtype=torch.float32, device=logits.device)
            else:
                logits = logits.materialize("model_logits")
        self.output = logits
        return logits
