"""One call of the sampled backward on one rank: what it draws, keeps and repeats."""

from itertools import product

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import megatron_xent as mx
from megatron_xent._inputs.stamp import stamped
from tests.support import reference
from tests.support.draws import LOSSES, Draws
from tests.support.reference import GRADIENT_ERROR, make_problem, relative_error, uneven

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FASTEST = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAMPLES = 32


def slow_to_interpret(test):
    return test if torch.cuda.is_available() else pytest.mark.slow_if("triton")(test)


def logits_of(problem, **options):
    options = {"backward_samples": SAMPLES, "bias": problem.bias} | options
    return mx.LinearLogits(problem.hidden, problem.weight, **options)


def losses_of(problem, **options):
    return mx.cross_entropy(logits_of(problem, **options), problem.labels, reduction="none")


def with_entropy(problem, **options):
    stats = mx.token_stats(logits_of(problem, **options), problem.labels, entropy=True)
    return stats.log_prob + 0.3 * stats.entropy


def smoothed(problem, **options):
    logits = logits_of(problem, **options)
    return mx.cross_entropy(logits, problem.labels, label_smoothing=0.1, reduction="none")


def distilled(problem, **options):
    teacher = mx.LinearLogits(problem.hidden.detach(), problem.weight.detach().flip(0))
    return mx.distillation_loss(logits_of(problem, **options), teacher, reduction="none").loss


def from_top_k(problem, **options):
    ids = (problem.labels[..., None] + torch.arange(3).to(problem.labels)) % len(problem.weight)
    teacher = mx.TopK(ids, torch.full_like(ids, -2.0, dtype=FP32))
    return mx.distillation_loss(logits_of(problem, **options), teacher, reduction="none").loss


each_way_to_draw = pytest.mark.parametrize("loss", [losses_of, with_entropy, distilled, from_top_k])


def gradients_of(problem, loss=losses_of, upstream=None, **options):
    upstream = uneven(problem.labels) if upstream is None else upstream
    trained = [x for x in problem.inputs if x.requires_grad]
    return torch.autograd.grad(loss(problem, **options), trained, upstream)


def assert_same(ours, theirs):
    assert all(torch.equal(*pair) for pair in zip(ours, theirs, strict=True))


def with_visible_entries(tokens, vocab, dtype, device):
    """Its hidden states are one-hot, so the weight holds the logits, and dW is G."""
    problem = make_problem((tokens,), 16, vocab, dtype, device)
    with torch.no_grad():
        problem.weight[:, :tokens] = problem.logits().T
        problem.hidden.copy_(torch.eye(tokens, 16))
    return problem


@pytest.mark.parametrize(
    ("samples", "vocab", "dtype"),
    [(16, 700, BF16), (17, 333, FP16), (100, 1100, BF16), (128, 37, FP32)],
)
@pytest.mark.slow_if("triton-100", "triton-128")
def test_heavy_entries_are_exact_and_light_ones_are_one_step_or_nothing(
    device, samples, vocab, dtype
):
    problem, error = with_visible_entries(6, vocab, dtype, device), 3 * GRADIENT_ERROR[dtype]
    upstream = 1024 * uneven(problem.labels)  # fp16 needs a loss scale
    hidden_grad, weight_grad = gradients_of(problem, upstream=upstream, backward_samples=samples)
    entries = weight_grad[:, :6].T.double()
    assert relative_error(hidden_grad, entries @ problem.weight.double()) < error
    entries = entries / upstream[:, None]
    assert (entries.count_nonzero(1) <= samples + 1).all()

    labels = problem.labels[:, None]
    exact = problem.exact().logits().softmax(1).scatter(1, labels, 0)
    mass, drawn = exact.sum(1, keepdim=True), entries.scatter(1, labels, 0)
    step = mass / samples
    is_heavy = exact > step * (1 + error)
    is_wanted = is_heavy | (drawn != 0)
    assert is_heavy.any() and (is_wanted & (exact < step / 2)).any()
    torch.testing.assert_close(drawn, exact.maximum(step) * is_wanted, rtol=error, atol=0)
    assert (entries.sum(1, keepdim=True).abs() <= error * mass).all()


