"""The functional API under torch.compile gives the eager bits, in one graph for any N."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import megatron_xent as mx
from megatron_xent._losses import operator
from megatron_xent._terms.softmax import SoftmaxTerm
from tests.support.reference import make_lists, make_problem, uneven

VOCAB = 300


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def device():
    """The operator is the same for both back ends, and the interpreter is slow."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mean_loss(hidden, weight, bias, labels, extra):
    options = {"softcap": 20.0, "vocab_size": VOCAB, "z_loss": 1e-3, "label_smoothing": 0.1}
    mask = extra["weights"]
    return [mx.linear_cross_entropy(hidden, weight, labels, bias=bias, loss_mask=mask, **options)]


def dense_losses(hidden, weight, bias, labels, extra):
    logits = mx.DenseLogits(torch.nn.functional.linear(hidden, weight), temperature=0.7)
    return [mx.cross_entropy(logits, labels, reduction="none")]


def all_stats(hidden, weight, bias, labels, extra):
    logits = mx.LinearLogits(hidden, weight, temperature=extra["weights"])
    stats = mx.token_stats(logits, labels, entropy=True, argmax=True, support=extra["mask"])
    return [stats.log_prob, stats.logsumexp, stats.entropy, stats.argmax]


def listed_stats(hidden, weight, bias, labels, extra):
    stats = mx.token_stats(mx.LinearLogits(hidden, weight), labels, support=extra["lists"])
    return [stats.log_prob, stats.logsumexp, stats.entropy, stats.argmax]


def likeliest_and_listed(hidden, weight, bias, labels, extra):
    logits, ids = mx.LinearLogits(hidden, weight, bias=bias), extra["top"].indices
    stats = mx.token_stats(logits, None, loss_mask=labels >= 0, log_probs_at=ids, top_k=3)
    return [stats.log_prob, stats.log_probs_at, stats.top_k.ids, stats.top_k.log_probs]


def from_its_own_top_k(hidden, weight, bias, labels, extra):
    teacher = mx.token_stats(mx.DenseLogits(hidden @ weight.T), None, top_k=5).top_k
    lists = mx.Support(extra["lists"].ids, extra["lists"].offsets, include_label=True)
    student = mx.LinearLogits(hidden, weight, temperature=2.0)
    stats = mx.token_stats(student, labels, support=lists, log_probs_at=teacher.ids)
    return [stats.log_prob, stats.logsumexp, stats.log_probs_at]


def from_a_linear_teacher(hidden, weight, bias, labels, extra):
    teacher = mx.LinearLogits(hidden.flip(0), weight, bias=bias)
    student = mx.LinearLogits(hidden, weight)
    result = mx.distillation_loss(student, teacher, kind="jsd", labels=labels, label_weight=0.2)
    return [result.loss, result.divergence, result.label_loss]


def from_top_k(hidden, weight, bias, labels, extra):
    teacher = mx.TopK(extra["top"].indices, extra["top"].values)
    result = mx.distillation_loss(mx.LinearLogits(hidden, weight), teacher, reduction="none")
    return [result.loss, result.divergence, result.label_loss]


def total_variation(hidden, weight, bias, labels, extra):
    teacher = mx.Probabilities(extra["mask"].float())
    student = mx.LinearLogits(hidden, weight)
    return [mx.distillation_loss(student, teacher, kind="total_variation").loss]


CALLS = [mean_loss, dense_losses, all_stats, listed_stats, from_a_linear_teacher, from_top_k]
CALLS += [likeliest_and_listed, from_its_own_top_k, total_variation]


def inputs_for(tokens, device, dtype=torch.bfloat16):
    problem = make_problem((tokens,), 24, VOCAB, dtype, device, seed=tokens, bias=True)
    labels = problem.labels
    lists, mask = make_lists(labels, [5] * tokens, VOCAB)
    top = problem.logits().detach().float().flip(0).log_softmax(-1).topk(4)
    labels[3::4] = -100
    extra = {"weights": uneven(labels).abs() + 0.5, "lists": lists, "mask": mask, "top": top}
    return *problem.inputs, labels, extra


def results_and_gradients(function, inputs):
    results = function(*inputs)
    trained = [x for x in results if x is not None and x.requires_grad]
    upstream = [uneven(x, seed) for seed, x in enumerate(trained)]
    gradients = torch.autograd.grad(trained, inputs[:3], upstream, allow_unused=True)
    return results, len(trained), gradients


def assert_same_bits(compiled, function, inputs):
    actual, expected = (results_and_gradients(f, inputs) for f in (compiled, function))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("function", CALLS)
