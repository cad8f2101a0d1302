"""The primitives in plain torch, for CPU and fp64. `kernels` has the same ones in Triton.

All are local to one rank. Labels and ids are global.
"""

from megatron_xent.kernels.reference.divergence import divergence
from megatron_xent.kernels.reference.inputs import has_large_offset, read_labels
from megatron_xent.kernels.reference.listed import (
    listed_hidden_gradient,
    listed_logits,
    listed_weight_gradient,
)
from megatron_xent.kernels.reference.masks import mark_bits, pack_bits
from megatron_xent.kernels.reference.operands import (
    add_slots,
    scale_rows,
    scale_rows_into,
    slab_dtype,
)
from megatron_xent.kernels.reference.rows import coefficients, combine
from megatron_xent.kernels.reference.softmax import (
    gradient_from_exponentials,
    softmax_gradient,
    summarize,
    summary_bytes,
)

__all__ = [
    "add_slots",
    "coefficients",
    "combine",
    "divergence",
    "gradient_from_exponentials",
    "has_large_offset",
    "listed_hidden_gradient",
    "listed_logits",
    "listed_weight_gradient",
    "mark_bits",
    "pack_bits",
    "read_labels",
    "scale_rows",
    "scale_rows_into",
    "slab_dtype",
    "softmax_gradient",
    "summarize",
    "summary_bytes",
]
