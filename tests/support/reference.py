"""The unsharded layer in fp64 and plain torch, and inputs that make a wrong answer show."""

import math
from dataclasses import dataclass

import torch

import megatron_xent as mx

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
KINDS = ["cross_entropy", "forward_kl", "reverse_kl", "jsd", "total_variation"]
ROOMY = 1 << 30

# Relative error in norm of a gradient, and absolute error of a per-token value.
GRADIENT_ERROR = {
    torch.bfloat16: 4e-3,
    torch.float16: 1e-3,
    torch.float32: 2e-5,
    torch.float64: 1e-11,
}
VALUE_ERROR = {torch.bfloat16: 1e-4, torch.float16: 1e-4, torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass
class Problem:
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    labels: torch.Tensor

    @property
    def inputs(self):
        return [x for x in (self.hidden, self.weight, self.bias) if x is not None]

    def exact(self):
        """A copy in fp64 with its own gradients."""
        hidden, weight, bias = map(exact_leaf, (self.hidden, self.weight, self.bias))
        return Problem(hidden, weight, bias, self.labels)

    def shift_logits(self, offset):
        """Through a part that all rows of the weight have in common."""
        with torch.no_grad():
            self.hidden[..., 0], self.weight[:, 0] = 1, offset

    def logits(self, **options):
        return transform(torch.nn.functional.linear(self.hidden, self.weight, self.bias), **options)


def exact_leaf(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_()


def make_problem(shape, hidden_size, vocab, dtype, device, *, seed=0, bias=False, vocab_size=None):
    """Logits of standard deviation 3. Every other token is confident of its label."""
    generator = torch.Generator().manual_seed(seed)
    tokens, real = math.prod(shape), vocab_size or vocab
    weight = torch.randn(vocab, hidden_size, generator=generator) * 3 / hidden_size**0.5
    hidden = torch.randn(tokens, hidden_size, generator=generator)
    labels = torch.randint(real, (tokens,), generator=generator)
    labels[:2] = torch.tensor([0, real - 1])[:tokens]
    peaked = weight[labels[1::2]]
    hidden[1::2] += 12 * peaked / peaked.square().sum(1, keepdim=True).clamp(min=1)

    def leaf(tensor):
        return tensor.to(device, dtype).requires_grad_()

    offsets = leaf(torch.randn(vocab, generator=generator)) if bias else None
    hidden = leaf(hidden.view(*shape, hidden_size))
    return Problem(hidden, leaf(weight), offsets, labels.view(shape).to(device))


def tight_budget(problem):
    """Room for one or two slabs of the narrowest width, on either back end."""
    return problem.labels.numel() * 256 * max(problem.weight.itemsize, 4) * 5 // 4


def make_lists(labels, lengths, vocab_size, seed=2):
    """Lists of these lengths that hold their labels and repeat an id, and the same as a mask."""
    generator = torch.Generator().manual_seed(seed)
    lists, mask = [], torch.zeros(labels.numel(), vocab_size, dtype=torch.bool)
    for row, (label, length) in enumerate(zip(labels.flatten().tolist(), lengths, strict=True)):
        ids = torch.randint(vocab_size, (length,), generator=generator)
        ids[-2:] = max(label, 0)
        mask[row, ids] = True
        lists.append(ids)
    offsets = torch.tensor([0, *lengths], device=labels.device).cumsum(0)
    mask = mask.view(*labels.shape, vocab_size).to(labels.device)
    return mx.Support(torch.cat(lists).to(labels.device), offsets), mask


def uneven(like, seed=1):
    """An upstream gradient of both signs."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(like.shape, generator=generator) + 0.5).to(like.device)


def transform(raw, *, temperature=1.0, softcap=None, vocab_size=None):
    if softcap is not None:
        raw = softcap * torch.tanh(raw / softcap)
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.double()[..., None]
    return (raw / temperature)[..., :vocab_size]


def log_prob(logits, labels, allowed=None):
    if allowed is not None:
        allowed = allowed[..., : logits.shape[-1]]
        logits = logits.masked_fill(~allowed & allowed.any(-1, keepdim=True), -math.inf)
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return picked.masked_fill(picked.isinf(), -math.inf).where(labels >= 0, 0)


def log_probs_at(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.clamp(min=0)).where(ids >= 0, 0)


def entropy(logits):
    log_probs = logits.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def cross_entropy(logits, labels, *, label_smoothing=0.0, z_loss=0.0):
    losses = torch.nn.functional.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        labels.reshape(-1),
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(labels.shape)
    return losses + z_loss * logits.logsumexp(-1).square() * (labels >= 0)


def divergence(kind, student, teacher, beta=0.5):
    """Of two tensors of logits."""
    log_p, log_t = student.log_softmax(-1), teacher.detach().log_softmax(-1)

    def kl(a, b):
        return (a.exp() * (a - b)).sum(-1)

    if kind == "cross_entropy":
        return -(log_t.exp() * log_p).sum(-1)
    if kind == "total_variation":
        return (log_p.exp() - log_t.exp()).abs().sum(-1) / 2
    if kind == "jsd":
        log_m = torch.logaddexp(log_t + math.log(beta), log_p + math.log1p(-beta))
        return beta * kl(log_t, log_m) + (1 - beta) * kl(log_p, log_m)
    return kl(log_t, log_p) if kind == "forward_kl" else kl(log_p, log_t)


def near_ties(student, teacher, margin):
    """Where an error of `margin` in the logits could change the sign of p - t."""
    log_p, log_t = student.detach().log_softmax(-1), teacher.detach().log_softmax(-1)
    return (log_p - log_t).abs() < margin * (1 - log_p.exp())


def without_near_ties(student, teacher, margin=1e-3):
    """The teacher's logits, moved a little. At a tie the total variation's gradient jumps, so no
    two precisions can be compared there."""
    for _ in range(100):
        if not (is_near := near_ties(student, teacher, margin)).any():
            return teacher
        is_above = teacher.log_softmax(-1) > student.detach().log_softmax(-1)
        teacher = teacher + is_near * torch.where(is_above, 2 * margin, -2 * margin)
    raise AssertionError("some ties remain")


def top_k_divergence(kind, student, ids, log_probs, beta=0.5):
    log_p = student.log_softmax(-1)
    rest = log_p.scatter(-1, ids, -math.inf).logsumexp(-1, keepdim=True)
    teacher_rest = (1 - log_probs.double().exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()
    buckets = torch.cat([log_p.gather(-1, ids), rest], -1)
    return divergence(kind, buckets, torch.cat([log_probs.double(), teacher_rest], -1), beta)


def relative_error(actual, expected):
    """Infinite for NaN, which `max` would pass over."""
    error = (actual.double() - expected).norm() / expected.norm().clamp(min=1e-300)
    return error.nan_to_num(math.inf, math.inf).item()


def assert_values(actual, expected, dtype):
    error = VALUE_ERROR[dtype]
    assert actual.dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(actual.double(), expected, atol=error, rtol=error / 10)


def assert_gradients(actual, expected, limit=None):
    """Of two lists of leaves."""
    for index, (ours, exact) in enumerate(zip(actual, expected, strict=True)):
        assert ours.grad.dtype == ours.dtype
        error = relative_error(ours.grad, exact.grad)
        assert error <= (limit or GRADIENT_ERROR[ours.dtype]), f"input {index}: {error:.2e}"
