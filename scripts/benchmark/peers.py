"""Other LM heads, with their default options. Each raises ImportError if its peer is missing."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_xent._self_check.timing import Step
from scripts.benchmark.accuracy import Head
from scripts.benchmark.inputs import Inputs


def megatron_unfused(inputs: Inputs, reduction: str) -> Tensor:
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    return _on_logits(vocab_parallel_cross_entropy, inputs, reduction)


def megatron_native(inputs: Inputs, reduction: str) -> Tensor:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    # A training run has one shape, so each of ours gets kernels of its own too.
    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._dynamo.config.recompile_limit = 256
    return _on_logits(fused_vocab_parallel_cross_entropy, inputs, reduction)


def transformer_engine(inputs: Inputs, reduction: str) -> Tensor:
    import transformer_engine.pytorch  # noqa: F401
    from megatron.core.extensions.transformer_engine import te_parallel_cross_entropy

    return _on_logits(te_parallel_cross_entropy, inputs, reduction)


def liger(inputs: Inputs, reduction: str) -> Tensor:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    # Bias, class weights, ignore_index, z-loss and smoothing: `apply` takes no keywords.
    defaults = None, None, -100, 0.0, 0.0
    operands = inputs.hidden, inputs.weight, inputs.labels
    return LigerFusedLinearCrossEntropyFunction.apply(*operands, *defaults, reduction)[0]


def cut_cross_entropy(inputs: Inputs, reduction: str) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(inputs.hidden, inputs.weight, inputs.labels, reduction=reduction)


def verl(inputs: Inputs, reduction: str) -> Tensor:
    log_probs, _ = _verl_stats(inputs)
    return _reduce(-log_probs, reduction)


def quack(inputs: Inputs, reduction: str) -> Tensor:
    """It has no per-token losses."""
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    # Its default is the first of these, but it refuses a chunk of exactly H tokens.
    tokens, hidden_size = inputs.hidden.shape
    sizes = 4096, 8192, 2048, 512
    chunk = next(it for it in sizes if hidden_size not in (min(it, tokens), tokens % it))
    return chunked_linear_cross_entropy(inputs.hidden, inputs.weight, inputs.labels, chunk)


def pytorch(inputs: Inputs, reduction: str) -> Tensor:
    """Its chunked `linear_cross_entropy` in the releases that have one."""
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        options = torch.nn.LinearCrossEntropyOptions()
        operands = inputs.hidden, inputs.weight, inputs.labels
        return F.linear_cross_entropy(*operands, reduction=reduction, options=options)
    return pytorch_unfused(inputs, reduction)


def pytorch_log_probs(inputs: Inputs) -> Tensor:
    return (inputs.hidden @ inputs.weight.T).log_softmax(1, dtype=torch.float32)


def pytorch_unfused(inputs: Inputs, reduction: str) -> Tensor:
    logits = F.linear(inputs.hidden, inputs.weight).float()
    return F.cross_entropy(logits, inputs.labels, reduction=reduction)


CROSS_ENTROPY: dict[str, Head] = {
    "Megatron": megatron_unfused,
    "Megatron native": megatron_native,
    "TE": transformer_engine,
    "Liger": liger,
    "CCE": cut_cross_entropy,
    "verl": verl,
    "quack": quack,
    "PyTorch": pytorch,
}


def verl_with_entropy(inputs: Inputs, *, forward_only: bool = False) -> Step:
    @torch.set_grad_enabled(not forward_only)
    def step() -> object:
        log_probs, entropy = _verl_stats(inputs)
        return None if forward_only else inputs.gradients((log_probs + entropy).mean())

    return step


def liger_jsd(student: Inputs, teacher: Inputs, beta: float) -> Step:
    """`beta` is 0 for the forward KL, and 1 for the reverse."""
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    operands = student.hidden, student.weight, teacher.hidden.detach(), teacher.weight.detach()
    return lambda: student.gradients(LigerFusedLinearJSDFunction.apply(*operands, None, beta))


def _verl_stats(inputs: Inputs) -> tuple[Tensor, Tensor]:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(inputs.hidden, inputs.weight, inputs.labels, 1.0, "none")


def _on_logits(loss: Callable[..., Tensor], inputs: Inputs, reduction: str) -> Tensor:
    """What a Megatron model does at TP = 1: a linear layer, then `loss` on [s, b, V] logits."""
    from megatron_xent.mcore._self_check import lone_group

    group = lone_group(inputs.weight.device)
    logits = (inputs.hidden @ inputs.weight.T)[:, None]
    return _reduce(loss(logits, inputs.labels[:, None], tp_group=group).view(-1), reduction)


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses
