"""Each kind of divergence, entry by entry, for every kind of teacher."""

import triton
import triton.language as tl

from megatron_xent.kernels.gpu.constants import KINDS, LN2, LOG2_OF_ZERO
from megatron_xent.kernels.gpu.instructions import fast_log2
from megatron_xent.kernels.gpu.rows import times


@triton.jit
def divergence_terms(
    log_p: tl.tensor, log_t: tl.tensor, t_is_zero: tl.tensor, beta: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """p, t, the terms in nats, and a centred kind's derivative by p, from logs to base 2.

    `log_t` must be finite. So must `log_p` for a centred kind; the others are infinite where only
    p is 0.

    A KL's terms include q - p, which sums to 0 and cancels either logsumexp's error.
    """
    p, t, by_p = tl.exp2(log_p), tl.exp2(log_t), tl.zeros_like(log_p)
    if KIND == KINDS.CROSS_ENTROPY:
        terms = times(t, log_p) * -LN2
    elif KIND == KINDS.FORWARD_KL:
        terms = times(t, log_t - log_p) * LN2 + (p - t)
    elif KIND == KINDS.REVERSE_KL:
        by_p = (log_p - tl.where(t_is_zero, LOG2_OF_ZERO, log_t)) * LN2
        terms = p * by_p + (t - p)
    elif KIND == KINDS.TOTAL_VARIATION:
        # Half the sign, which is 0 at a tie and passes a NaN on.
        gap = log_p - log_t
        by_p = tl.where(gap > 0, 0.5, tl.where(gap < 0, -0.5, gap))
        terms = 0.5 * tl.abs(p - t)
    else:
        # Against the larger of the two, so that the mixture's log never cancels or underflows.
        lead = log_t - log_p
        share = tl.where(lead > 0, beta, 1.0 - beta)
        mixture = share + (1.0 - share) * tl.exp2(-tl.abs(lead))
        mixture = tl.log2(mixture) if log_p.dtype == tl.float64 else fast_log2(mixture)
        by_p = (tl.minimum(-lead, 0.0) - mixture) * LN2
        terms = beta * t * (tl.minimum(lead, 0.0) - mixture) * LN2 + (1.0 - beta) * p * by_p
    return p, t, terms, by_p
