"""LazyLogits in one process, against the same code on real logits in fp64."""

import copy
import dataclasses
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import megatron_xent as mx
from tests.support import reference
from tests.support.lazy_chains import run_chain, score
from tests.support.lazy_losses import LOSSES
from tests.support.reference import (
    assert_gradients,
    assert_values,
    make_problem,
    relative_error,
    uneven,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE, VOCAB = (4, 6), 50
BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
WAY_OUT = r"needs the values of LazyLogits.*\.materialize\(\)"


def problem_in(dtype, shape=SHAPE, vocab=VOCAB, **options):
    return make_problem(shape, 16, vocab, dtype, DEVICE, bias=True, **options)


@pytest.fixture
def problem():
    return problem_in(FP64)


def lazy_of(problem, **options):
    linear = mx.LinearLogits(problem.hidden, problem.weight, bias=problem.bias, **options)
    return mx.LazyLogits(linear)


def losses_of(lazy, labels):
    return mx.cross_entropy(lazy, labels, reduction="none")


def assert_same(actual, expected, problem, exact):
    upstream = uneven(actual)
    torch.autograd.backward([actual, expected], [upstream.to(actual.dtype), upstream.double()])
    assert_values(actual, expected, problem.hidden.dtype)
    assert_gradients(problem.inputs, exact.inputs)


def assert_absorbed(text, problem, **options):
    exact = problem.exact()
    names = {"torch": torch, "F": F, "copy": copy, "t": torch.tensor([2, 0, 3], device=DEVICE)}
    pair = [eval(text, {"x": x, **names}) for x in (lazy_of(problem, **options), exact.logits())]
    assert_same(*score([pair], [text], len(problem.weight)), problem, exact)


def test_they_look_like_the_real_logits():
    problem = problem_in(BF16)
    lazy, real = lazy_of(problem).transpose(0, 1), problem.logits().transpose(0, 1)
    for name in ("shape", "dtype", "device", "requires_grad", "ndim", "is_cuda"):
        assert getattr(lazy, name) == getattr(real, name)
    for name in ("size", "numel", "stride", "is_contiguous", "element_size", "__len__"):
        assert getattr(lazy, name)() == getattr(real, name)()
    assert f"{lazy}".startswith("LazyLogits(shape=(6, 4, 50), dtype=torch.bfloat16")
    assert (lazy.float().dtype, torch.ones(1).type_as(lazy).dtype) == (FP32, BF16)
    with pytest.raises(TypeError, match="must be LinearLogits, got DenseLogits"):
        mx.LazyLogits(mx.DenseLogits(real))


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("vocab", [VOCAB, 6], ids=["wide", "as wide as the sequence is long"])
def test_random_chains(writes, vocab):
    for seed in range(40):
        problem = problem_in(FP64, vocab=vocab, seed=seed)
        exact = problem.exact()
        pairs, log = run_chain(seed + 100 * vocab, lazy_of(problem), exact.logits().clone(), writes)
        ours, expected = score(pairs, log, vocab)
        torch.testing.assert_close(ours, expected, atol=1e-10, rtol=0, msg=str(log))
        if expected.requires_grad:
            assert_same(ours, expected, problem, exact)


@pytest.mark.parametrize(
    "text",
    [
        "x[t]",
        "x[t, t]",
        "x[t[:, None], t]",
        "x[:, t, ...]",
        "x[..., t, :]",
        "x[t[0]]",
        "x[t[1] : t[0]]",
        "x[1, 2]",
        "x[torch.arange(24, device=t.device).view(4, 6) % 5 > 1]",
        "x[..., : x.size(-1)]",
        "x.index_select(-2, t)",
        "torch.index_select(x, dim=0, index=t)",
        "torch.narrow(input=x, dim=1, start=1, length=3)",
        "x.select(1, -1)",
        "x.split([1, 3])[1]",
        "x.chunk(2, dim=1)[1]",
        "x.unbind(1)[2]",
        "list(x)[1]",
        "x.unflatten(1, (2, 3)).movedim(0, 2)",
        "x.swapaxes(0, 1).reshape_as(x)",
        "torch.mul(2, x)",
        "x.mul(other=2).true_divide(3)",
        "F.tanh(x / 3) * 3",
        "x.type(torch.float64).to(x.device, copy=True).type_as(x)",
    ],
)
def test_other_spellings(problem, text):
    assert_absorbed(text, problem)


def test_a_slice_without_tokens(problem):
    loss = mx.cross_entropy(lazy_of(problem)[:, 6:], problem.labels[:, 6:])
    loss.backward()
    assert loss == 0 and not problem.weight.grad.any()


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss(name):
    """The student is capped and padded, and the teacher's product has another shape."""
    options = {"softcap": 9.0, "temperature": 0.8, "vocab_size": 47}
    problem, other = problem_in(BF16, vocab_size=47), problem_in(BF16, (30,), seed=3)
    exact = problem.exact()

    def arrange(student, teacher):
        return student.transpose(0, 1)[1:] * 1.5, teacher[:20].view(5, 4, -1) / 2

    lazy = arrange(lazy_of(problem, **options), lazy_of(other, vocab_size=47))
    real = arrange(exact.logits(**options), other.exact().logits(vocab_size=47))
    labels = problem.labels.T[1:].clone()
    labels[2, 1] = -100
    assert_same(*LOSSES[name](*lazy, *real, labels), problem, exact)
    assert other.weight.grad is None


def test_the_kernels_take_a_view(device):
    problem = make_problem(SHAPE, 32, 300, BF16, device, bias=True)
    exact, labels = problem.exact(), problem.labels.T[1:]
    lazy, real = (
        (x / 4).tanh().transpose(0, 1)[1:] * 4 for x in (lazy_of(problem), exact.logits())
    )
    assert_same(losses_of(lazy, labels), reference.cross_entropy(real, labels), problem, exact)


def test_packed_sequences():
    problem = problem_in(FP32, (1, 24))
    exact, lazy, bounds = problem.exact(), lazy_of(problem), torch.tensor([0, 5, 6, 17, 24])
    parts = [
        losses_of(lazy.narrow(1, start, stop - start), problem.labels[:, start:stop])
        for start, stop in zip(bounds[:-1], bounds[1:], strict=True)
    ]
    expected = reference.cross_entropy(exact.logits(), problem.labels)
    assert_same(torch.cat(parts, 1), expected, problem, exact)


@pytest.mark.parametrize("first", ["number", "each"])
@pytest.mark.parametrize("second", ["number", "0-dim", "each"])
def test_temperatures_follow_their_tokens(problem, first, second):
    def temperature(kind, shape):
        values = 0.5 + uneven(torch.empty(shape, device=DEVICE)).abs().to(BF16)
        return {"number": 0.7, "0-dim": values[0, 0], "each": values}[kind]

    exact, labels = problem.exact(), problem.labels.T[1:].flatten()[3:]
    first, second = temperature(first, (4, 1)), temperature(second, (5, 4))
    lazy = (lazy_of(problem, temperature=first, softcap=8.0) * 2).transpose(0, 1)[1:]
    lazy = (lazy.with_temperature(second) / 3).flatten(0, 1)[3:]
    real = (exact.logits(temperature=first, softcap=8.0) * 2).transpose(0, 1)[1:]
    real = (reference.transform(real, temperature=second) / 3).flatten(0, 1)[3:]
    assert_values(lazy.materialize(), real, FP64)
    assert_same(losses_of(lazy, labels), reference.cross_entropy(real, labels), problem, exact)


def test_a_temperature_that_changes_later_is_the_old_one(problem):
    schedule, exact = torch.tensor(2.0, device=DEVICE), problem.exact()
    both = lazy_of(problem, temperature=schedule), lazy_of(problem).with_temperature(schedule)
    schedule.fill_(5)
    for lazy in both:
        assert_values(lazy.materialize(), exact.logits(temperature=2), FP64)


def test_bad_temperatures(problem):
    lazy, each = lazy_of(problem), torch.ones(SHAPE, device=DEVICE)
    for bad in (0, -1.0, each.T, each.clone().requires_grad_()):
        with pytest.raises(ValueError, match="temperature"):
            lazy.with_temperature(bad)
    with pytest.raises(RuntimeError, match=f"`tanh` {WAY_OUT}"):
        lazy.with_temperature(each).tanh()


def test_materialize(problem):
    exact, options = problem.exact(), {"softcap": 7.0, "temperature": 0.8, "vocab_size": 47}
    values = (lazy_of(problem, **options)[[3, 1, 1], 2:] * 3).materialize()
    real = exact.logits(**options)[[3, 1, 1], 2:] * 3
    assert type(values) is torch.Tensor and values.shape == (3, 4, VOCAB)
    assert not values.softmax(-1)[..., 47:].any()
    assert_values(values[..., :47], real, FP64)
    assert_same(reference.entropy(values), reference.entropy(real), problem, exact)
    assert not problem.weight.grad[47:].any()


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_materialize_gives_the_layers_own_bits_in_the_dtype_asked_for(dtype):
    problem = problem_in(dtype)
    for cast in (lambda x: x, lambda x: x.float() / 3):
        ours, real = cast(lazy_of(problem)).materialize(), cast(problem.logits())
        torch.testing.assert_close(ours, real, atol=0, rtol=0)


def test_materialize_and_a_loss_both_add_into_main_grad():
    problem = problem_in(FP32)
    exact, weight = problem.exact(), problem.weight
    weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight), False
    lazy, real = lazy_of(problem, accumulate_into_main_grad=True), exact.logits()
    reference.entropy(lazy[:2].materialize()).sum().backward()
    assert weight.grad_added_to_main_grad
    losses_of(lazy[2:], problem.labels[2:]).sum().backward()
    expected = reference.entropy(real[:2]) + reference.cross_entropy(real[2:], problem.labels[2:])
    expected.sum().backward()
    assert relative_error(weight.main_grad - 1, exact.weight.grad) < reference.GRADIENT_ERROR[FP32]
    assert not weight.grad.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("when", ["made", "sliced", "scaled", "given a temperature"])
