"""Checks at real sizes on a GPU, sharded over `group` or not. Each prints its errors."""

import torch
import torch.distributed as dist

import megatron_xent as mx
from scripts.accuracy.errors import clear_ranking
from tests.support import reference
from tests.support.reference import Problem, relative_error, uneven

# (N, H, V on each rank)
RL_SHAPES = [
    (1937, 3584, 152064),
    (2169, 896, 151936),
    (1530, 2048, 32256),
    (1388, 4096, 102400),
    (8192, 4096, 102400),
]
TEACHERS = ["linear", "close", "probabilities", "top_k"]
_REFERENCE_ROWS = 256


def random_problem(shape, group, *, seed=0, uniform=False):
    """The whole vocabulary, the same on every rank."""
    (tokens, hidden_size, vocab), ranks = shape, group.size() if group else 1
    random = {"generator": torch.Generator("cuda").manual_seed(seed), "device": "cuda"}
    labels = torch.randint(vocab * ranks, (tokens,), **random)
    draw = (
        (lambda *size: torch.rand(size, **random) - 0.5)
        if uniform
        else (lambda *size: torch.randn(size, **random))
    )
    hidden, weight = draw(tokens, hidden_size), draw(vocab * ranks, hidden_size)
    if not uniform:
        weight *= 3 / hidden_size**0.5
        hidden[1::2] += 2 * weight[labels[1::2]]  # a logit near 18
    return Problem(hidden.bfloat16(), weight.bfloat16(), None, labels)


def own_part(tensor, group, dim=0):
    return tensor.chunk(group.size(), dim)[group.rank()] if group else tensor


def from_every_rank(tensor, group):
    own = tensor.detach().contiguous()
    everyones = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyones, own, group=group)
    return everyones


def sharded_logits(problem, group, **options):
    leaves = (
        x.detach().requires_grad_() for x in (problem.hidden, own_part(problem.weight, group))
    )
    return mx.LinearLogits(*leaves, group=group, **options)


def exact_results(problem, group, function, upstream):
    """`function(logits, rows)` in fp64, a few rows at a time: results, dX and this rank's dW."""
    weight, results, hidden_grads = problem.weight.double(), [], []
    weight_grad = torch.zeros_like(own_part(weight, group))
    for start in range(0, len(problem.hidden), _REFERENCE_ROWS):
        rows = slice(start, start + _REFERENCE_ROWS)
        hidden = problem.hidden[rows].double()
        logits = (hidden @ weight.T).requires_grad_()
        result = function(logits, rows)
        (gradient,) = torch.autograd.grad(result, logits, upstream[rows].double())
        weight_grad.addmm_(own_part(gradient, group, 1).T, hidden)
        results.append(result.detach())
        hidden_grads.append(gradient @ weight)
    return torch.cat(results), torch.cat(hidden_grads), weight_grad


def report(name, logits, ours, exact, group):
    """Returns the worst value's error, and the larger of the gradients' relative errors."""
    values, hidden_grad, weight_grad = exact
    worst = (ours - values).abs().max().item()
    errors = (
        relative_error(logits.hidden.grad, hidden_grad),
        relative_error(logits.weight.grad, weight_grad),
    )
    name = f"{name}, TP {group.size() if group else 1}"
    print(f"{name}: worst value {worst:.1e}, dX {errors[0]:.1e}, dW {errors[1]:.1e}")
    return worst, max(errors)


def check_cross_entropy(shape, budget, offset, group=None, streamed=False):
    problem = random_problem(shape, group)
    if offset:
        problem.shift_logits(-100)
    logits = sharded_logits(problem, group, memory_budget=budget)
    upstream = uneven(problem.labels)
    if streamed:
        upstream[::3] = 0
    losses = mx.cross_entropy(logits, problem.labels, reduction="none")
    if streamed:
        (
            mx.cross_entropy(logits, problem.labels, loss_mask=upstream / 3, reduction="sum") * 3
        ).backward()
    else:
        losses.backward(upstream)
    exact = exact_results(
        problem, group, lambda z, rows: reference.cross_entropy(z, problem.labels[rows]), upstream
    )
    name = f"cross-entropy {shape}, {budget >> 20} MiB, offset {offset}, streamed {streamed}"
    worst, gradient = report(name, logits, losses, exact, group)
    assert worst <= (5e-3 if offset else 1e-3) and gradient <= 4e-3


