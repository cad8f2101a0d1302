"""`interface.Kernels` in Triton."""

# ruff: noqa: F401
from megatron_xent.kernels.gpu.coefficients import coefficients
from megatron_xent.kernels.gpu.divergence import divergence
from megatron_xent.kernels.gpu.forward.choice import describe_forward
from megatron_xent.kernels.gpu.forward.summary import summarize, summary_bytes
from megatron_xent.kernels.gpu.fp8.operand import fp8_operand
from megatron_xent.kernels.gpu.fp8.products import (
    add_tail_hidden_product,
    tail_weight_product,
    why_not_fp8,
)
from megatron_xent.kernels.gpu.fp8.split import split_slab
from megatron_xent.kernels.gpu.gradient import gradient_from_kept, softmax_gradient
from megatron_xent.kernels.gpu.inputs import read_labels
from megatron_xent.kernels.gpu.listed import finished_logits, listed_logits, read_ids
from megatron_xent.kernels.gpu.log_probs import listed_gradient, listed_log_probs
from megatron_xent.kernels.gpu.masks import mark_bits, mark_unlisted, pack_bits
from megatron_xent.kernels.gpu.match import finish_divergence, match_rows
from megatron_xent.kernels.gpu.operands import add_slots, replace_slots, scale_rows, slab_dtype
from megatron_xent.kernels.gpu.ranking import largest_logits, ranking_bytes
from megatron_xent.kernels.gpu.rows import combine, weighted_sum
from megatron_xent.kernels.gpu.sampling import draw, draw_bytes, settle
from megatron_xent.kernels.gpu.sparse import sparse_hidden_product, sparse_weight_product
from megatron_xent.kernels.gpu.top_k_rows import read_top_k
from megatron_xent.kernels.gpu.top_k_teacher import top_k_gradient, top_k_losses
