"""`interface.Kernels` in Triton."""

# ruff: noqa: F401
from megatron_xent.kernels.gpu.divergence import divergence
from megatron_xent.kernels.gpu.forward.choice import describe_forward
from megatron_xent.kernels.gpu.forward.summary import summarize, summary_bytes
from megatron_xent.kernels.gpu.gradient import gradient_from_exponentials, softmax_gradient
from megatron_xent.kernels.gpu.inputs import read_labels
from megatron_xent.kernels.gpu.listed import (
    finished_logits,
    listed_hidden_gradient,
    listed_logits,
    listed_weight_gradient,
)
from megatron_xent.kernels.gpu.masks import mark_bits, pack_bits
from megatron_xent.kernels.gpu.operands import add_slots, replace_slots, scale_rows, slab_dtype
from megatron_xent.kernels.gpu.ranking import largest_logits, ranking_bytes
from megatron_xent.kernels.gpu.rows import coefficients, combine, weighted_sum
