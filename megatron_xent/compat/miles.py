"""A drop-in for miles' `calculate_log_probs_and_entropy`."""

from functools import partial
from numbers import Real

from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_xent import DenseLogits, token_stats
from megatron_xent.compat._labels import is_beyond, score_around

__all__ = ["calculate_log_probs_and_entropy"]


def calculate_log_probs_and_entropy(
    logits: Tensor,
    tokens: Tensor,
    tp_group: ProcessGroup | None,
    with_entropy: bool = False,
    entropy_requires_grad: bool = True,
    chunk_size: int = -1,
    true_on_policy: bool = False,
    vocab_size: int | None = None,
    sampling_mask: Tensor | None = None,
    temperature: float = 1.0,
    debug_unified_grad_fused_logprob: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities of `tokens` [R] under this rank's `logits` [R, V], and entropy [R] or None.

    As in miles, `true_on_policy` cuts the padding from `vocab_size` on and gives [R]. Without it
    the padding counts and the result is [R, 1]. In that mode miles rounds to bf16, to equal the
    sampler bit for bit. This function does not, so keep miles' own if you rely on that.

    `sampling_mask` is a bool mask shaped like `logits`. It renormalises the log-probabilities, and
    not the entropy. A `temperature` of 0 or less is a greedy rollout, which is scored at 1.

    miles masks tokens only afterwards, so one beyond the vocabulary has a log-probability of 0 and
    keeps its entropy. A token of -100 gives 0 for both. Logits without rows give empty results,
    whatever `tokens` holds.

    `chunk_size` changes nothing, since no copy of the logits is made. Nor does the debug flag:
    results are the same bits with and without gradients.
    """
    if isinstance(temperature, Real) and temperature <= 0:
        temperature = 1.0  # a greedy rollout is scored on the unscaled logits
    if not len(logits):
        tokens = tokens[:0]  # for an empty response, miles may pass tokens[-0:], the whole prompt
    columns = logits.shape[-1] * (1 if tp_group is None else tp_group.size())
    real = min(vocab_size, columns) if true_on_policy and vocab_size is not None else None
    dense = DenseLogits(logits, temperature=temperature, vocab_size=real, group=tp_group)
    score = partial(token_stats, dense, entropy=with_entropy, support=sampling_mask)
    stats = score_around(is_beyond(tokens, real or columns), tokens, score)
    assert stats.log_prob is not None
    log_prob = stats.log_prob if true_on_policy or not len(tokens) else stats.log_prob[:, None]
    if stats.entropy is None or entropy_requires_grad:
        return log_prob, stats.entropy
    return log_prob, stats.entropy.detach()
