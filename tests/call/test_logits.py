"""Both kinds of logits answer as the tensor that they stand for would."""

from unittest import mock

import pytest
import torch

import megatron_xent as mx
from megatron_xent._inputs.main_grad import QUEUE, YIELDS_TO_HOOKS, MainGrad


def describe(kind, hidden, weight):
    if kind == "linear":
        return mx.LinearLogits(hidden, weight, vocab_size=10)
    return mx.DenseLogits(hidden @ weight.T, vocab_size=10)


@pytest.mark.parametrize("kind", ["linear", "dense"])
@pytest.mark.parametrize("tokens", [(), (0,), (5,), (3, 2)])
def test_shape_device_and_dtype(kind, tokens):
    hidden, weight = torch.ones(*tokens, 8).bfloat16(), torch.ones(12, 8).bfloat16()
    logits, real = describe(kind, hidden, weight), hidden @ weight.T
    assert (logits.shape, logits.device, logits.dtype) == (real.shape, real.device, real.dtype)
    assert logits.shape.numel() == real.numel()


@pytest.mark.parametrize("kind", ["linear", "dense"])
def test_they_can_be_read_in_one_graph_for_any_length(kind):
    def zeros_like_logits(hidden, weight):
        logits = describe(kind, hidden, weight)
        return torch.zeros(logits.shape, device=logits.device, dtype=logits.dtype)

    torch.compiler.reset()
    compiled = torch.compile(zeros_like_logits, backend="eager", fullgraph=True, dynamic=True)
    weight = torch.zeros(12, 8).double()
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        hidden = torch.zeros(tokens, 3, 8).double()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(hidden, weight), hidden @ weight.T)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_that_were_made_without_grad_never_give_one(mode):
    hidden, weight, bias = (torch.ones(size, requires_grad=True) for size in ((2, 4), (3, 4), (3,)))
    with mode():
        logits = mx.LinearLogits(hidden, weight, bias=bias)
    assert not mx.cross_entropy(logits, torch.tensor([0, 1])).requires_grad
    assert weight.requires_grad and logits.weight.data_ptr() == weight.data_ptr()


def test_a_write_to_an_inference_tensor_before_backward_is_an_error():
    weight, labels = torch.randn(3, 4, requires_grad=True), torch.tensor([0, 1])
    with torch.inference_mode():
        hidden = torch.randn(2, 4)
    loss = mx.linear_cross_entropy(hidden, weight, labels)
    with torch.inference_mode():
        hidden.neg_()
    with pytest.raises(RuntimeError, match="hidden has been overwritten since forward"):
        loss.backward()
    assert weight.grad is None


def test_a_late_hook_is_refused_where_other_ranks_would_gather_in_the_flush():
    weight = torch.zeros(3, 4, requires_grad=True)
    vars(weight).update({"main_grad": torch.zeros(3, 4), QUEUE: mock.Mock(), YIELDS_TO_HOOKS: True})
    before = MainGrad(weight)
    weight.register_hook(print)
    with pytest.raises(RuntimeError, match="hooked after forward"):
        before.is_accumulated_now(gathers_hidden=True)
    assert not before.is_accumulated_now(gathers_hidden=False)
    assert not MainGrad(weight).is_accumulated_now(gathers_hidden=True)
