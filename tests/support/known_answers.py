"""Rows of chosen logits, and their answers in closed form."""

import pytest
import torch

import megatron_xent as mx

BASE, BASE_LOSS, BASE_ENTROPY, BASE_DX = [0, 1, 2, 3], 0.440190, 0.947537, -0.507347
BASE_P = [0.032059, 0.087144, 0.236883, 0.643914]


class Rows:
    """Rows whose logits are all `z`, so that dW[:, 0] is the summed gradient of the logits."""

    def __init__(self, device, z, labels, dtype=torch.bfloat16, hidden_size=128):
        self.labels = torch.tensor(labels, device=device, dtype=torch.long)
        z = torch.as_tensor(z, dtype=torch.float32)
        hidden = torch.zeros(*self.labels.shape, hidden_size, dtype=dtype, device=device)
        weight = torch.zeros(len(z), hidden_size, dtype=dtype, device=device)
        weight[:, 0] = z.to(dtype)
        weight[:, 1] = z - z.to(dtype).float()  # what one bf16 column can't hold
        hidden[..., :2] = 1
        self.hidden, self.weight = hidden.requires_grad_(), weight.requires_grad_()

    def logits(self, **options):
        return mx.LinearLogits(self.hidden, self.weight, **options)

    def losses(self, **options):
        return mx.linear_cross_entropy(
            self.hidden, self.weight, self.labels, **{"reduction": "none", **options}
        )

    def stats(self, **options):
        return mx.token_stats(self.logits(), self.labels, **options)

    @property
    def dz(self):
        return self.weight.grad[:, 0]


def assert_value(actual, expected):
    assert actual.flatten().tolist() == pytest.approx(
        torch.tensor(expected).double().expand(actual.shape).flatten().tolist(), rel=1e-5, abs=1e-5
    )


def assert_gradient(actual, expected, share=0.02):
    expected = torch.tensor(expected, dtype=torch.float64).expand(actual.shape)
    error = (actual.cpu().double() - expected).abs().max()
    assert error <= share * expected.abs().max(), f"{actual} is not {expected}"


BASE_ROW_LOSSES = [
    ({"label_smoothing": 0.1}, 0.590190),
    ({"temperature": 2}, 0.787339),
    ({"softcap": 2}, 0.844284),
    ({"z_loss": 1e-4}, 0.441373),
]
