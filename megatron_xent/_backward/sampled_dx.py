"""dX from a sample of a finished slab of G, whose dW stays exact.

That is for a dense teacher. Its gradient has no label's noise, so a rare id's row of dW is faint
but clean, and Adam learns from it. A sample would drown it: with dW sampled too, the training
study's student ends 0.011 nats worse, and 0.11 on rare ids.
"""

import torch
from torch import Tensor

from megatron_xent._plan.budget import Plan
from megatron_xent._plan.head import Head
from megatron_xent.kernels.blocks import Product
from megatron_xent.kernels.sparse import Entries, Sample
from megatron_xent.kernels.tables import NO_LABEL


def add_sampled_hidden_product(
    out: Tensor, slab: Tensor, block: Product, head: Head, plan: Plan, add: bool
) -> None:
    """out (+)= G W, where `block` has the slab's tokens and columns."""
    kernels, sample = head.kernels, Sample.allocate(block.scale, head.plan.dx_samples)
    no_labels = torch.full_like(block.scale, NO_LABEL, dtype=torch.int64)  # G has their entries
    for chunk in plan.chunks(*slab.shape):
        kernels.draw(block.rows(chunk), no_labels[chunk], slab[chunk], sample.rows(chunk))
    ids, values, _, lengths = kernels.settle(sample, None)
    entries = Entries(ids, values, block.first_id, lengths=lengths)
    kernels.sparse_hidden_product(out, entries, block.weight, add)