def test_an_old_policy_does_not_train(problem, mode, when):
    exact, lazy, labels = problem.exact(), lazy_of(problem), problem.labels
    with mode():
        old = {
            "made": lambda: lazy_of(problem),
            "sliced": lambda: lazy[:],
            "scaled": lambda: lazy * 1,
            "given a temperature": lambda: lazy.with_temperature(torch.tensor(1.0)),
        }[when]()
    assert not (old.requires_grad or old.materialize().requires_grad)
    ratio = (losses_of(old[1:], labels[1:]) - losses_of(lazy[1:], labels[1:])).exp()
    new = reference.cross_entropy(exact.logits(), labels)[1:]
    assert_same(ratio, (new.detach() - new).exp(), problem, exact)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_metric_leaves_them_trainable(problem, mode):
    exact, lazy = problem.exact(), lazy_of(problem)
    with mode():
        metric = losses_of(lazy, problem.labels)
    expected = reference.cross_entropy(exact.logits(), problem.labels)
    assert not metric.requires_grad
    assert_values(metric, expected, FP64)
    assert_same(losses_of(lazy, problem.labels), expected, problem, exact)


def test_a_teacher_from_inference_mode_serves_a_backward_that_recomputes():
    problem = problem_in(FP32, vocab=900)
    with torch.inference_mode():
        other = problem_in(FP32, vocab=900, seed=3)
        teacher = lazy_of(other).transpose(0, 1)
        real = other.exact().logits().transpose(0, 1)
    exact = problem.exact()
    student = lazy_of(problem, memory_budget=3 * reference.tight_budget(problem)).transpose(0, 1)
    ours = mx.distillation_loss(student, teacher, kind="reverse_kl", reduction="none").loss
    expected = reference.divergence("reverse_kl", exact.logits().transpose(0, 1), real.clone())
    assert_same(ours, expected, problem, exact)