each_draw_in_forward = pytest.mark.parametrize("loss", [losses_of, with_entropy, from_top_k])


@each_draw_in_forward
def test_one_token_reaches_few_rows_of_dw(loss):
    problem = make_problem((1,), 16, 3000, BF16, FASTEST)
    rows = gradients_of(problem, loss, temperature=3.0)[1].any(1).sum()
    assert SAMPLES // 2 < rows <= SAMPLES + 1 + 3 * (loss is from_top_k)


@slow_to_interpret
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("is_tight", [False, True])
def test_a_dense_teachers_dw_is_the_exact_one_and_its_dx_is_sampled(device, dtype, is_tight):
    problem = make_problem((200,), 32, 1003, dtype, device, bias=True)
    options = {"memory_budget": reference.tight_budget(problem)} if is_tight else {}
    ours = gradients_of(problem, distilled, backward_samples=128, **options)
    exact = gradients_of(problem, distilled, backward_samples=None, **options)
    assert_same(ours[1:], exact[1:])
    assert relative_error(ours[0], exact[0].double()) > 2 * GRADIENT_ERROR[dtype]
    # Noise averages out along the exact dX, but a slab that was left out would not.
    sampled, whole = ours[0].double().flatten(), exact[0].double().flatten()
    assert (sampled @ whole / whole.square().sum()).item() == pytest.approx(1, abs=0.03)


def test_the_plan_says_that_a_dense_teachers_dw_is_exact():
    problem, said = make_problem((4,), 16, 300, BF16, "cpu"), []
    teacher = mx.LinearLogits(problem.hidden.detach(), problem.weight.detach().flip(0))
    mx.distillation_loss(stamped(logits_of(problem), said.append), teacher)
    assert "; sampled dX (32 samples a token), exact dW, since a dense teacher" in said[0]


def test_listed_ids_are_exact_however_unlikely():
    problem = with_visible_entries(6, 700, BF16, FASTEST)
    exact = problem.exact()
    ids, upstream = exact.logits().topk(5, largest=False).indices, uneven(torch.empty(6, 5))
    mx.token_stats(logits_of(problem), log_probs_at=ids).log_probs_at.backward(upstream.to(FASTEST))
    entries = problem.weight.grad[:, :6].T.gather(1, ids)
    assert relative_error(entries.cpu(), upstream.double()) < GRADIENT_ERROR[BF16]


@slow_to_interpret
def test_equal_rows_under_a_zero_head_draw_other_ids(device):
    problem = with_visible_entries(16, 1024, BF16, device)
    problem.weight.data.zero_()
    problem.labels[:] = 0
    hidden_grad, weight_grad = gradients_of(problem)
    assert not hidden_grad.any()
    # Each draws one of 32 combs of ids.
    assert len((weight_grad != 0).T.unique(dim=0)) >= 7


@slow_to_interpret
@pytest.mark.parametrize("loss", [losses_of, with_entropy, smoothed, distilled, from_top_k])
def test_a_part_common_to_the_weights_rows_does_not_reach_dx(device, loss):
    problem = make_problem((12,), 32, 700, BF16, device)
    with torch.no_grad():
        problem.weight[:, :8], problem.hidden[:, :8] = 1000, 0
    common, others = gradients_of(problem, loss)[0].double().split([8, 24], 1)
    assert common.norm() < GRADIENT_ERROR[BF16] * others.norm()


@slow_to_interpret
@pytest.mark.parametrize("name", LOSSES)
def test_forward_keeps_its_bits(device, name):
    loss, options = LOSSES[name]
    draws = Draws(device, BF16, repeats=1, width=600, **options)
    problem = draws.whole
    problem.hidden.requires_grad_()
    options = draws.options | {"bias": problem.bias}
    sampled, exact = (
        loss(draws, logits_of(problem, **options | {"backward_samples": it})) for it in (16, None)
    )
    assert sampled.requires_grad and torch.equal(sampled, exact)