def test_one_graph_serves_any_token_count(device, function):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_bits(compiled, function, inputs_for(11, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled, function, inputs_for(6, device))


@pytest.fixture
def forward_passes(monkeypatch):
    passes, forward = [], SoftmaxTerm.forward
    monkeypatch.setattr(SoftmaxTerm, "forward", lambda *args: passes.append(1) or forward(*args))
    return passes


def test_inductor_runs_forward_once_between_other_work(device, forward_passes):
    def step(hidden, weight, bias, labels, extra):
        stats = mx.token_stats(mx.LinearLogits(hidden * 2, weight), labels, entropy=True)
        return [stats.log_prob * 4, stats.entropy.detach()]

    # On a CPU, probing for vector instructions would take most of a minute.
    compiled = torch.compile(step, fullgraph=True, options={"cpp.vec_isa_ok": False})
    for tokens in (11, 6, 17):
        inputs = inputs_for(tokens, device)
        forward_passes.clear()
        assert_same_bits(compiled, step, inputs)
        assert len(forward_passes) == 2


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_autocast_inside_the_graph(device):
    def step(hidden, weight, bias, labels, extra):
        with torch.autocast(device.type, torch.bfloat16):
            return mean_loss(hidden, weight, bias, labels, extra)

    assert_same_bits(compiled(step), step, inputs_for(11, device, torch.float32))


def test_activation_checkpointing_inside_the_graph(device):
    def step(*inputs):
        return checkpoint(mean_loss, *inputs, use_reentrant=False)

    assert_same_bits(compiled(step), mean_loss, inputs_for(11, device))


@pytest.mark.parametrize("function", [mean_loss, dense_losses, from_top_k])
def test_compiled_autograd_after_an_eager_forward(device, function):
    inputs = inputs_for(12, device)
    (expected,) = torch.autograd.grad(function(*inputs)[0].sum(), inputs[0])
    loss = function(*inputs)[0].sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    torch.testing.assert_close(inputs[0].grad, expected, atol=0, rtol=0)


def test_a_second_backward(device):
    inputs = inputs_for(11, device)
    gradients = []
    for function in (compiled(mean_loss), mean_loss):
        (loss,) = function(*inputs)
        torch.autograd.grad(loss, inputs[:3], retain_graph=True)
        gradients.append(torch.autograd.grad(3 * loss, inputs[:3]))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_nothing_outlives_a_loss_that_gets_no_backward(device, mode):
    inputs = inputs_for(11, device)
    with mode():
        (loss,) = compiled(mean_loss)(*inputs)
        assert loss == mean_loss(*inputs)[0]
    assert len(operator._graphs) == loss.requires_grad
    del loss
    gc.collect()
    assert not operator._graphs


def test_an_input_that_the_compiler_has_moved_is_read_from_its_new_place(device):
    inputs = inputs_for(11, device)
    expected = torch.autograd.grad(mean_loss(*inputs), inputs[:3])
    hidden = inputs[0].clone()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        (loss,) = compiled(mean_loss)(hidden, *inputs[1:])
    hidden.data.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs[:3]), expected, atol=0, rtol=0)


def test_a_bad_label_is_named(device):
    inputs = inputs_for(11, device)
    inputs[3][2] = VOCAB
    with pytest.raises(ValueError, match=r"labels must be in \[0, 300\).* got 300"):
        compiled(mean_loss)(*inputs)[0].backward()


def test_main_grad_is_added_outside_the_graph(device):
    def step(hidden, weight, labels):
        return mx.linear_cross_entropy(hidden * 2, weight, labels, accumulate_into_main_grad=True)

    hidden, weight, _, labels, _ = inputs_for(11, device)
    sums = []
    for function in (torch.compile(step, backend="aot_eager"), step):
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
        function(hidden, weight, labels).backward()
        sums.append(weight.main_grad)
    assert torch.equal(*sums) and (sums[0] != 1).any()
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="accumulate_into_main_grad"):
        compiled(step)(hidden, weight, labels)


@pytest.mark.parametrize("function", [mean_loss, all_stats, from_a_linear_teacher])
def test_opcheck(device, function):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is torch.ops.megatron_xent.forward.default:
                calls.append(args)
            return super().call_function(target, args, kwargs)

    inputs = inputs_for(11, device, torch.float32)
    torch.compile(function, backend=lambda graph, _: Recorder(graph).run, fullgraph=True)(*inputs)
    ((call, tensors, numbers, autocast, *rest),) = calls
    tensors = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    arguments = call, tensors, list(numbers), autocast
    torch.library.opcheck(operator.forward, (*arguments, *rest))

    with torch.no_grad():
        first, *others, ticket = operator.forward(*arguments, *rest)
    arguments = call, [x.detach() for x in tensors], list(numbers), autocast
    upstream = [uneven(first), *(None for _ in others)]
    torch.library.opcheck(operator.backward, (*arguments, [0, 1], ticket, upstream))


def test_each_loss_has_its_own_limit_of_recompilations(device):
    hidden, weight, _, labels, _ = inputs_for(11, device)
    logits = mx.LinearLogits(hidden, weight)
    with torch._dynamo.config.patch(recompile_limit=1):
        losses = compiled(mx.cross_entropy)(logits, labels, reduction="none")
        torch.testing.assert_close(compiled(mx.token_stats)(logits, labels).log_prob, -losses)


def test_an_argument_given_twice_is_refused(device):
    hidden, weight, _, labels, _ = inputs_for(11, device)

    def loss(hidden):
        return mx.cross_entropy(mx.LinearLogits(hidden, weight), labels, labels=labels.flip(0))

    with pytest.raises(Exception, match="multiple values for argument"):
        torch.compile(loss, backend="aot_eager")(hidden)
