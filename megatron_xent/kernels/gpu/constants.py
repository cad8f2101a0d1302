"""Constants as kernels must see them. Symbols are defined in docs/algorithm.md."""

import triton.language as tl

from megatron_xent.kernels import blocks as _blocks
from megatron_xent.kernels.blocks import Coefficient, Kind, Match, Softmax, Summary

INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(_blocks.LOG2E)
LN2 = tl.constexpr(_blocks.LN2)
IGNORED = tl.constexpr(_blocks.IGNORED)
BAD = tl.constexpr(_blocks.BAD)
SLOT_RANGE = tl.constexpr(_blocks.SLOT_RANGE)
LOG2_OF_ZERO = tl.constexpr(_blocks.LOG_OF_ZERO * _blocks.LOG2E)

# Stands for -inf where it will be multiplied by a probability of 0.
FLOOR = tl.constexpr(-1e30)
# Exponents under this are a caller's way to write -inf, and too coarse to subtract.
EMPTY = tl.constexpr(-(2.0**28))
# The anchor is one logit of the row plus LIFT, in log2. A tile that tops it by HEADROOM takes a
# base of its own. The two centre the usual rows in bf16's range, and leave room for the gradient.
LIFT = tl.constexpr(32.0)
HEADROOM = tl.constexpr(48.0)

SUMMARY_REST = tl.constexpr(int(Summary.REST))
SUMMARY_LABEL = tl.constexpr(int(Summary.LABEL))
SUMMARY_TOP = tl.constexpr(int(Summary.TOP))
SUMMARY_GAP = tl.constexpr(int(Summary.GAP))
SUMMARY_ARGMAX = tl.constexpr(int(Summary.ARGMAX))
SUMMARY_TOTAL = tl.constexpr(int(Summary.TOTAL))
SUMMARY_BASE = tl.constexpr(int(Summary.BASE))
SUMMARY_RESIDUAL = tl.constexpr(int(Summary.RESIDUAL))

SOFTMAX_LOGSUMEXP = tl.constexpr(int(Softmax.LOGSUMEXP))
SOFTMAX_REST = tl.constexpr(int(Softmax.REST))
SOFTMAX_LABEL = tl.constexpr(int(Softmax.LABEL))
SOFTMAX_TOP = tl.constexpr(int(Softmax.TOP))
SOFTMAX_GAP = tl.constexpr(int(Softmax.GAP))

COEFFICIENT_SCALE = tl.constexpr(int(Coefficient.SCALE))
COEFFICIENT_SLOT = tl.constexpr(int(Coefficient.SLOT))
COEFFICIENT_LINEAR = tl.constexpr(int(Coefficient.LINEAR))
COEFFICIENT_LOG = tl.constexpr(int(Coefficient.LOG))
COEFFICIENT_CONSTANT = tl.constexpr(int(Coefficient.CONSTANT))
COEFFICIENT_TOP = tl.constexpr(int(Coefficient.TOP))
COEFFICIENT_BASE = tl.constexpr(int(Coefficient.BASE))

MATCH_STUDENT_LOGSUMEXP = tl.constexpr(int(Match.STUDENT_LOGSUMEXP))
MATCH_TEACHER_LOGSUMEXP = tl.constexpr(int(Match.TEACHER_LOGSUMEXP))
MATCH_CENTRE = tl.constexpr(int(Match.CENTRE))
MATCH_DIVERGENCE_WEIGHT = tl.constexpr(int(Match.DIVERGENCE_WEIGHT))
MATCH_LABEL_WEIGHT = tl.constexpr(int(Match.LABEL_WEIGHT))
MATCH_LABEL_MISS = tl.constexpr(int(Match.LABEL_MISS))

CROSS_ENTROPY = tl.constexpr(int(Kind.CROSS_ENTROPY))
FORWARD_KL = tl.constexpr(int(Kind.FORWARD_KL))
REVERSE_KL = tl.constexpr(int(Kind.REVERSE_KL))
JSD = tl.constexpr(int(Kind.JSD))
