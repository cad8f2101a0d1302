"""A drop-in for `verl.utils.kernel.linear_cross_entropy`."""

from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent import LinearLogits, token_stats
from megatron_xent._call.arguments import check_choice

__all__ = ["linear_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Flat log-probabilities and entropy. `reduction` applies to the log-probabilities alone.

    The gradient of `hidden` is this rank's part: the caller sums it over the group.
    """
    reduction = str(reduction).lower()
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    logits = LinearLogits(
        hidden.reshape(-1, hidden.shape[-1]),
        weight,
        temperature=temperature,
        group=dist_process_group,
        reduce_hidden_grad=False,
    )
    stats = token_stats(logits, labels.reshape(-1), entropy=True)
    assert stats.entropy is not None
    if reduction == "none":
        return stats.log_prob, stats.entropy
    return stats.log_prob.sum() / (
        max(labels.numel(), 1) if reduction == "mean" else 1
    ), stats.entropy
