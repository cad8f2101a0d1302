"""One pass of a model through its head: products are held back until someone needs logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import layers
from megatron.core.utils import get_pg_size
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_any_only, tree_map_only

from megatron_xent.mcore._culprit import calling_method, method_name
from megatron_xent.mcore._deferred import NO_POINTER, DeferredLogits, Projection
from megatron_xent.mcore._labels import EarlyCount
from megatron_xent.mcore._override import assigned
from megatron_xent.mcore._product import Product, intercepting_products
from megatron_xent.mcore._second_cap import SecondCapGuard


@dataclasses.dataclass
class HeadCall:
    report: Callable[[str], None]  # told why the head stays stock
    guard: SecondCapGuard
    vocabulary: int = 0  # padded, over all ranks
    group: Any = None  # tensor-parallel
    # The first call through a subclass finds out whether it needs logits, for all later calls.
    # The ranks vote, since a subclass may mask the padding on the last rank alone, and stock's
    # collectives are not the fused head's.
    is_trial: bool = False
    has_verdict: bool = False
    defers: bool = False
    cause: str | None = None
    labels: Tensor | None = None  # the main head's; MTP's heads get rolled copies of these two
    loss_mask: Tensor | None = None
    has_clean_labels: bool = False  # the model got them without masked ids beyond the vocabulary
    early: EarlyCount | None = None
    applied_terms: bool = False
    replaces_linear_fusion: bool = False
    schedule: str | None = None  # of the first fused loss, if that is to be announced
    _projections: list[Projection] = dataclasses.field(default_factory=list)
    _outer_checkpoint: Any = dataclasses.field(default_factory=lambda: checkpoint_hook())

    def run_layer(self, layer: Any, forward: Callable[[], Any]) -> Any:
        """Run the output layer's forward, with a stand-in for the result of its product."""
        self.meet()
        self.guard.start()
        if self.defers and checkpoint_hook() not in (None, self._outer_checkpoint):
            # Backward would run the layer again outside this call, and must save the same tensors.
            self.fall_back(f"{calling_method()} checkpoints the output layer")
        if not self.defers:
            return forward()
        earlier, name = len(self._projections), "gather_from_tensor_model_parallel_region"
        gather = getattr(layers, name)

        def holding_back() -> Any:
            with (
                intercepting_products(self._hold_back),
                assigned(layers, name, lambda *args, **kw: self._gather(gather, *args, **kw)),
            ):
                return forward()

        output = self.retrying(holding_back, layer, "forward")
        held = (it.product for it in self._projections[earlier:] if not it.is_formed)
        if not any(product.operands_have_changed() for product in held):
            return formed_only(output)
        del output
        self.fall_back(f"{method_name(layer, 'forward')} changes the operands after their product")
        return forward()

    def retrying(self, run: Callable[[], Any], owner: Any, method: str) -> Any:
        """Compiled code fails on a stand-in, so then `run` gets a second try, with real logits."""
        defers = self.defers
        try:
            return run()
        except RuntimeError as error:
            if not (
                defers and (NO_POINTER in str(error) or isinstance(error, TorchDynamoException))
            ):
                raise
        self.fall_back(f"{method_name(owner, method)} hands the logits to compiled code")
        return run()

    def _hold_back(self, product: Product) -> Tensor:
        is_the_heads = product.shape[-1] * product.ranks == self.vocabulary
        if self.defers and is_the_heads and (obstacle := product.obstacle()):
            self.fall_back(obstacle)
        if not (self.defers and is_the_heads):
            return product.run_stock(product.hidden)
        self._projections.append(Projection(product, self.fall_back))
        return self._projections[-1].defer()

    def _gather(self, gather: Callable, logits: Tensor, group: Any = None) -> Tensor:
        if isinstance(logits, DeferredLogits):
            if get_pg_size(logits.shared.projection.product.group) == 1:
                return logits
            self.fall_back(
                "the logits are gathered (parallel_output=False or runtime_gather_output)"
            )
        return gather(formed_only(logits), group=group)

    def meet(self) -> None:
        """A point that all ranks pass, where they learn whether one of them needs the logits."""
        if self._projections:
            self.fall_back(None)

    def require_stand_in(self, logits: Tensor, layer: Any) -> None:
        """Where the logits are about to be used, report real ones that nothing has explained."""
        self.meet()
        if self.defers and not isinstance(logits, DeferredLogits):
            maker = method_name(layer, "forward")
            self.fall_back(f"{maker} does not pass on the product of ColumnParallelLinear")

    def fall_back(self, cause: str | None) -> None:
        """Form the logits that were held back, and hold back no more."""
        decides = self.is_trial and self.defers
        self.has_verdict |= decides
        if votes := decides and get_pg_size(self.group) > 1:
            causes: list[str | None] = [None] * self.group.size()
            dist.all_gather_object(causes, cause, self.group)
            cause = cause or next(filter(None, causes), None)
        if cause is None:
            return
        if self.cause is None:
            self.report(cause)
            self.cause = cause
        self.defers = False
        for projection in self._projections:
            if votes or projection.derived:
                projection.form()

    def finish(self, output: Any, keeper: str) -> Any:
        """Logits that outlive the call are formed now, unless they are meant to stay lazy."""
        self.guard.stop()
        kept = (it for it in self._projections if it.derived and it.describe is None)
        if any(not it.is_formed for it in kept):
            self.fall_back(f"{keeper} keeps the logits, or returns them")
        else:
            self.meet()
        return formed_only(output)

    def close(self) -> None:
        self.guard.stop()
        self.is_trial = False
        self._projections.clear()  # they refer back to this call


def checkpoint_hook() -> Callable | None:
    """What saves tensors for the innermost non-reentrant checkpoint, if one is under way."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None


def formed_only(output: Any) -> Any:
    """Replace the stand-ins that have values by those."""

    def is_formed(logits: DeferredLogits) -> bool:
        return logits.shared.dense is not None

    if not tree_any_only(DeferredLogits, is_formed, output):
        return output
    return tree_map_only(DeferredLogits, lambda x: x.materialize("") if is_formed(x) else x, output)
