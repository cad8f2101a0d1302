"""Calls that between them launch each variant of the kernels. Their values don't matter."""

from functools import partial
from itertools import product

import torch

import megatron_xent as mx
from megatron_xent._inputs.tokens import count_tokens
from megatron_xent._losses.cross_entropy import run_cross_entropy
from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent._plan.head import make_head
from megatron_xent.kernels.tables import Wanted

TOKENS, VOCAB = 64, 4096
LABELS = torch.zeros(TOKENS, dtype=torch.long)
TIGHT = {"memory_budget": TOKENS * 256 * 6}
SAMPLED = {"backward_samples": 128}


def linear(hidden_size=2048, dtype=torch.bfloat16, tokens=TOKENS, bias=False, **options):
    hidden, weight = (
        torch.zeros(rows, hidden_size, dtype=dtype, requires_grad=True) for rows in (tokens, VOCAB)
    )
    offsets = torch.zeros(VOCAB, dtype=dtype, requires_grad=True) if bias else None
    return mx.LinearLogits(hidden, weight, bias=offsets, **options)


def _stats(logits, labels=LABELS, **options):
    stats = mx.token_stats(logits, labels, **options)
    return (stats.log_prob if stats.entropy is None else stats.log_prob + stats.entropy).sum()


def _listed(logits, **options):
    stats = mx.token_stats(logits, LABELS, **options)
    return (stats.log_probs_at if stats.top_k is None else stats.top_k.log_probs).sum()


def _smoothed_with_argmax(logits):
    """Only a Megatron model that logs its accuracy asks for both."""
    tokens = count_tokens(logits, LABELS, -100)
    return run_cross_entropy(
        make_head(logits, tokens),
        tokens,
        Wanted(loss=True, argmax=True, label_smoothing=0.1),
        "mean",
    )[0]


def _distilled(teacher, logits, **options):
    return mx.distillation_loss(logits, teacher, **options).loss


_ALL = torch.ones(TOKENS, VOCAB, dtype=torch.bool)
_TOP_K = mx.TopK(torch.arange(4).expand(TOKENS, 4), torch.full((TOKENS, 4), -2.0))
LOSSES = {
    "log-probs": _stats,
    "entropy": partial(_stats, entropy=True),
    "argmax": partial(_stats, argmax=True),
    "entropy, argmax": partial(_stats, entropy=True, argmax=True),
    "log-probs at ids": partial(_listed, log_probs_at=_TOP_K.ids),
    "top k": partial(_listed, top_k=4),
    "top k, entropy": partial(_listed, top_k=4, entropy=True),
    "smoothing": partial(mx.cross_entropy, labels=LABELS, label_smoothing=0.1),
    "smoothing, argmax": _smoothed_with_argmax,
    "mask": partial(_stats, support=_ALL),
    "top-k teacher": partial(_distilled, _TOP_K),
    "linear teacher": partial(_distilled, linear()),
}


def _run(loss, logits, needs_gradients=True):
    with torch.set_grad_enabled(needs_gradients):
        result = loss(logits)
    if needs_gradients:
        result.backward()


def every_variant():
    """Makes each call, and then yields its name. A softcap of 1000 takes the long formula."""
    schedules = "keep", "recompute", "forward only", "sampled"
    options = {"recompute": TIGHT, "sampled": SAMPLED}
    for name, bias, softcap, schedule in product(
        LOSSES, (False, True), (None, 30.0, 1e3), schedules
    ):
        logits = linear(bias=bias, softcap=softcap, **options.get(schedule, {}))
        _run(LOSSES[name], logits, schedule != "forward only")
        yield ", ".join([name, schedule] + ["bias"] * bias + [f"softcap {softcap}"] * bool(softcap))


def every_kernel():
    """Likewise for each kernel at its plainest, and for a sample of its variants."""
    for name in ("log-probs", "smoothing"):
        _run(LOSSES[name], linear(**TIGHT))
        yield f"{name}, recompute"
    for name in ("mask", "top k", "top-k teacher", "linear teacher"):
        _run(LOSSES[name], linear())
        yield f"{name}, keep"
    _run(LOSSES["entropy, argmax"], linear(bias=True, softcap=30.0))
    yield "entropy, argmax, keep, bias, softcap 30.0"
    _run(_stats, linear(58, bias=True, softcap=30.0))
    yield "too odd for TMA"
    with ForcedFp8():
        _run(LOSSES["entropy"], linear(fp8_backward=True))
    yield "FP8 backward"
    _run(partial(LOSSES["top-k teacher"], kind="total_variation"), linear())
    yield "top-k teacher, total variation"
    for name in ("log-probs", "linear teacher"):
        _run(LOSSES[name], linear(bias=name == "linear teacher", **SAMPLED))
        yield f"{name}, sampled"
    for dtype, hidden_size in ((torch.float16, 128), (torch.float32, 101)):
        _run(LOSSES["smoothing"], linear(hidden_size, dtype, **TIGHT))
        yield str(dtype)

    ends = torch.arange(TOKENS + 1).masked_fill(torch.arange(TOKENS + 1) == TOKENS, 863)
    _run(partial(_stats, entropy=True, support=mx.Support(torch.arange(863), ends)), linear())
    yield "listed ids"
    values = torch.zeros(8, 8, VOCAB, dtype=torch.bfloat16, requires_grad=True).transpose(0, 1)
    dense, mask = mx.DenseLogits(values), _ALL.view(8, 8, VOCAB).transpose(0, 1)
    _run(partial(_stats, labels=LABELS.view(8, 8), entropy=True, support=mask), dense)
    for kind in ("cross_entropy", "reverse_kl", "jsd", "total_variation"):
        _run(partial(_distilled, mx.Probabilities(values), kind=kind), dense)
    yield "dense logits"


def every_token_count():
    for tokens in (1, 2, 15, 16, 17, 127, 128, 129, 1000, 4096):
        labels = torch.zeros(tokens, dtype=torch.long)
        mx.cross_entropy(linear(64, tokens=tokens), labels).backward()
        with ForcedFp8():
            _run(partial(_stats, labels=labels), linear(64, tokens=tokens, fp8_backward=True))
        _run(partial(_stats, labels=labels), linear(64, tokens=tokens, **SAMPLED))
        yield "one token" if tokens == 1 else "other numbers of tokens"
