"""FusedOutputLayer on its own, against the unsharded layer in fp64 and against known answers."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.megatron_layers import (
    ALL_OPTIONS,
    BATCH,
    LENGTH,
    make_layer,
    random_inputs,
    shard,
    unsharded_losses,
)
from tests.support.megatron_models import (
    RANKS,
    VOCABULARY,
    Setup,
    needs,
    needs_ranks,
    token_weights,
)
from tests.support.megatron_training import assert_close_in_norm

# isort: split
from megatron.core.tensor_parallel import ColumnParallelLinear

from megatron_xent.mcore import FusedOutputLayer

pytestmark = pytest.mark.usefixtures("megatron")

BASE_ROW = [0.0, 1.0, 2.0, 3.0]  # with label 3
BASE_LOSS, BASE_HIDDEN_GRAD = 0.440190, -0.507347
splits_base_row = needs(4 % RANKS == 0, "1, 2 or 4 ranks")


def base_inputs(logits=BASE_ROW):
    """Two tokens whose logits are `logits`, so that dW[:, 0] is the logits' gradient."""
    hidden, weight = torch.zeros(1, 2, 128).cuda(), torch.zeros(len(logits), 128).cuda()
    hidden[..., 0], weight[:, 0] = 1, torch.tensor(logits)
    return hidden.bfloat16().requires_grad_(), weight.bfloat16(), torch.tensor([[3], [3]]).cuda()


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["plain", "all-options"])
@pytest.mark.parametrize("sp", [False, pytest.param(True, marks=needs_ranks)], ids=["tp", "sp"])
@pytest.mark.parametrize(
    ("dtype", "loss_tolerance", "tolerance"),
    [(torch.float32, 2e-5, 1e-5), (torch.bfloat16, 1e-3, 5e-3)],
    ids=["fp32", "bf16"],
)
def test_matches_the_unsharded_layer(dtype, loss_tolerance, tolerance, sp, options):
    hidden, weight, bias, labels = random_inputs(dtype)
    labels = labels.clamp(max=options.get("vocab_size", VOCABULARY) - 1)
    exact = [tensor.double().requires_grad_() for tensor in (hidden, weight, bias)]
    expected = unsharded_losses(F.linear(*exact), labels, **options)
    expected.backward(token_weights(expected).double())

    layer = make_layer(weight, bias, config={"sequence_parallel": sp}, **options)
    hidden = (shard(hidden) if sp else hidden).clone().requires_grad_()
    losses = layer(hidden, labels=labels)
    losses.backward(token_weights(losses))

    assert losses.dtype == torch.float32 and losses.is_contiguous()
    torch.testing.assert_close(losses.double(), expected, atol=loss_tolerance, rtol=0)
    assert_close_in_norm(hidden.grad, shard(exact[0].grad) if sp else exact[0].grad, tolerance)
    assert_close_in_norm(layer.weight.grad, shard(exact[1].grad), tolerance)
    assert_close_in_norm(layer.bias.grad, shard(exact[2].grad), tolerance)


def test_a_mask_changes_only_the_loss_of_an_id_beyond_the_head():
    hidden, weight, bias, labels = random_inputs()
    layer, mask = make_layer(weight, bias), labels % 2
    expected, mask[0, 1] = layer(hidden, labels=labels), 0
    expected[0, 1] = 0
    losses = layer(hidden, labels=labels.where(expected != 0, VOCABULARY), loss_mask=mask)
    ours, theirs = (torch.autograd.grad(it.sum(), layer.weight)[0] for it in (losses, expected))
    assert torch.equal(losses, expected)
    assert_close_in_norm(ours, theirs, 1e-5)
    with pytest.raises(ValueError, match="loss_mask has shape"):
        layer(hidden, labels=labels, loss_mask=mask.T)


@pytest.mark.parametrize(
    "arguments", [{}, {"gather_output": True}, {"skip_bias_add": True}], ids=str
)
def test_without_labels_it_is_the_stock_layer(arguments):
    hidden, weight, bias, _ = random_inputs()
    ours, stock = (
        make_layer(weight, bias, kind, **arguments)
        for kind in (FusedOutputLayer, ColumnParallelLinear)
    )
    torch.testing.assert_close(ours(hidden), stock(hidden), atol=0, rtol=0)
    assert type(ours(hidden)[0]) is torch.Tensor
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_a_given_group_replaces_parallel_states():
    hidden, weight, _, labels = random_inputs()
    layer = make_layer(weight, layout=Setup(tp=1), tp_group=dist.group.WORLD)
    expected = unsharded_losses(F.linear(hidden.double(), weight.double()), labels)
    torch.testing.assert_close(layer(hidden, labels=labels), expected.float())


def test_takes_a_tied_weight_and_flat_tokens():
    hidden, weight, _, labels = random_inputs()
    layer = make_layer(weight, skip_weight_param_allocation=True)
    expected = unsharded_losses(F.linear(hidden.double(), weight.double()), labels)
    losses = layer(hidden[:, 0], weight=shard(weight), labels=labels[0].int())
    torch.testing.assert_close(losses, expected[0].float())