def check_log_probs_and_entropy(shape, group=None, offset=False):
    problem = random_problem(shape, group, uniform=True)
    if offset:
        problem.shift_logits(-100)
    logits = sharded_logits(problem, group, temperature=1.5)
    stats = mx.token_stats(logits, problem.labels, entropy=True)
    ours = torch.stack([stats.log_prob, stats.entropy], 1)
    upstream = uneven(ours) / 2
    ours.backward(upstream)

    def both(z, rows):
        z = z / 1.5
        return torch.stack([reference.log_prob(z, problem.labels[rows]), reference.entropy(z)], 1)

    exact = exact_results(problem, group, both, upstream)
    name = f"log-probs and entropy {shape}, offset {offset}"
    worst, gradient = report(name, logits, ours, exact, group)
    assert worst <= 1e-3 and gradient <= 5e-3
    for leaf, expected in zip((logits.hidden, logits.weight), exact[1:], strict=True):
        for part, exact_part in zip(leaf.grad.split(8192), expected.split(8192), strict=True):
            torch.testing.assert_close(part.double(), exact_part, atol=0.02, rtol=0.04)


def check_listed_ids(shape, count, group=None):
    """The top `count`, beside log-probs at each label and at random ids."""
    problem = random_problem(shape, group)
    logits, vocab = sharded_logits(problem, group), len(problem.weight)
    ids = (problem.labels[:, None] + 2003 * torch.arange(64, device="cuda")) % vocab
    stats = mx.token_stats(logits, None, log_probs_at=ids, top_k=count)
    ours = torch.cat([stats.log_probs_at, stats.top_k.log_probs], 1)
    upstream, ids = uneven(ours) / count, torch.cat([ids, stats.top_k.ids], 1)
    ours.backward(upstream)

    def at_ids(z, rows):
        top, is_clear = clear_ranking(z.detach(), count)
        assert is_clear.any() and torch.equal(ids[rows, 64:][is_clear], top[is_clear])
        return reference.log_probs_at(z, ids[rows])

    exact = exact_results(problem, group, at_ids, upstream)
    worst, gradient = report(f"64 ids and the top {count} {shape}", logits, ours, exact, group)
    assert worst <= 1e-3 and gradient <= 5e-3


def check_distillation(kind, form, group=None, **options):
    shape = (1024, 2048, 64000)
    problem = random_problem(shape, group)
    model = random_problem((1024, 1024, 64000), group, seed=1)
    theirs = model.hidden.double() @ model.weight.double().T
    if form == "close":
        ours = problem.hidden.double() @ problem.weight.double().T
        noise = torch.randn(
            theirs.shape, generator=torch.Generator("cuda").manual_seed(2), device="cuda"
        )
        theirs = reference.without_near_ties(ours, ours + 0.01 * noise).float()
        teacher = mx.DenseLogits(own_part(theirs, group, 1), group=group)
    elif form == "top_k":
        log_probs, ids = theirs.log_softmax(1).float().topk(64)
        teacher = mx.TopK(ids, log_probs)
    elif form == "probabilities":
        teacher = mx.Probabilities(own_part(theirs.softmax(1).float(), group, 1))
    else:
        teacher = sharded_logits(model, group)

    def divergence(z, rows):
        if form == "top_k":
            return reference.top_k_divergence(kind, z, ids[rows], log_probs[rows])
        return reference.divergence(kind, z, theirs[rows].double())

    logits = sharded_logits(problem, group, **options)
    losses = mx.distillation_loss(logits, teacher, kind=kind, reduction="none").loss
    upstream = uneven(losses)
    losses.backward(upstream)
    exact = exact_results(problem, group, divergence, upstream)
    mean, error = exact[0].mean().item(), abs(losses.mean().item() - exact[0].mean().item())
    name = f"{kind} from a {form} teacher (mean {mean:.3g}, off by {error:.1e})"
    _, gradient = report(name, logits, losses, exact, group)
    assert error <= 1e-5 + 1e-4 * mean and gradient <= 5e-3
