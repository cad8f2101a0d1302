"""dW products that wait until the GPU has nothing more urgent to do."""

from collections import deque
from typing import NamedTuple

from torch import Tensor

from megatron_xent._backward.products import AnySlab, WeightProduct
from megatron_xent._inputs.shard import Pending, Shard
from megatron_xent._plan.head import Head
from megatron_xent.kernels.interface import Kernels


class QueuedProduct(NamedTuple):
    """out += G' (diag(scale) X[rows]). It owns all that it reads."""

    out: Tensor
    slab: AnySlab
    hidden: Tensor  # as `WeightProduct` takes it, unless it is this rank's slice of the sequence
    sliced: "_Sliced | None" = None

    @property
    def nbytes(self) -> int:
        small = () if self.sliced is None else (self.sliced.scale, self.sliced.rows)
        slab = (self.slab,) if isinstance(self.slab, Tensor) else self.slab.tensors()
        held = *slab, self.hidden, *small
        return sum(x.untyped_storage().nbytes() for x in held if x is not None)

    def start_gather(self) -> Pending:
        if self.sliced is None:
            return lambda: self.hidden
        return self.sliced.shard.start_gather(self.hidden)

    def run(self, gather: Pending) -> None:
        hidden = gather()
        if self.sliced is not None:
            _, kernels, scale, rows = self.sliced
            hidden = _prepared(kernels, hidden, rows, scale, self.slab)
        WeightProduct(self.out, self.slab, hidden, add=True).run()


class _Sliced(NamedTuple):
    """Each rank's slab has a scale of its own, which can be applied only after the gather."""

    shard: Shard
    kernels: Kernels
    scale: Tensor | None
    rows: Tensor | None


def queued_product(
    head: Head, out: Tensor, slab: AnySlab, scale: Tensor | None, rows: Tensor | None
) -> QueuedProduct:
    # Copies: the scale is a row of a larger table, and X may be a CUDA graph's static buffer.
    if not isinstance(slab, Tensor):
        slab = slab.for_later()
    if not head.sequence_parallel:
        return QueuedProduct(out, slab, _prepared(head.kernels, head.source, rows, scale, slab))
    sliced = _Sliced(head.shard, head.kernels, None if scale is None else scale.clone(), rows)
    return QueuedProduct(out, slab, head.source.clone(), sliced)


def drain(products: deque[QueuedProduct]) -> None:
    """Run and free each in turn. The next one's gather overlaps its GEMM."""
    upcoming = products[0].start_gather() if products else None
    while upcoming is not None:
        product, gather = products.popleft(), upcoming
        upcoming = products[0].start_gather() if products else None
        product.run(gather)


def _prepared(
    kernels: Kernels, hidden: Tensor, rows: Tensor | None, scale: Tensor | None, slab: AnySlab
) -> Tensor:
    """X as `WeightProduct` takes it, in memory of its own."""
    if not isinstance(slab, Tensor):
        return hidden.clone() if rows is None else hidden[rows]
    assert scale is not None
    picked = hidden if rows is None else hidden[rows]
    scaled = slab.new_empty(picked.shape)
    kernels.scale_rows(picked, scale, scaled)
    return scaled