@slow_to_interpret
@each_way_to_draw
def test_it_repeats_without_random_state_also_through_a_retained_or_offloaded_graph(device, loss):
    sizes = ((3000,), 256, 9000) if device.type == "cuda" else ((8,), 32, 300)
    problem = make_problem(*sizes, BF16, device, bias=True)
    upstream, generator = uneven(problem.labels), torch if device.type == "cpu" else torch.cuda
    before = generator.get_rng_state()
    first = gradients_of(problem, loss)
    assert torch.equal(generator.get_rng_state(), before)
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        torch.manual_seed(123)
        with torch.autograd.graph.save_on_cpu():
            losses = loss(problem)
        for _ in range(2):
            again = torch.autograd.grad(losses, problem.inputs, upstream, retain_graph=True)
            assert_same(again, first)


@slow_to_interpret
@each_way_to_draw
def test_a_second_backward_takes_another_upstream_gradient(device, loss):
    problem = make_problem((8,), 32, 300, BF16, device, bias=True)
    losses, other = loss(problem), uneven(problem.labels, seed=5)
    torch.autograd.grad(losses, problem.inputs, uneven(problem.labels), retain_graph=True)
    second = torch.autograd.grad(losses, problem.inputs, other)
    assert_same(second, gradients_of(problem, loss, other))


@slow_to_interpret
@each_draw_in_forward
def test_a_tokens_dx_depends_on_neither_batch_nor_budget(device, loss):
    problem = make_problem((300,), 32, 1000, BF16, device)
    upstream = uneven(problem.labels)
    whole, weight_grad = gradients_of(problem, loss, upstream)
    for rows in (torch.tensor([270, 2, 17], device=device), slice(5, 6)):
        part = reference.Problem(problem.hidden[rows], problem.weight, None, problem.labels[rows])
        assert torch.equal(gradients_of(part, loss, upstream[rows])[0], whole[rows])
    chunked = gradients_of(problem, loss, upstream, memory_budget=reference.tight_budget(problem))
    assert torch.equal(chunked[0], whole)
    assert relative_error(chunked[1], weight_grad.double()) < GRADIENT_ERROR[BF16]


@pytest.mark.parametrize("ignored", [1, 30], ids=["left in the GEMM", "left out"])
@slow_to_interpret
def test_ignored_tokens_add_nothing_even_if_they_are_nan(device, ignored):
    problem = make_problem((40,), 32, 300, BF16, device, bias=True)
    upstream = uneven(problem.labels)
    rest = reference.Problem(
        problem.hidden[ignored:], problem.weight, problem.bias, problem.labels[ignored:]
    )
    expected = gradients_of(rest, smoothed, upstream[ignored:])
    problem.labels[:ignored], problem.hidden.data[:ignored] = -100, torch.nan
    hidden_grad, *others = gradients_of(problem, smoothed, upstream)
    assert not hidden_grad[:ignored].any() and torch.equal(hidden_grad[ignored:], expected[0])
    for ours, theirs in zip(others, expected[1:], strict=True):
        assert relative_error(ours, theirs.double()) < GRADIENT_ERROR[BF16]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", ["hidden", "weight", "bias", "upstream"])
@each_way_to_draw
@slow_to_interpret
def test_an_overflow_reaches_every_gradient(device, loss, place, bad):
    problem = make_problem((4,), 32, 500, BF16, device, bias=True)
    problem.hidden.data[:, 7] = 1  # so that an infinite weight makes no logit of -inf
    upstream = uneven(problem.labels)
    spoiled = {"hidden": problem.hidden[2, 7:8], "weight": problem.weight[301, 7:8]}
    spoiled |= {"bias": problem.bias[301:302], "upstream": upstream[2:3]}
    spoiled[place].detach().fill_(bad)
    hidden_grad, *others = gradients_of(problem, loss, upstream)
    is_one_token = place in ("hidden", "upstream")
    assert hidden_grad.isfinite().all(1).tolist() == [is_one_token and i != 2 for i in range(4)]
    assert not any(it.isfinite().all() for it in others)