def test_they_keep_the_autocast_that_they_were_made_under():
    problem = problem_in(FP32)
    rounded = dataclasses.replace(problem_in(BF16), bias=problem.bias).exact()
    plain = lazy_of(problem)
    with torch.autocast(DEVICE, BF16):
        cast, real = lazy_of(problem), problem.logits()
        inside, values = losses_of(plain, problem.labels), plain.materialize()
    assert_values(inside, reference.cross_entropy(problem.exact().logits(), problem.labels), FP32)
    assert_values(values, problem.exact().logits(), FP32)
    torch.testing.assert_close(cast.materialize(), real, atol=0, rtol=0)

    ours = losses_of(cast.with_temperature(2.0)[1:], problem.labels[1:])
    expected = reference.cross_entropy(rounded.logits(temperature=2), problem.labels)[1:]
    torch.autograd.backward([ours, expected], [uneven(ours), uneven(ours).double()])
    assert_values(ours, expected, BF16)
    assert_gradients(problem.inputs, rounded.inputs, reference.GRADIENT_ERROR[BF16])


USES = {
    "loss": losses_of,
    "a gathered copy": lambda x, labels: losses_of(x[[1, 0]], labels[:2]),
    "teacher": lambda x, _: mx.distillation_loss(lazy_of(problem_in(FP64)), x),
    "temperature": lambda x, labels: losses_of(x[[1, 0]].with_temperature(2.0), labels[:2]),
    "materialize": lambda x, _: x.materialize(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("operand", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("through", ["detach()", "data"])
def test_an_overwritten_operand_is_an_error(problem, use, operand, through):
    lazy = lazy_of(problem).clone()
    eval(f"problem.{operand}.{through}").mul_(1.01)
    with pytest.raises(RuntimeError, match=f"the {operand} of `.*` has been overwritten"):
        USES[use](lazy, problem.labels).backward()


def test_a_write_reaches_every_alias_and_no_copy(problem):
    lazy, real = lazy_of(problem), problem.exact().logits()
    aliases = [lazy, lazy[1], lazy.detach(), lazy.contiguous(), lazy.double()]
    copies = [lazy.clone(), lazy[[0, 1, 2, 3]], copy.deepcopy(lazy), lazy.float().double()]
    view = lazy.transpose(0, 1)
    view /= 4
    for alias in aliases:
        assert_values(alias.materialize(), real[1] / 4 if alias.dim() == 2 else real / 4, FP64)
    for other in copies:
        assert_values(other.materialize(), real, FP64)


def test_a_write_to_some_tokens_spoils_the_other_views(problem):
    lazy = lazy_of(problem)
    assert_values(lazy[1:].mul_(2).materialize(), problem.exact().logits()[1:] * 2, FP64)
    with pytest.raises(RuntimeError, match="a write to some of the tokens"):
        losses_of(lazy, problem.labels)


def test_a_write_that_autograd_would_not_see_is_refused(problem):
    lazy = lazy_of(problem)
    for hidden_write in (lazy.detach().mul_, lazy.data.mul_, torch.no_grad()(lazy.mul_)):
        with pytest.raises(RuntimeError, match=f"`mul_` {WAY_OUT}"):
            hidden_write(2)


READS = {
    "x.sum()": "sum",
    "x.argmax(-1)": "argmax",
    "F.log_softmax(x, -1)": "log_softmax",
    "F.cross_entropy(x[0], labels[0])": "cross_entropy",
    "x + 1": "add",
    "real + x": "add",
    "-x": "neg",
    "x * -1": "mul",
    "x * 0": "mul",
    "x * float('inf')": "mul",
    "x * float('nan')": "mul",
    "x * torch.tensor(2.0)": "mul",
    "x * x": "mul",
    "torch.mul(x, 2, out=real)": "mul",
    "2 / x": "div",
    "torch.div(2, x)": "div",
    "x.div(2, rounding_mode='floor')": "div",
    "x.tanh().tanh()": "tanh",
    "x > 0": "gt",
    "x[..., :5]": "getitem",
    "x[..., 0]": "getitem",
    "x[..., None]": "getitem",
    "x[..., [5, 4, 3, 2, 1, 0]]": "getitem",
    "x[..., [0, 0], ...]": "getitem",
    "x[real > 0]": "getitem",
    "x[0, labels[0], labels[0]]": "getitem",
    "x.__setitem__(0, 1)": "setitem",
    "real.__setitem__(..., x)": "setitem",
    "real.copy_(x)": "copy_",
    "x.index_select(2, labels[0])": "index_select",
    "x.gather(-1, labels[..., None])": "gather",
    "x.narrow(-1, 0, 3)": "narrow",
    "x.chunk(2, -1)": "chunk",
    "x.transpose(1, 2)": "transpose",
    "x.mT": "mT",
    "x[0].T": "`T`",
    "x.flatten()": "flatten",
    "x.view(-1, 3)": "view",
    "x.view(torch.float32)": "view",
    "x.long()": "long",
    "x.to(torch.int32)": "to",
    "x.to('meta')": "to",
    "torch.cat([real, x])": "cat",
    "x.tolist()": "tolist",
    "x.detach().numpy()": "numpy",
    "x.data_ptr()": "data_ptr",
    "pickle.dumps(x)": "reduce_ex",
    "x.register_hook(print)": "register_hook",
    "x.backward(real)": "backward",
    "torch.autograd.grad(real, x)": "grad",
    "mx.cross_entropy(mx.DenseLogits(x), labels)": "values",
    "mx.distillation_loss(x, mx.Probabilities(x))": "Probabilities.values",
}


@pytest.mark.parametrize("text", READS)
def test_any_other_read_is_refused_by_name(text):
    """The ids are as many as a row's tokens, so no shape gives a wrong dimension away."""
    problem = problem_in(FP64, vocab=6)
    lazy, real = lazy_of(problem), problem.exact().logits().detach()
    names = {"x": lazy, "real": real.clone(), "labels": problem.labels}
    with pytest.raises(RuntimeError, match=WAY_OUT) as caught:
        eval(text, {"torch": torch, "F": F, "mx": mx, "pickle": pickle, **names})
    assert READS[text] in str(caught.value).partition(" needs")[0].removeprefix("megatron_xent")
    assert_values(lazy.materialize(), real, FP64)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.shape = x.shape
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.expand(ctx.shape), None


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x * 2], ids=["identity", "factor"])
@pytest.mark.parametrize("use", USES)
def test_the_result_of_an_autograd_function_is_refused(problem, function, use):
    """A loss would skip its backward."""
    with pytest.raises(RuntimeError, match=f"`Reverse.apply` {WAY_OUT}"):
        USES[use](Reverse.apply(lazy_of(problem), function), problem.labels)


def test_a_gradient_from_an_autograd_function_is_refused(problem):
    """It would never reach the operands."""
    loss = Reverse.apply(lazy_of(problem), lambda x: mx.cross_entropy(x, problem.labels))
    with pytest.raises(RuntimeError, match=f"backward of an autograd function` {WAY_OUT}"):
        loss.backward()


def test_checkpointing_around_a_loss(problem):
    exact, labels = problem.exact(), problem.labels[:, 1:]
    ours = checkpoint(lambda x: losses_of(x[:, 1:], labels), lazy_of(problem), use_reentrant=False)
    assert_same(ours, reference.cross_entropy(exact.logits()[:, 1:], labels), problem, exact)


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_torch_compile_around_a_loss(made):
    """The second call shows that the graph has kept nothing of the first one's logits."""

    @torch.compile(backend="aot_eager")
    def compiled(given, labels):
        lazy = lazy_of(given) if made == "inside" else given
        return 2 * losses_of((lazy.float() / 2)[:, :-1], labels[:, 1:])

    torch.compiler.reset()
    for seed in range(2):
        problem = problem_in(FP32, seed=seed)
        exact, labels = problem.exact(), problem.labels
        ours = compiled(problem if made == "inside" else lazy_of(problem), labels)
        expected = 2 * reference.cross_entropy(exact.logits()[:, :-1] / 2, labels[:, 1:])
        assert_same(ours, expected, problem, exact)


@pytest.mark.parametrize("read", [lambda x: x.softmax(-1), lambda x: x + 1])
def test_a_compiled_read_is_refused(problem, read):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=WAY_OUT):
        torch.compile(read, backend="aot_eager")(lazy_of(problem))


@pytest.mark.usefixtures("no_cycle_collector")
def test_they_free_their_operands():
    problem = problem_in(FP32)
    lazy, hidden = lazy_of(problem)[1:].with_temperature(2.0), weakref.ref(problem.hidden)
    mx.cross_entropy(lazy, problem.labels[1:]).backward()
    del problem, lazy
    assert hidden() is None
