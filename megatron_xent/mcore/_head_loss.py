"""A patched model's loss: fused for a stand-in, and with the same options for real logits."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import multi_token_prediction
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent._losses.cross_entropy import MaskHint, TokenLosses, describe_schedule
from megatron_xent.mcore._deferred import DeferredLogits
from megatron_xent.mcore._head_call import HeadCall
from megatron_xent.mcore._layer import captures_iterations, megatron_losses
from megatron_xent.mcore._obstacles import loss_obstacle, runs_foreign_code
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._reporter import replica_group
from megatron_xent.mcore._seam import LOSS_METHOD
from megatron_xent.mcore._stats import STEP_STATS
from megatron_xent.mcore._stock_path import dense_logits, mask_padding, sharding_group

# From 0.19 on, MTP logs how often each head's argmax is right.
_MTP_READS_ARGMAX = hasattr(multi_token_prediction, "_compute_mtp_acceptance_counts")
_HOW_TO_STOP_SKIPPING = "pass --fused-lm-head-no-skip, or skip_masked_tokens=False"


class HeadLoss:
    """Takes the place of Megatron's `compute_language_model_loss` for one model chunk."""

    def __init__(self, model: Any, options: HeadOptions) -> None:
        self.model, self.options = model, options
        self.logs_stats = self.announces = False
        self._has_missed = False  # a gradient has arrived that is not proportional to the mask

    @property
    def terms(self) -> dict[str, Any]:
        return self.options.loss_terms(self.model.training)

    def __call__(
        self,
        call: HeadCall,
        stock: Callable,
        is_wrapped: bool,
        labels: Tensor,
        logits: Tensor,
        return_argmax: bool = False,
    ) -> Any:
        """`is_wrapped` means that the model's own method goes on to use the result as it likes."""
        call.guard.stop()
        call.require_stand_in(logits, self.model.output_layer)
        is_main = labels is call.labels
        mask = call.loss_mask if is_main else None  # MTP's masks never reach here
        if mask is not None and (mask.shape, mask.device) != (labels.shape, labels.device):
            mask = None
        terms = {} if is_wrapped else self.terms
        logs = self.logs_stats and self.model.training and torch.is_grad_enabled()
        logs = logs and (is_main or not self.model.config.mtp_num_layers)
        obstacle = loss_obstacle(self.model)

        if _can_be_fused(logits) and not obstacle:
            assert isinstance(logits, DeferredLogits)
            hint = None if mask is None or is_wrapped else self._hint(mask)
            for_mtp = _MTP_READS_ARGMAX and self.model.training and not is_main
            wanted = {"argmax": return_argmax or logs, "shard_max": for_mtp or return_argmax}
            losses = self._fused(call, labels, logits, hint, **wanted, **terms)
        else:
            logits = self._real(call, logits, obstacle)
            is_ours = (terms or call.replaces_linear_fusion) and not obstacle
            if is_ours or logs:
                values = logits if is_ours else logits.detach()
                dense = dense_logits(values, self.options, self.group_of(logits))
                argmax = return_argmax or logs
                losses = megatron_losses(dense, labels, self.model.config, argmax=argmax, **terms)
            if not is_ours:
                if logs:
                    STEP_STATS.add(losses, labels, mask, 0.0, replica_group(self.model))
                return stock(labels, logits, True) if return_argmax else stock(labels, logits)

        if logs:
            STEP_STATS.add(losses, labels, mask, self.options.z_loss, replica_group(self.model))
        call.applied_terms = not is_wrapped
        # A copy even at batch size 1, or an in-place operation would bypass the hooks on it.
        loss = losses.loss.t().clone(memory_format=torch.contiguous_format)
        return (loss, losses.argmax) if return_argmax else loss

    def _fused(
        self,
        call: HeadCall,
        labels: Tensor,
        logits: DeferredLogits,
        hint: MaskHint | None,
        **options: Any,
    ) -> TokenLosses:
        projection = logits.shared.projection
        with projection.product.as_when_called():
            described = self.describe(logits)
            if self.announces:
                call.schedule = describe_schedule(
                    described,
                    label_smoothing=options.get("label_smoothing", 0.0),
                    knows_weights=hint is not None and hint.on_miss is not None,
                )
            losses = megatron_losses(described, labels, self.model.config, hint=hint, **options)
        projection.signal_backward_of(losses.loss)
        logits.shared.shard_max = losses.shard_max
        return losses

    def describe(self, logits: DeferredLogits, temperature: float | Tensor = 1.0) -> LinearLogits:
        """Sequence first, whichever way the stand-in is turned."""
        product, transform = logits.shared.projection.product, logits.shared.transform
        return product.describe(
            self.model.config,
            self._is_untied(product.weight),
            temperature=temperature / transform.scale,
            softcap=transform.softcap,
            vocab_size=transform.vocab_size,
            memory_budget=self.options.memory_budget,
        )

    def _is_untied(self, weight: Tensor) -> bool:
        def is_in(name: str) -> bool:
            module = getattr(self.model, name, None)
            return module is not None and any(it is weight for it in module.parameters())

        return is_in("output_layer") and not is_in("embedding")

    def _real(self, call: HeadCall, logits: Tensor, obstacle: str | None) -> Tensor:
        if call.defers and obstacle:
            call.fall_back(obstacle)
        if isinstance(logits, DeferredLogits):
            logits = logits.materialize(LOSS_METHOD)
        return self.mask_again(logits)

    def mask_again(self, logits: Tensor) -> Tensor:
        """A model's own cap, after the layer, has brought the padding back to life."""
        if self.options.vocab_size is None or not runs_foreign_code(self.model):
            return logits
        return mask_padding(logits, self.options.vocab_size, self.group_of(logits))

    def group_of(self, logits: Tensor) -> Any:
        return sharding_group(logits, self.vocabulary, self.model.pg_collection.tp)

    @property
    def vocabulary(self) -> int:
        return getattr(self.model.output_layer, "output_size", self.model.vocab_size)

    def _hint(self, mask: Tensor) -> MaskHint | None:
        if captures_iterations(self.model.config):
            return None
        # The gradient of a mask is each token's loss, also where the mask is 0.
        skips = self.options.skip_masked_tokens and not mask.requires_grad
        on_miss = self._stop_streaming if self._guesses else None
        return MaskHint(mask.detach().t(), on_miss, _HOW_TO_STOP_SKIPPING if skips else None)

    @property
    def _guesses(self) -> bool:
        """A miss changes the last bits of later gradients, and no checkpoint remembers it."""
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return not (self._has_missed or is_deterministic or self.model.config.deterministic_mode)

    def _stop_streaming(self) -> None:
        self._has_missed = True


def _can_be_fused(logits: Tensor) -> bool:
    return isinstance(logits, DeferredLogits) and logits.is_pending and not logits.batch_first