@slow_to_interpret
@pytest.mark.parametrize(
    ("loss", "dtype", "factor"),
    [
        *product([losses_of, with_entropy, distilled], [BF16], [2.0**-70, 2.0**70]),
        *product([losses_of, with_entropy], [FP16], [2.0**-4]),
    ],
)
def test_the_size_of_the_upstream_gradient_does_not_matter(device, loss, dtype, factor):
    """But for a dense teacher in fp16, whose G holds the loss scale, and so seeds other draws."""
    problem = make_problem((8,), 32, 500, dtype, device)
    upstream = 256 * uneven(problem.labels)
    plain, scaled = (gradients_of(problem, loss, it * upstream) for it in (1, factor))
    for ours, theirs in zip(scaled, plain, strict=True):
        assert relative_error(ours.double() / factor, theirs.double()) < GRADIENT_ERROR[dtype]


@slow_to_interpret
def test_fp16_takes_a_loss_scale_that_fp16_cannot_hold(device):
    """Confident tokens, whose entries would underflow without the scale."""
    problem = with_visible_entries(6, 500, FP16, device)
    with torch.no_grad():
        problem.weight[problem.labels, range(6)] = problem.logits().logsumexp(1).half() + 12
    upstream = torch.full((6,), 2.0**20, device=device)
    exact = problem.exact()
    reference.cross_entropy(exact.logits(), exact.labels).backward(upstream.double())
    sampled = gradients_of(problem, upstream=upstream, backward_samples=128)
    for ours, theirs in zip(sampled, exact.inputs, strict=True):
        assert relative_error(ours, theirs.grad) < 0.1


@slow_to_interpret
@pytest.mark.parametrize("temperature", [0.02, 1e-4])
def test_at_a_low_temperature_all_that_counts_is_heavy(device, temperature):
    problem = make_problem((12,), 32, 500, BF16, device)
    exact, upstream = problem.exact(), uneven(problem.labels)
    losses = reference.cross_entropy(exact.logits(temperature=temperature), exact.labels)
    losses.backward(upstream.double())
    sampled = gradients_of(problem, temperature=temperature, backward_samples=128)
    for ours, theirs in zip(sampled, exact.inputs, strict=True):
        # One light entry at most counts as a step of 1 / 128.
        assert relative_error(ours, theirs.grad) < GRADIENT_ERROR[BF16] + 1 / 128


@slow_to_interpret
@pytest.mark.parametrize("loss", [losses_of, with_entropy])
@pytest.mark.parametrize("left", [1, 3, 200], ids=["only the label", "three ids", "many"])
def test_masked_ids_and_padding_get_no_gradient(device, loss, left):
    problem = make_problem((12,), 32, 900, BF16, device, bias=True)
    is_left = torch.zeros(900, dtype=torch.bool, device=device)
    is_left[300 : 300 + 2 * left : 2] = True
    problem.labels[:], problem.bias.data[~is_left] = 300, -torch.inf
    problem.weight.data[800:], problem.bias.data[800:] = torch.nan, torch.nan
    gradients = gradients_of(problem, loss, vocab_size=800)
    assert all(it.isfinite().all() for it in gradients)
    assert not any(it[~is_left].any() for it in gradients[1:])
    assert all(bool(it.any()) == (left > 1) for it in gradients)


@slow_to_interpret
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("loss", [losses_of, smoothed, from_top_k])
def test_it_adds_into_main_grad(device, loss, dtype):
    problem = make_problem((12,), 32, 500, BF16, device)
    hidden_grad, weight_grad = gradients_of(problem, loss)
    before = (uneven(problem.weight) / 64).to(dtype)
    problem.weight.main_grad = before.clone()
    loss(problem, accumulate_into_main_grad=True).backward(uneven(problem.labels))
    assert torch.equal(problem.hidden.grad, hidden_grad) and not problem.weight.grad.any()
    expected = before.double() + weight_grad
    assert relative_error(problem.weight.main_grad, expected) < GRADIENT_ERROR[BF16]


