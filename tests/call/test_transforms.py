"""Under each of torch's transforms and tracers, a call is right or says that it can't be."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import megatron_xent as mx
from tests.support.every_argument import NAMES, loss_that_takes, make_tensors, outcome
from tests.support.reference import make_problem

ONE_OF_EACH_CALL = ["weight", "values", "support", "Support.ids", "TopK.ids", "teacher.weight"]


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def layouts(tensors):
    return [(x.shape, x.dtype) for x in tensors]


@pytest.mark.parametrize("name", ONE_OF_EACH_CALL)
@pytest.mark.parametrize("kind", ["meta", "fake", "fake, outside its mode", "real, in fake mode"])
def test_tensors_without_values_give_results_of_the_right_shape(device, kind, name):
    real, mode = make_tensors(device), FakeTensorMode(allow_non_fake_inputs="real" in kind)
    if kind == "meta":
        given = {k: x.detach().to("meta").requires_grad_(x.requires_grad) for k, x in real.items()}
    else:
        given = real if "real" in kind else {k: mode.from_tensor(x) for k, x in real.items()}
    leaf = "values" if name == "values" else "weight"
    with torch.enable_grad() if kind in ("meta", "fake, outside its mode") else mode:
        losses = loss_that_takes(name, given)
        results = losses, *torch.autograd.grad(losses, given[leaf], torch.ones_like(losses))
    assert layouts(results) == layouts([loss_that_takes(name, real), real[leaf]])
    assert losses.untyped_storage().device.type == "meta"


def test_one_fake_tensor_among_real_ones(device):
    given, mode = make_tensors(device), FakeTensorMode()
    for name in NAMES:
        with pytest.raises(TypeError, match="^megatron_xent: .*([fF]ake)"):
            loss_that_takes(name, given | {name: mode.from_tensor(given[name])})


def test_a_meta_temperature_beside_real_logits(device):
    given = make_tensors(device) | {"temperature": torch.ones((), device="meta")}
    with pytest.raises(TypeError, match="^megatron_xent: temperature is on device meta"):
        loss_that_takes("temperature", given)


def test_main_grad_needs_values():
    hidden, weight = (torch.ones(n, 8, device="meta", requires_grad=True) for n in (3, 40))
    weight.main_grad, labels = torch.zeros_like(weight), torch.ones(3, device="meta").long()
    with pytest.raises(ValueError, match="^megatron_xent: accumulate_into_main_grad=True .* needs"):
        mx.linear_cross_entropy(hidden, weight, labels, accumulate_into_main_grad=True)


TRANSFORMS = {
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, x])),
    "grad": lambda f, x: torch.func.grad(f)(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "trace": lambda f, x: torch.jit.trace(f, x),
    "compiled grad": lambda f, x: torch.compile(torch.func.grad(f), backend="aot_eager")(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.slow_if("compiled", "jvp")
def test_transforms_that_would_miss_the_kernels(device, transform):
    if transform == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has none")
    given = {name: x.detach() for name, x in make_tensors(device).items()}
    for name in ("weight", "values", "temperature", "teacher.hidden"):
        torch.compiler.reset()

        def loss(tensor, name=name):
            return loss_that_takes(name, given | {name: tensor}).sum()

        with pytest.raises(RuntimeError, match=r"^megatron_xent: torch\.(func|jit)"):
            TRANSFORMS[transform](loss, given[name])


def test_forward_mode(device):
    given = make_tensors(device)
    with forward_ad.dual_level():
        for name in (name for name in NAMES if given[name].is_floating_point()):
            dual = forward_ad.make_dual(given[name], torch.ones_like(given[name]))
            with pytest.raises(TypeError, match=r"^megatron_xent: \S+ has a tangent"):
                loss_that_takes(name, given | {name: dual})
        without_tangents = outcome("weight", given)
    torch.testing.assert_close(without_tangents, outcome("weight", given), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["weight", "values", "teacher.weight"])
def test_batched_gradients(device, name):
    given = make_tensors(device)
    losses, leaf = loss_that_takes(name, given), given["values" if name == "values" else "weight"]
    rows = torch.eye(len(losses), device=device)
    with pytest.raises(TypeError, match="^megatron_xent: the upstream gradient is batched"):
        torch.autograd.grad(losses, leaf, rows, is_grads_batched=True, retain_graph=True)
    with pytest.raises(TypeError, match="^megatron_xent: the upstream gradient is batched"):
        torch.func.vmap(lambda row: torch.autograd.grad(losses, leaf, row))(rows)


@pytest.mark.slow
def test_a_compiled_call_drops_no_tangent_and_takes_no_batch(device):
    (hidden, weight, labels), _ = two_batches(device)
    torch.compiler.reset()
    compiled = torch.compile(Loss(), backend="aot_eager")
    losses, rows = compiled(hidden, weight, labels), torch.eye(len(labels), device=device)
    with pytest.raises(TypeError, match="^megatron_xent: the upstream gradient is batched"):
        torch.autograd.grad(losses, weight, rows, is_grads_batched=True)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="hidden has a tangent"):
        compiled(forward_ad.make_dual(hidden, torch.ones_like(hidden)), weight, labels)


class Loss(torch.nn.Module):
    def forward(self, hidden, weight, labels):
        return mx.linear_cross_entropy(hidden, weight, labels, reduction="none")


def two_batches(device):
    """The second has other values, and ignored tokens, which a recorded schedule would miss."""
    problems = [make_problem((6,), 16, 40, torch.float32, device, seed=seed) for seed in (0, 1)]
    problems[1].labels[2:4] = -100
    return [(*it.inputs, it.labels) for it in problems]


def step(loss, hidden, weight, labels):
    losses = loss(hidden, weight, labels)
    return losses, *torch.autograd.grad(losses, [hidden, weight], losses.detach().cos())


@pytest.mark.parametrize(
    "options",
    [{}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}],
    ids=["real", "fake", "symbolic", "pre_dispatch"],
)
@pytest.mark.slow_if("symbolic", "fake")
def test_make_fx(device, options):
    first, second = two_batches(device)
    if "pre_dispatch" in options:  # which records no backward
        actual = step(make_fx(Loss(), **options)(*first), *second)
    else:
        actual = make_fx(lambda *inputs: step(Loss(), *inputs), **options)(*first)(*second)
    torch.testing.assert_close(actual, step(Loss(), *second), atol=0, rtol=0)


@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
@pytest.mark.parametrize("trained", [(), (0,)], ids=["frozen", "hidden"])
@pytest.mark.slow_if("strict")
def test_export_trains_whatever_it_was_recorded_with(device, strict, trained):
    first, second = two_batches(device)
    examples = tuple(x.detach().requires_grad_(i in trained) for i, x in enumerate(first))
    exported = torch.export.export(Loss(), examples, strict=strict).module()
    torch.testing.assert_close(step(exported, *second), step(Loss(), *second), atol=0, rtol=0)
