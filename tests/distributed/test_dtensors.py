"""A DTensor is refused, and following the error's advice gives the unsharded layer's results."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import megatron_xent as mx
from tests.support import reference
from tests.support.reference import GRADIENT_ERROR, assert_values, make_problem, uneven

DTYPE = torch.float32


@pytest.fixture
def mesh(device):
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def whole_problem(mesh, device):
    """With the exact losses, whose uneven sum has left its gradients in the exact problem."""
    problem = make_problem((6 * mesh.size(),), 12, 20 * mesh.size(), DTYPE, device)
    exact = problem.exact()
    losses = reference.cross_entropy(exact.logits(), problem.labels)
    losses.backward(uneven(losses).double())
    return problem, exact, losses.detach()


def assert_gradient(actual, expected):
    assert reference.relative_error(actual, expected) <= GRADIENT_ERROR[DTYPE]


class Head(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight.detach().clone())

    def forward(self, hidden, labels):
        return mx.linear_cross_entropy(hidden, self.weight, labels, reduction="none").clone()


@pytest.mark.parametrize("reshards", [False, True])
def test_fsdp(mesh, device, reshards):
    problem, exact, expected = whole_problem(mesh, device)
    head = fully_shard(Head(problem.weight), mesh=mesh, reshard_after_forward=reshards)
    own = slice(6 * mesh.get_local_rank(), 6 * (mesh.get_local_rank() + 1))
    hidden, labels = problem.hidden[own], problem.labels[own]
    advice = "^megatron_xent: weight is a DTensor: under FSDP, compute the loss inside the forward"
    with pytest.raises(TypeError, match=advice):
        mx.linear_cross_entropy(hidden, head.weight, labels)

    losses = head(hidden, labels)
    losses.backward(uneven(expected)[own])
    assert_values(losses, expected[own], DTYPE)
    assert_gradient(problem.hidden.grad[own], exact.hidden.grad[own])
    assert_gradient(head.weight.grad.full_tensor(), exact.weight.grad / mesh.size())


def test_a_gathered_weight_that_fsdp_has_freed_again(mesh, device):
    problem, _, _ = whole_problem(mesh, device)
    head = Head(problem.weight)
    head.forward = lambda hidden: mx.LinearLogits(hidden, head.weight)
    logits = fully_shard(head, mesh=mesh, reshard_after_forward=True)(problem.hidden)
    with pytest.raises(ValueError, match="^megatron_xent: the storage of weight has been freed"):
        mx.cross_entropy(logits, problem.labels)


@pytest.mark.parametrize(
    ("name", "placement", "advice", "method", "options"),
    [
        (
            "weight",
            Shard(0),
            "if tensor parallelism splits it, pass weight.to_local",
            "to_local",
            {},
        ),
        ("weight", Shard(1), "same tokens, pass weight.full_tensor", "full_tensor", None),
        ("hidden", Shard(1), "pass hidden.full_tensor", "full_tensor", None),
        ("hidden", Replicate(), "pass hidden.to_local", "to_local", None),
        (
            "hidden",
            Shard(0),
            "with sequence_parallel=True",
            "to_local",
            {"sequence_parallel": True},
        ),
    ],
)
def test_tensor_parallelism(mesh, device, name, placement, advice, method, options):
    problem, exact, expected = whole_problem(mesh, device)
    leaf = distribute_tensor(getattr(problem, name).detach(), mesh, [placement]).requires_grad_()
    given = {"hidden": problem.hidden, "weight": problem.weight, name: leaf}
    with pytest.raises(TypeError, match=f"^megatron_xent: {name} is a DTensor: .*{advice}"):
        mx.LinearLogits(**given)

    given[name] = getattr(leaf, method)()
    if options is not None:
        given |= {"group": mesh.get_group(), **options}
    if options:
        given["weight"] = problem.weight.chunk(mesh.size())[mesh.get_local_rank()]
    losses = mx.cross_entropy(mx.LinearLogits(**given), problem.labels, reduction="none")
    losses.backward(uneven(losses))
    assert_values(losses, expected, DTYPE)
    assert_gradient(leaf.grad.full_tensor(), getattr(exact, name).grad)


@pytest.mark.parametrize(
    ("placement", "advice"),
    [(Shard(1), "split by vocabulary"), (Partial(), "pass values.full_tensor")],
)
def test_dense_logits(mesh, device, placement, advice):
    values = DTensor.from_local(torch.ones(3, 8, device=device), mesh, [placement])
    with pytest.raises(TypeError, match=f"^megatron_xent: values is a DTensor: .*{advice}"):
        mx.DenseLogits(values)


def test_the_result_of_a_collective_that_is_under_way(mesh, device):
    problem, _, expected = whole_problem(mesh, device)
    hidden, labels = (
        collectives.all_gather_tensor(x.detach().chunk(mesh.size())[mesh.get_local_rank()], 0, mesh)
        for x in (problem.hidden, problem.labels)
    )
    assert isinstance(hidden, collectives.AsyncCollectiveTensor)
    losses = mx.linear_cross_entropy(hidden, problem.weight, labels, reduction="none")
    assert_values(losses, expected, DTYPE)
