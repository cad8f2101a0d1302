"""Errors of one call of the sampled backward against fp64, in norm and for each row of dW.

python -m scripts.accuracy.sampled --model smollm2   # needs transformers, and downloads the model
python -m scripts.accuracy.sampled --states F.pt     # reads the states from F.pt, or saves them
python -m scripts.accuracy.sampled --random 4096x128256

The teacher is the model itself, with noise on its hidden states.
"""

from functools import partial

import torch
from torch import Tensor

from scripts.accuracy import losses
from scripts.accuracy.backwards import (
    CROSS_ENTROPY,
    ENTROPY,
    Quantity,
    compare,
    gradients,
    parse_inputs,
)

SAMPLES = 32, 128, 256
DISTILLATION = Quantity("Forward KL from a linear teacher", losses.plain_kl, losses.fused_kl)


def teacher_states(hidden: Tensor, weight: Tensor) -> Tensor:
    """With noise that spreads a row's logits by TEACHER_NOISE."""
    spread = weight.float().var(0).sum().sqrt()
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)
    return (hidden + noise * losses.TEACHER_NOISE / spread).to(hidden.dtype)


def main(argv: list[str] | None = None) -> None:
    hidden, weight, _ = inputs = parse_inputs(__doc__, argv, tokens=2048)
    backwards = {f"K = {count}": partial(gradients, backward_samples=count) for count in SAMPLES}
    compare(CROSS_ENTROPY, inputs, 0.5, backwards)
    compare(ENTROPY, inputs, -0.5, backwards)
    compare(DISTILLATION, [hidden, weight, teacher_states(hidden, weight)], 0.5, backwards)


if __name__ == "__main__":
    main()