@slow_to_interpret
@pytest.mark.parametrize("trained", range(3), ids=["hidden", "weight", "bias"])
@pytest.mark.parametrize("loss", [smoothed, distilled])
def test_freezing_the_other_inputs_changes_no_gradient(device, loss, trained):
    problem = make_problem((12,), 32, 500, BF16, device, bias=True)
    expected = gradients_of(problem, loss)[trained]
    for index, leaf in enumerate(problem.inputs):
        leaf.requires_grad_(index == trained)
    assert_same(gradients_of(problem, loss), [expected])


@slow_to_interpret
def test_odd_sizes_and_strides_change_no_draw(device):
    problem = make_problem((3, 2), 37, 301, BF16, device, bias=True)
    expected = gradients_of(problem)
    problem.hidden = problem.hidden.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    problem.weight = problem.weight.repeat(1, 2)[:, :37]
    problem.bias = problem.bias.repeat_interleave(2)[::2]
    problem.labels = problem.labels.T.contiguous().T
    for ours, theirs in zip(gradients_of(problem), expected, strict=True):
        assert relative_error(ours, theirs.double()) < GRADIENT_ERROR[BF16]


@pytest.mark.parametrize(("tokens", "vocab", "label"), [(0, 50, 0), (4, 50, -100), (4, 1, 0)])
def test_with_nothing_to_draw_the_gradients_are_zero(device, tokens, vocab, label):
    problem = make_problem((tokens,), 16, vocab, BF16, device, bias=True)
    problem.labels[:] = label
    for gradient, leaf in zip(gradients_of(problem), problem.inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


def compiled(loss):
    torch.compiler.reset()
    return torch.compile(loss, backend="aot_eager", fullgraph=True)


def checkpointed(loss):
    return lambda problem: checkpoint(loss, problem, use_reentrant=False)


@pytest.mark.parametrize("wrap", [compiled, checkpointed])
@each_way_to_draw
def test_compiling_and_checkpointing_give_the_eager_bits(wrap, loss):
    problem = make_problem((20,), 32, 500, BF16, FASTEST, bias=True)
    assert_same(gradients_of(problem, wrap(loss)), gradients_of(problem, loss))


def test_every_way_to_pass_the_option_draws_the_same():
    problem = make_problem((10, 2), 32, 500, BF16, FASTEST)
    options = {"reduction": "none"}

    def in_one_call(problem):
        more = {"temperature": 2.0, "backward_samples": SAMPLES}
        return mx.linear_cross_entropy(*problem.inputs, problem.labels, **options, **more)

    def lazily(problem):
        logits = mx.LazyLogits(logits_of(problem)).float().transpose(0, 1) / 2
        return mx.cross_entropy(logits, problem.labels.T, **options).T

    expected = gradients_of(problem, temperature=2.0)
    assert_same(gradients_of(problem, in_one_call), expected)
    hidden_grad, weight_grad = gradients_of(problem, lazily)
    assert torch.equal(hidden_grad, expected[0])
    assert relative_error(weight_grad, expected[1].double()) < GRADIENT_ERROR[BF16]


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [2**30, 12 << 20])
@pytest.mark.parametrize("loss", [losses_of, with_entropy])
def test_a_cuda_graph_gives_the_eager_bits_on_new_inputs(loss, budget):
    problem, other = (make_problem((2000,), 128, 9001, BF16, "cuda", seed=it) for it in (0, 1))
    upstream = uneven(problem.labels)

    def step():
        return gradients_of(problem, loss, upstream, memory_budget=budget)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    with torch.no_grad():
        for name in ("hidden", "weight", "labels"):
            getattr(problem, name).copy_(getattr(other, name))
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        eager = step()
    torch.cuda.synchronize()
    assert_same(captured, eager)


