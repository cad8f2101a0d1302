"""A drop-in for `verl.utils.kernel.linear_cross_entropy`.

It is for verl's Hugging Face models, with `use_fused_kernels` and its Triton back end: assign it to
`linear_cross_entropy` in that module. Unlike verl's kernel, it takes any hidden size and follows
`torch.autocast`.
"""

from functools import partial

from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent import LinearLogits, token_stats
from megatron_xent._inputs.arguments import check_choice
from megatron_xent._inputs.logits import DEFAULT_BUDGET
from megatron_xent.compat._labels import is_beyond, score_around

__all__ = ["linear_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float | None = 1.0,
    reduction: str | None = "none",
    dist_process_group: ProcessGroup | None = None,
    *,
    memory_budget: int = DEFAULT_BUDGET,
) -> tuple[Tensor, Tensor]:
    """Flat log-probabilities and entropy. `reduction` applies to the log-probabilities alone.

    None for `temperature` or `reduction` means its default. The gradient of `hidden` is this rank's
    part: the caller sums it over the group.

    verl masks tokens only afterwards, so a label beyond the vocabulary, such as an image's id, has
    a log-probability of 0 and keeps its entropy. A label of -100 gives 0 for both.

    verl's kernel recomputes the logits in backward. This one saves that GEMM by keeping up to
    `memory_budget` bytes of them. For a job that was sized for verl's kernel, pass about 256 MiB,
    the same on every rank. Log-probabilities and entropy don't depend on it.
    """
    reduction = str(reduction).lower()  # None becomes "none"
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    logits = LinearLogits(
        hidden.reshape(-1, hidden.shape[-1]),
        weight,
        temperature=1.0 if temperature is None else temperature,
        group=dist_process_group,
        reduce_hidden_grad=False,
        memory_budget=memory_budget,
    )
    labels, ranks = labels.reshape(-1), dist_process_group.size() if dist_process_group else 1
    score = partial(token_stats, logits, entropy=True)
    stats = score_around(is_beyond(labels, len(weight) * ranks), labels, score)
    assert stats.log_prob is not None and stats.entropy is not None
    if reduction == "none":
        return stats.log_prob, stats.entropy
    divisor = max(labels.numel(), 1) if reduction == "mean" else 1
    return stats.log_prob.sum() / divisor, stats.entropy
