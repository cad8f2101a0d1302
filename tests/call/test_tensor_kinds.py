"""Any kind of tensor, in any argument, gives a plain one's result or a sentence that names it."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import megatron_xent as mx
from tests.support.every_argument import NAMES, loss_that_takes, make_tensors, outcome
from tests.support.reference import make_problem, uneven
from tests.support.schedules import watching_streams
from tests.support.subclasses import Int8, Tagged

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta)")


class Pending(torch.autograd.Function):
    """What a functional collective returns."""

    forward = staticmethod(lambda ctx, tensor: AsyncCollectiveTensor(tensor.clone()))
    backward = staticmethod(lambda ctx, gradient: gradient)


def negated_view(tensor):
    return torch._neg_view(-tensor) if tensor.dtype != torch.bool else tensor


def zero_tensor(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def freed(tensor):
    tensor = tensor.detach().clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def with_a_mask(tensor):
    return torch.masked.masked_tensor(tensor.detach(), torch.ones_like(tensor, dtype=torch.bool))


READABLE = {
    "tagged": lambda tensor: tensor.as_subclass(Tagged),
    "pending": Pending.apply,
    "negated": negated_view,
}
REFUSED = {
    "wrapper": (Int8.of, TypeError, r"has type Int8, .*\.dequantize\(\)"),
    "masked": (with_a_mask, TypeError, "has type MaskedTensor"),
    "sparse": (torch.Tensor.to_sparse, TypeError, "has layout torch.sparse_coo"),
    "nested": (lambda x: torch.nested.as_nested_tensor([x]), TypeError, "is a nested tensor"),
    "jagged": (
        lambda x: torch.nested.as_nested_tensor([x], layout=torch.jagged),
        TypeError,
        "is a nested tensor",
    ),
    "freed": (freed, ValueError, "has been freed"),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_if("triton")
def test_kinds_with_values_give_the_same_bits(device, name):
    given = make_tensors(device)
    expected = outcome(name, given)
    for change in READABLE.values():
        torch.testing.assert_close(outcome(name, given, change), expected, atol=0, rtol=0)


def test_kernels_get_real_memory_for_all_of_them_at_once(triton_device):
    given = make_tensors(triton_device)
    kinds = {"hidden": "pending", "weight": "negated", "bias": "tagged", "labels": "pending"}
    changed = given | {name: READABLE[kind](given[name]) for name, kind in kinds.items()}
    losses = [loss_that_takes("labels", it).as_subclass(torch.Tensor) for it in (changed, given)]
    gradients = [torch.autograd.grad(x, given["weight"], uneven(x)) for x in losses]
    torch.testing.assert_close((losses[0], gradients[0]), (losses[1], gradients[1]), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "labels", "teacher.weight"])
@pytest.mark.slow_if("triton")
def test_a_zero_tensor(device, name):
    given = make_tensors(device)
    losses = [
        loss_that_takes(name, given | {name: f(given[name])})
        for f in (zero_tensor, torch.zeros_like)
    ]
    assert torch.equal(*losses)


@pytest.mark.parametrize("kind", REFUSED)
def test_other_kinds_are_named(triton_device, kind):
    given, (change, error, complaint) = make_tensors(triton_device), REFUSED[kind]
    for name in NAMES:
        field = name.split(".")[-1]
        with pytest.raises(error, match=rf"^megatron_xent: .*\b{field} {complaint}"):
            loss_that_takes(name, given | {name: change(given[name])})


@pytest.mark.slow
@pytest.mark.parametrize("kind", READABLE)
def test_kinds_with_values_under_compile(kind):
    given = {name: x.detach() for name, x in make_tensors("cpu").items()}
    torch.compiler.reset()
    # In torch 2.11, AOTAutograd's first run fails on any operation with such a subclass.
    backend = "eager" if kind == "tagged" else "aot_eager"
    compiled = torch.compile(loss_that_takes, backend=backend, fullgraph=True)
    actual = compiled("labels", given | {"hidden": READABLE[kind](given["hidden"])})
    assert torch.equal(actual, loss_that_takes("labels", given))


@pytest.mark.slow
def test_a_wrapper_is_named_under_compile():
    given = make_tensors("cpu")
    for name in ("weight", "labels"):
        torch.compiler.reset()
        compiled = torch.compile(loss_that_takes, backend="aot_eager")
        with pytest.raises(TypeError, match=f"^megatron_xent: {name} has type Int8"):
            compiled(name, given | {name: Int8.of(given[name])})


@pytest.mark.parametrize("kind", [*READABLE, "zero"])
@pytest.mark.slow_if("triton-tagged", "triton-negated", "triton-zero")
def test_an_upstream_gradient_with_values(device, kind):
    hidden, weight, _, labels = vars(make_problem((6,), 16, 40, torch.float32, device)).values()
    upstream = torch.tensor(0.0 if kind == "zero" else -1.5, device=device)
    gradients = [
        torch.autograd.grad(mx.linear_cross_entropy(hidden, weight, labels), [hidden, weight], it)
        for it in (READABLE.get(kind, zero_tensor)(upstream), upstream)
    ]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_an_upstream_gradient_without():
    hidden, weight, _, labels = vars(make_problem((6,), 16, 40, torch.float32, "cpu")).values()
    with pytest.raises(TypeError, match="^megatron_xent: the upstream gradient has type Int8"):
        mx.linear_cross_entropy(hidden, weight, labels).backward(Int8.of(torch.tensor(2.0)))


@pytest.mark.parametrize("change", [Int8.of, freed, zero_tensor, negated_view, Pending.apply])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_main_grad_must_be_real_memory(change, when):
    hidden, weight, _, labels = vars(make_problem((6,), 16, 40, torch.float32, "cpu")).values()
    odd = change(torch.ones_like(weight))
    weight.main_grad = odd if when == "forward" else torch.zeros_like(weight)
    with pytest.raises((TypeError, ValueError), match=r"^megatron_xent: .*weight\.main_grad"):
        loss = mx.linear_cross_entropy(hidden, weight, labels, accumulate_into_main_grad=True)
        weight.main_grad = odd
        loss.backward()
    assert hidden.grad is None and weight.grad is None


class Offloaded:
    """Frees a tensor's storage and fills it again, unseen by autograd, as FSDP does."""

    def __init__(self, tensor):
        self.tensor, self.copy = tensor, tensor.detach().clone()
        tensor.untyped_storage().resize_(0)

    def bring_back(self):
        self.tensor.untyped_storage().resize_(self.copy.nbytes)
        self.tensor.data.copy_(self.copy)


