"""What the tests on a GPU with Transformer Engine share."""

import pytest
import torch
import torch.distributed as dist

from tests.support.megatron_models import needs_te

MARKS = [pytest.mark.gpu, needs_te]
VOCABULARY, HIDDEN, SAMPLES = 32768, 256, 128
INIT_STD = 3 / HIDDEN**0.5  # for logits whose standard deviation is 3


def assert_on_transformer_engine(model):
    layers = {type(module).__name__ for module in model.modules()}
    assert {"TEDotProductAttention", "TELayerNormColumnParallelLinear"} <= layers, layers


def show_differences(name, loss, gradients, base_loss, base_gradients):
    """Prints how far a run is from another, for `pytest -s`."""
    errors = [(gradients[key] - it).double().norm() for key, it in base_gradients.items()]
    errors = torch.stack(errors)
    sizes = torch.stack([it.double().norm() for it in base_gradients.values()])
    if dist.get_rank() == 0:
        print(
            f"\n{name}: loss {loss:.6f} against {base_loss:.6f}; the gradient differs by "
            f"{errors.norm() / sizes.norm():.2%}, and a parameter's by {max(errors / sizes):.2%} "
            "at most"
        )
