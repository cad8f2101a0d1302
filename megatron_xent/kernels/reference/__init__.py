"""`interface.Kernels` in plain torch, for CPU and fp64. Its slabs are not rounded to 16 bits."""

# ruff: noqa: F401
from megatron_xent.kernels.reference.divergence import divergence, finish_divergence, match_rows
from megatron_xent.kernels.reference.fp8 import (
    add_tail_hidden_product,
    fp8_operand,
    split_slab,
    tail_weight_product,
    why_not_fp8,
)
from megatron_xent.kernels.reference.inputs import read_labels
from megatron_xent.kernels.reference.listed import finished_logits, listed_logits, read_ids
from megatron_xent.kernels.reference.log_probs import listed_gradient, listed_log_probs
from megatron_xent.kernels.reference.masks import mark_bits, mark_unlisted, pack_bits
from megatron_xent.kernels.reference.operands import (
    add_slots,
    replace_slots,
    scale_rows,
    slab_dtype,
)
from megatron_xent.kernels.reference.ranking import largest_logits, ranking_bytes
from megatron_xent.kernels.reference.rows import coefficients, combine, weighted_sum
from megatron_xent.kernels.reference.sampling import draw, draw_bytes, settle
from megatron_xent.kernels.reference.softmax import (
    describe_forward,
    gradient_from_kept,
    softmax_gradient,
    summarize,
    summary_bytes,
)
from megatron_xent.kernels.reference.sparse import sparse_hidden_product, sparse_weight_product
from megatron_xent.kernels.reference.top_k_rows import read_top_k
from megatron_xent.kernels.reference.top_k_teacher import top_k_gradient, top_k_losses