def test_disable_grad_reduce_leaves_each_rank_its_part():
    hidden, weight, _, labels = random_inputs()
    whole, part = hidden.clone().requires_grad_(), hidden.clone().requires_grad_()
    make_layer(weight)(whole, labels=labels).sum().backward()
    make_layer(weight, disable_grad_reduce=True)(part, labels=labels).sum().backward()
    dist.all_reduce(part.grad)
    torch.testing.assert_close(part.grad, whole.grad)


def test_an_option_that_needs_stock_logits_warns_once_and_keeps_the_others():
    hidden, weight, _, labels = random_inputs()
    labels = labels.clamp(max=ALL_OPTIONS["vocab_size"] - 1)
    layer = make_layer(weight, **ALL_OPTIONS)
    layer.config.batch_invariant_mode = True
    with pytest.warns(UserWarning, match="batch_invariant_mode") as caught:
        layer(hidden, labels=labels)
        losses = layer(hidden, labels=labels)
    assert sum("megatron_xent" in str(warning.message) for warning in caught) == 1
    expected = unsharded_losses(F.linear(hidden.double(), weight.double()), labels, **ALL_OPTIONS)
    torch.testing.assert_close(losses, expected.float())


@splits_base_row
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({}, BASE_LOSS),
        ({"label_smoothing": 0.1}, 0.590190),
        ({"softcap": 2.0}, 0.844284),
        ({"z_loss": 1e-4}, 0.441373),
    ],
    ids=str,
)
def test_base_row_in_training_and_evaluation(options, loss):
    hidden, weight, labels = base_inputs()
    layer = make_layer(weight, **options)
    assert layer(hidden, labels=labels).flatten().tolist() == pytest.approx([loss] * 2, abs=1e-5)
    evaluated = loss if "softcap" in options else BASE_LOSS
    assert layer.eval()(hidden, labels=labels)[0].item() == pytest.approx(evaluated, abs=1e-5)


@splits_base_row
def test_hidden_gradient_is_neither_partial_nor_doubled():
    hidden, weight, labels = base_inputs()
    make_layer(weight)(hidden, labels=labels).sum().backward()
    assert hidden.grad[0, :, 0].tolist() == pytest.approx([BASE_HIDDEN_GRAD] * 2, rel=0.02)


@splits_base_row
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accumulation_fusion_needs_no_apex(dtype):
    hidden, weight, labels = base_inputs()
    layer = make_layer(weight, config={"gradient_accumulation_fusion": True})
    assert layer.config.gradient_accumulation_fusion
    layer.weight.main_grad = torch.ones_like(layer.weight, dtype=dtype)
    for token in range(2):
        layer(hidden[:, token, None], labels=labels[token, None]).sum().backward()
    expected = torch.tensor([1.064117, 1.174289, 1.473766, 0.287829]).cuda()
    torch.testing.assert_close(
        layer.weight.main_grad[:, 0].float(), shard(expected), atol=0.014, rtol=0
    )
    assert not layer.weight.grad.to_dense().any()


@splits_base_row
@pytest.mark.parametrize("label", [-1, -100, -200])
def test_every_negative_label_is_ignored(label):
    hidden, weight, labels = base_inputs()
    labels[1] = label
    losses = make_layer(weight)(hidden, labels=labels)
    losses.sum().backward()
    assert losses.flatten().tolist() == pytest.approx([BASE_LOSS, 0], abs=1e-5)
    assert not hidden.grad[0, 1].any()


def test_a_label_out_of_range_raises_on_every_rank_and_spares_main_grad():
    hidden, weight, _, labels = random_inputs()
    layer = make_layer(weight, config={"gradient_accumulation_fusion": True})
    layer.weight.main_grad = torch.ones_like(layer.weight)
    labels[1, 1] = VOCABULARY
    with pytest.raises(ValueError, match=f"labels.*{VOCABULARY}"):
        layer(hidden, labels=labels).sum().backward()
    assert (layer.weight.main_grad == 1).all()


def test_bad_arguments_are_named():
    hidden, weight, _, labels = random_inputs()
    with pytest.raises(ValueError, match="softcap.*-1"):
        make_layer(weight, softcap=-1)
    with pytest.raises(ValueError, match=f"vocab_size={VOCABULARY + 1}"):
        make_layer(weight, vocab_size=VOCABULARY + 1)
    layer = make_layer(weight, skip_weight_param_allocation=True)
    with pytest.raises(ValueError, match="weight is required"):
        layer(hidden, labels=labels)
    with pytest.raises(ValueError, match="weight must have shape"):
        layer(hidden, weight=weight[:7], labels=labels)
    with pytest.raises(
        ValueError, match=rf"labels.*\({BATCH}, {LENGTH}\).*got \({LENGTH}, {BATCH}\)"
    ):
        layer(hidden, weight=shard(weight), labels=labels.T)
    with pytest.raises(TypeError, match="labels"):
        layer(hidden, weight=shard(weight), labels=labels.tolist())