@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "values", "support"])
def test_storage_that_is_freed_before_backward(name):
    given = make_tensors("cpu")
    leaf = given["values" if name == "values" else "weight"]
    upstream = uneven(given["labels"])
    expected = torch.autograd.grad(loss_that_takes(name, given), leaf, upstream)
    losses, away = loss_that_takes(name, given), Offloaded(given[name])
    named = name if name in ("hidden", "weight", "bias", "values") else "a tensor"
    with pytest.raises(ValueError, match=f"^megatron_xent: the storage of {named} .*freed"):
        torch.autograd.grad(losses, leaf, upstream, retain_graph=True)
    away.bring_back()
    assert torch.equal(torch.autograd.grad(losses, leaf, upstream)[0], expected[0])


def test_a_weight_whose_data_is_swapped_before_backward():
    given = make_tensors("cpu")
    losses = loss_that_takes("weight", given)
    given["weight"].data = torch.empty(0)
    with pytest.raises(ValueError, match="^megatron_xent: the storage of weight"):
        losses.sum().backward()


def test_logits_may_be_described_while_the_weight_is_away():
    hidden, weight, _, labels = vars(make_problem((6,), 16, 40, torch.float32, "cpu")).values()
    expected, away = mx.linear_cross_entropy(hidden, weight, labels), Offloaded(weight)
    logits = mx.LinearLogits(hidden, weight)
    away.bring_back()
    assert mx.cross_entropy(logits, labels) == expected


@pytest.mark.parametrize("schedule", ["keep", "stream", "recompute"])
@pytest.mark.usefixtures("cheap_streaming")
@pytest.mark.parametrize("field", ["weight", "hidden", "bias", "values"])
def test_a_teacher_may_be_offloaded_unless_backward_needs_it(schedule, field):
    problem = make_problem((512,), 8, 1500, torch.float32, "cpu")
    theirs = {
        "hidden": torch.randn(512, 8),
        "weight": torch.randn(1504, 8),
        "bias": torch.randn(1504),
    }
    budget = 1 << 30 if schedule == "keep" else 2 << 20
    student = mx.LinearLogits(*problem.inputs, memory_budget=budget)
    teacher = mx.LinearLogits(**theirs, vocab_size=1500)
    if field == "values":
        theirs["values"] = torch.randn(512, 1500)
        teacher = mx.DenseLogits(theirs["values"])
    reduction = "none" if schedule == "recompute" else "sum"
    with watching_streams() as streams:
        first, second = (
            mx.distillation_loss(student, teacher, reduction=reduction).loss.sum() for _ in range(2)
        )
    assert bool(streams) == (schedule == "stream")
    expected = torch.autograd.grad(first, problem.inputs)
    Offloaded(theirs[field])
    if schedule != "recompute":
        actual = torch.autograd.grad(second, problem.inputs, retain_graph=True)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match=f"^megatron_xent: the storage of teacher.{field}"):
        second.backward()
