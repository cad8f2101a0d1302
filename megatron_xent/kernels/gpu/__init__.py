"""The primitives in Triton, all private. `megatron_xent._eager` documents them."""

from megatron_xent.kernels.gpu.divergence import divergence
from megatron_xent.kernels.gpu.forward.general import summarize, summary_bytes
from megatron_xent.kernels.gpu.gradient import gradient_from_exponentials, softmax_gradient
from megatron_xent.kernels.gpu.inputs import has_large_offset, read_labels
from megatron_xent.kernels.gpu.listed import (
    listed_hidden_gradient,
    listed_logits,
    listed_weight_gradient,
)
from megatron_xent.kernels.gpu.masks import mark_bits, pack_bits
from megatron_xent.kernels.gpu.operands import (
    add_slots,
    scale_rows,
    scale_rows_into,
    slab_dtype,
)
from megatron_xent.kernels.gpu.rows import coefficients, combine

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
