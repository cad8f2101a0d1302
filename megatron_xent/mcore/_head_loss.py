"""A patched model's loss: fused for a stand-in, and with the same options for real logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import multi_token_prediction
from megatron.core.utils import get_pg_size
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent._call.arguments import INTEGERS
from megatron_xent._call.logits import Logits
from megatron_xent._call.read_back import is_capturing
from megatron_xent._call.shard import Shard
from megatron_xent._call.tensor_kinds import why_unreadable
from megatron_xent._call.tokens import Tokens
from megatron_xent._engine.stream import Guess
from megatron_xent._losses.admission import admitted
from megatron_xent.mcore._deferred import DeferredLogits
from megatron_xent.mcore._head_call import HeadCall, checkpoint_hook
from megatron_xent.mcore._labels import (
    EarlyCount,
    captures_iterations,
    count_ahead,
    count_labels,
    drop_masked_outliers,
    drop_outliers,
    matching_mask,
    versions_of,
)
from megatron_xent.mcore._obstacles import (
    foreign_code_sees_labels,
    loss_obstacle,
    runs_foreign_code,
)
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._reporter import replica_group
from megatron_xent.mcore._seam import LOSS_METHOD
from megatron_xent.mcore._stats import STEP_STATS
from megatron_xent.mcore._stock_path import dense_logits, mask_padding, sharding_group
from megatron_xent.mcore._token_losses import TokenLosses, token_losses

# From 0.19 on, MTP logs how often each head's argmax is right.
_MTP_READS_ARGMAX = hasattr(multi_token_prediction, "_compute_mtp_acceptance_counts")


class HeadLoss:
    """Takes the place of Megatron's `compute_language_model_loss` for one model chunk."""

    def __init__(self, model: Any, options: HeadOptions) -> None:
        self.model, self.options = model, options
        self.logs_stats = False
        self.announces = self._awaits_backward = options.fp8_backward
        self._has_missed = False  # a gradient has arrived that is not proportional to the mask

    @property
    def terms(self) -> dict[str, Any]:
        return self.options.loss_terms(self.model.training)

    @property
    def announces_now(self) -> bool:
        """If FP8 is permitted and the first call has no backward, the first that has speaks too."""
        return self.announces or (self._awaits_backward and torch.is_grad_enabled())

    def mark_announced(self) -> None:
        self.announces = False
        self._awaits_backward &= not torch.is_grad_enabled()

    def count_early(self, labels: Any, loss_mask: Any) -> EarlyCount | None:
        """None for arguments that the model itself must refuse, or may change first."""
        group, weight = self.model.pg_collection.tp, next(self.model.parameters())
        if type(labels) is not Tensor or not isinstance(loss_mask, Tensor | None):
            return None
        if any(x is not None and why_unreadable("", x) for x in (labels, loss_mask)):
            return None
        if labels.dtype not in INTEGERS or labels.dim() != 2 or labels.device != weight.device:
            return None
        if foreign_code_sees_labels(self.model):
            return None  # a collective, or a write to `.data`, leaves no trace in their version
        cleaned = drop_masked_outliers(labels, loss_mask, self.vocab_size)
        skip_mask = self.options.forecast(matching_mask(loss_mask, labels))
        shard = Shard.of(group, self.vocabulary // get_pg_size(group), self.options.vocab_size)
        tokens = count_ahead(weight, shard, self.options, cleaned, skip_mask, self.model.config)
        versions = versions_of(labels, loss_mask, cleaned)
        return EarlyCount(labels, loss_mask, versions, cleaned, tokens)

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
        mask = matching_mask(call.loss_mask, labels) if is_main else None  # MTP's never reach here
        terms = {} if is_wrapped else self.terms
        logs = self.logs_stats and self.model.training and torch.is_grad_enabled()
        logs = logs and (is_main or not self.model.config.mtp_num_layers)
        obstacle = loss_obstacle(self.model)

        if _can_be_fused(logits) and not obstacle:
            assert isinstance(logits, DeferredLogits)
            for_mtp = _MTP_READS_ARGMAX and self.model.training and not is_main
            wanted = {"argmax": return_argmax or logs, "shard_max": for_mtp or return_argmax}
            losses = self._fused(call, labels, logits, mask, is_wrapped, **wanted, **terms)
        else:
            logits = self._real(call, logits, obstacle)
            is_ours = (terms or call.replaces_linear_fusion) and not obstacle
            if is_ours or logs:
                values = logits if is_ours else logits.detach()
                dense = dense_logits(values, self.options, self.group_of(logits))
                dense = admitted("logits", dense)
                tokens = self._tokens(call, dense, labels, mask)
                losses = token_losses(dense, tokens, argmax=return_argmax or logs, **terms)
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
        mask: Tensor | None,
        is_wrapped: bool,
        **options: Any,
    ) -> TokenLosses:
        projection = logits.shared.projection
        with projection.product.as_when_called():
            described = admitted("logits", self.describe(logits))
            tokens = self._tokens(call, described, labels, mask)
            guess = self._guess(tokens, mask) if labels is call.labels and not is_wrapped else None
            announce = partial(setattr, call, "schedule") if self.announces_now else None
            losses = token_losses(described, tokens, guess, announce, **options)
        projection.signal_backward_of(losses.loss)
        logits.shared.shard_max = losses.shard_max
        return losses

    def _tokens(
        self, call: HeadCall, logits: Logits, labels: Tensor, mask: Tensor | None
    ) -> Tokens:
        early, config, is_main = call.early, self.model.config, labels is call.labels
        if early and not early.is_of(call.labels, call.loss_mask):
            early = None
        if not is_main and config.mtp_num_layers and not call.has_clean_labels:
            # MTP keeps its rolled mask to itself. Its labels may be the inputs, with image ids.
            labels = drop_outliers(labels, self.vocab_size)
        if early and not is_main and config.mtp_num_layers:
            # MTP rolls the labels after the decoder, so reading their count would wait for it.
            early.tokens.checks.raise_if_flagged()
            return count_labels(logits, labels, config)._replace(may_wait=False)
        call.early = None  # its checks serve one loss
        if early and is_main and early.fits(logits):
            tokens = early.tokens
        else:
            labels = drop_masked_outliers(labels, mask, self.vocab_size)
            tokens = count_labels(logits, labels, config, self.options.forecast(mask))
        # Now, since Megatron checks the loss before backward, and blames a NaN on the hardware.
        tokens.checks.raise_if_flagged()
        return tokens

    def describe(self, logits: DeferredLogits, temperature: float | Tensor = 1.0) -> LinearLogits:
        """Sequence first, whichever way the stand-in is turned."""
        product, transform = logits.shared.projection.product, logits.shared.transform
        if isinstance(temperature, Tensor) and transform.scale != 1:
            temperature = temperature.double()  # a 16-bit one would round the quotient
        return product.describe(
            self.model.config,
            self._is_untied(product.weight),
            temperature=temperature if transform.scale == 1 else temperature / transform.scale,
            softcap=transform.softcap,
            vocab_size=transform.vocab_size,
            memory_budget=self.options.memory_budget,
            fp8_backward=self.options.fp8_backward,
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

    @property
    def vocab_size(self) -> int:
        return self.options.vocab_size or self.vocabulary

    def masked_tokens(self, call: HeadCall) -> Tensor | None:
        """[s, b], True where another loss can expect no gradient for a token of the main head."""
        mask = None if call.labels is None else matching_mask(call.loss_mask, call.labels)
        mask = self.options.forecast(mask)
        return None if mask is None or self._is_graphed(mask) else (mask == 0).t()

    def _guess(self, tokens: Tokens, mask: Tensor | None) -> Guess | None:
        """That the loss is the masked sum; without a mask, that of all labels but negative ones."""
        # A miss changes the last bits of later gradients, and a resumed run would not repeat it.
        if torch.are_deterministic_algorithms_enabled() or self.model.config.deterministic_mode:
            return None
        # Activation checkpointing repeats forward, which must not depend on a miss in between.
        if self._has_missed or checkpoint_hook() is not None or self._is_graphed(tokens.ones):
            return None
        if mask is None:
            return Guess(tokens.ones, self._stop_streaming)
        # A copy, since the caller may change the mask before backward.
        weights = tokens.ones.new_empty(tokens.shape).copy_(mask.detach().t())
        return Guess(weights.view(-1), self._stop_streaming)

    def _is_graphed(self, like: Tensor) -> bool:
        """Skipping and guessing are both checked on the host, which a replay leaves out."""
        return captures_iterations(self.model.config) or is_capturing(like)

    def _stop_streaming(self) -> None:
        self._has_missed = True


def _can_be_fused(logits: Tensor) -> bool:
    return isinstance(logits, DeferredLogits) and logits.is_pending and not logits.batch_first
