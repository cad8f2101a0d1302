"""Errors of the FP8 backward against fp64, in norm and for each row of dW.

python -m scripts.accuracy.fp8 --model smollm2   # needs transformers, and downloads the model
python -m scripts.accuracy.fp8 --states F.pt     # reads the states from F.pt, or saves them there
python -m scripts.accuracy.fp8 --random 4096x128256

The states are repeated to 16384 tokens, since long sums of like terms show what short ones hide.
"""

import torch
from torch import Tensor

from megatron_xent._plan.fp8_offer import ForcedFp8
from scripts.accuracy.backwards import (
    CROSS_ENTROPY,
    ENTROPY,
    Gradients,
    compare,
    gradients,
    parse_inputs,
)
from scripts.accuracy.losses import Loss


def in_fp8(loss: Loss, inputs: list[Tensor], upstream: Tensor) -> Gradients:
    with ForcedFp8() as forced:
        found = gradients(loss, inputs, upstream, fp8_backward=True)
    forced.require_a_run()
    return found


def main(argv: list[str] | None = None) -> None:
    hidden, weight, labels = inputs = parse_inputs(__doc__, argv, tokens=16384)
    backwards = {"fused, FP8": in_fp8}
    compare(CROSS_ENTROPY, inputs, 0.5, backwards)
    compare(CROSS_ENTROPY, inputs, -0.5, backwards)
    zero_head = CROSS_ENTROPY._replace(title="Cross-entropy with a zero head")
    compare(zero_head, [hidden, torch.zeros_like(weight), labels], 0.5, backwards)
    compare(ENTROPY, inputs, -0.5, backwards)


if __name__ == "__main__":
    main()