@pytest.mark.parametrize("loss", [losses_of, with_entropy, smoothed, from_top_k])
def test_what_waits_for_backward_does_not_grow_with_the_vocabulary(loss):
    def held(vocab):
        problem, saved = make_problem((256,), 16, vocab, BF16, FASTEST), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            loss(problem)
        sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
        del sizes[problem.weight.data_ptr()]
        return sum(sizes.values())

    assert 256 * SAMPLES < held(3000) == held(6000) < 256 * (12 * SAMPLES + 400)


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [losses_of, with_entropy, smoothed])
@pytest.mark.parametrize("mib", [40, 200])
def test_it_keeps_to_the_budget_and_holds_little_until_backward(mib, loss):
    """The logits would take 512 MiB."""
    problem = make_problem((1024,), 256, 262144, BF16, "cuda")
    problem.weight.main_grad = torch.zeros_like(problem.weight, dtype=FP32)
    problem.weight.sparse_placeholder_grad = True
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        losses = loss(problem, memory_budget=mib << 20, accumulate_into_main_grad=True)
        held = torch.cuda.memory_allocated() - before
        losses.sum().backward()
    assert held < 2 << 20
    assert torch.cuda.max_memory_allocated() - before <= (mib + 12) << 20


@pytest.mark.parametrize(
    ("value", "error"),
    [*((it, ValueError) for it in (15, 0, -128)), *((it, TypeError) for it in (True, 64.0, "64"))],
)
def test_the_option_is_an_integer_of_at_least_16(value, error):
    with pytest.raises(error, match="backward_samples must be"):
        logits_of(make_problem((2,), 4, 8, BF16, "cpu"), backward_samples=value)


def test_it_is_refused_together_with_fp8():
    with pytest.raises(ValueError, match="backward_samples=32 can't be used with fp8_backward"):
        logits_of(make_problem((2,), 4, 8, BF16, "cpu"), fp8_backward=True)


def test_more_samples_than_a_call_can_sort_are_refused():
    with pytest.raises(ValueError, match="backward_samples=1000000000 is too many for 2 tokens"):
        losses_of(make_problem((2,), 4, 8, BF16, "cpu"), backward_samples=10**9)


def test_a_listed_id_that_is_730_nats_down_gives_no_overflow(device):
    like = {"dtype": BF16, "device": device}
    hidden = torch.tensor([[1.0, 0]], **like, requires_grad=True)
    weight = torch.tensor([[0.7265625, 0], [0, 1], [-1, 1]], **like)
    logits = mx.LinearLogits(hidden, weight, temperature=1e-3, backward_samples=16)
    labels = torch.tensor([0], device=device)
    mx.token_stats(logits, labels, log_probs_at=labels[:, None] + 1).log_probs_at.sum().backward()
    assert relative_error(hidden.grad, 1e3 * (weight[1:2] - weight[:1]).double()) < 4e-3


def test_an_infinite_hidden_state_that_a_softcap_hides_reaches_dw(device):
    problem = make_problem((4,), 16, 300, FP16, device)
    problem.hidden.data[1, 3] = torch.inf
    _, weight_grad = gradients_of(problem, softcap=32.0)
    assert not weight_grad.isfinite().all()


def test_without_labels_a_confident_tokens_top_takes_no_points(device):
    problem = make_problem((8,), 32, 600, BF16, device)
    top = problem.logits().argmax(1)

    def error(labels):
        exact = problem.exact()
        expected = reference.entropy(exact.logits(temperature=0.3)).sum()
        entropy = mx.token_stats(logits_of(problem, temperature=0.3), labels, entropy=True).entropy
        pairs = (entropy.sum(), problem.hidden), (expected, exact.hidden)
        return relative_error(*(torch.autograd.grad(*pair)[0] for pair in pairs))

    assert error(None) < 2 * error(top)


def test_autograd_holds_one_sample(device):
    problem, saved = make_problem((5,), 16, 300, BF16, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        losses_of(problem)
    assert [x.dtype for x in saved if x.shape == (5, 1 + SAMPLES)] == [torch.int32, FP32]
