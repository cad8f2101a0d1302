"""Random chains of operations, applied to LazyLogits and to real logits in fp64 alike."""

import random
from dataclasses import dataclass

import torch

import megatron_xent as mx
from tests.support import reference


@dataclass(eq=False)
class Step:
    lazy: mx.LazyLogits
    real: torch.Tensor
    is_capped: bool
    name: str = "x0"


def token_operations(rng, shape, device):
    """Source texts of operations on `x`, whose token dimensions have this shape."""
    rank, count = len(shape), shape.numel()
    place = rng.randrange(rank + 1)
    divisor = rng.choice([n for n in range(1, count + 1) if count % n == 0])
    texts = [
        f"x.unsqueeze({rng.choice([place, place - rank - 2])})",
        "x[None]",
        "x[..., :]",
        "x.squeeze()",
        "x.view(-1, x.shape[-1])",
        f"x.reshape({divisor}, -1, x.size(-1))",
        f"x.view({count // divisor}, {divisor}, -1)",
    ]
    if rank:
        dim, other = rng.randrange(rank), rng.randrange(rank)
        size, before = shape[dim], ":, " * dim
        start = rng.randrange((size + 1) // 2)
        length = rng.randint((size - start + 1) // 2, size - start)
        ids = [rng.randrange(-size, size) for _ in range(size + 1)]
        mask = [at == start or rng.random() < 0.6 for at in range(size)]
        texts += [
            f"x.narrow({rng.choice([dim, dim - rank - 1])}, {start}, {length})",
            f"x[{before}{start}:{start + length}]",
            f"x[{before}{start}::2]",
            f"x[{before}{rng.randrange(-size, size)}]",
            f"x[{before}{ids}]",
            f"x[{before}torch.tensor({mask}, device='{device}')]",
            f"x[..., -{rng.randint(1, shape[-1])}:, :]",
            f"x.squeeze({dim})",
            f"x.flatten({min(dim, other)}, {max(dim, other)})",
            f"x.transpose({dim}, {other - rank - 1})",
            f"x.permute({[*rng.sample(range(rank), rank), rank]})",
        ]
    return texts


FACTORS = ["x * 1.5", "0.5 * x", "x / 2", "torch.mul(x, 2)", "x.div(0.8)"]
COPIES = ["x.clone()", "x.contiguous()", "cast(x)", "x.detach()", "x.tanh()"]
WRITES = ["x.mul_(1.5)", "x.div_(2)", "x.__imul__(0.7)", "x.tanh_()"]


def run_chain(seed, lazy, real, writes):
    """The usable pairs of lazy and real tensors that a chain has made, and its text.

    A second tanh may be refused, and a write through a detached tensor. Such a step is left out for
    the real logits, so it must have changed nothing. A write to some tokens may spoil its aliases.
    """
    rng, steps, log = random.Random(seed), [Step(lazy, real, False)], []
    for _ in range(7):
        step = steps[max(rng.randrange(len(steps)) for _ in range(3))]
        tokens = token_operations(rng, step.real.shape[:-1], real.device)
        text = rng.choice(rng.choice([tokens, tokens, FACTORS, COPIES] + [WRITES] * writes))
        if text.startswith("x.view") and not can_view(text, step.real):
            text = text.replace("view", "reshape")
        name = f"x{len(log) + 1}"
        log.append(f"{name} = {text} of {step.name}")
        try:
            made = eval(text, {"x": step.lazy, "torch": torch, "cast": to_another_dtype})
        except RuntimeError as error:
            is_detached_write = text in WRITES and not step.real.requires_grad
            assert is_detached_write or ("tanh" in text and step.is_capped), (error, log)
            log[-1] += ", refused"
            continue
        # With copies saved for backward, the output of a tanh may be written to.
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            result = eval(text, {"x": step.real, "torch": torch, "cast": torch.clone})
        if text not in WRITES:
            steps.append(Step(made, result, step.is_capped or "tanh" in text, name))
            continue
        assert made is step.lazy, log
        storage = result.untyped_storage()
        for alias in [it for it in steps if it.real.untyped_storage() is storage]:
            alias.is_capped |= "tanh" in text
            if alias is not step and result.nbytes < storage.nbytes() and is_spoiled(alias.lazy):
                steps.remove(alias)
    return [(step.lazy, step.real) for step in steps], log


def can_view(text, real):
    try:
        eval(text, {"x": real})
    except RuntimeError:
        return False
    return True


def is_spoiled(lazy):
    try:
        lazy.clone()
    except RuntimeError as error:
        assert "a write to some of the tokens" in str(error)
        return True
    return False


def to_another_dtype(lazy):
    return lazy.to(torch.float64 if lazy.dtype == torch.float32 else torch.float32)


def score(pairs, log, vocab_size, ranks=1):
    """The losses of all lazy tensors as one vector, and those of the real ones."""
    ours, expected, generator = [], [], torch.Generator().manual_seed(len(log))
    for lazy, real in pairs:
        assert isinstance(lazy, mx.LazyLogits), log
        assert lazy.shape == (*real.shape[:-1], real.shape[-1] // ranks), log
        assert lazy.requires_grad == real.requires_grad, log
        labels = torch.randint(vocab_size, real.shape[:-1], generator=generator).to(real.device)
        losses = mx.cross_entropy(lazy, labels, reduction="none")
        assert losses.shape == labels.shape, log
        ours.append(losses.flatten())
        expected.append(reference.cross_entropy(real[..., :vocab_size], labels).flatten())
    return torch.cat(ours), torch.cat(expected)
