"""Megatron's output layer, able to go from hidden states straight to losses."""

import dataclasses
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import get_pg_rank
from torch import Tensor

from megatron_xent import DenseLogits, LinearLogits
from megatron_xent._call.arguments import INTEGERS, check_tensor
from megatron_xent._call.tokens import MASK_DTYPES
from megatron_xent._losses.admission import admitted
from megatron_xent.mcore._flush import take_over_deferral
from megatron_xent.mcore._labels import count_labels, drop_masked_outliers
from megatron_xent.mcore._obstacles import (
    is_megatrons,
    name_of,
    operand_obstacle,
    projection_obstacle,
)
from megatron_xent.mcore._options import HeadOptions
from megatron_xent.mcore._reporter import Reporter
from megatron_xent.mcore._seam import check_layer_seam
from megatron_xent.mcore._stock_path import cap_and_mask, dense_logits, sharding_group
from megatron_xent.mcore._token_losses import token_losses
from megatron_xent.mcore._weight_gradient import claim_main_grad, construct_without_apex


class FusedOutputLayer(layers.ColumnParallelLinear):
    """A `ColumnParallelLinear` that can also return the cross-entropy of its logits.

        logits, bias = layer(hidden)            # as stock
        losses = layer(hidden, labels=labels)   # hidden [s, b, h]; labels and fp32 losses [b, s]

    It takes the arguments of `ColumnParallelLinear`, and the options of `patch_model`. Parameters
    and checkpoint keys are stock's. The group is `tp_group`, by default `parallel_state`'s.
    `gradient_accumulation_fusion` needs no Apex.
    """

    # Megatron-FSDP and weight converters go by the class's name, and then by these two.
    tensor_model_parallel = True
    partition_dim = 0

    def __init__(self, input_size: int, output_size: int, *, config: Any, **kwargs: Any) -> None:
        check_layer_seam()
        names = [field.name for field in dataclasses.fields(HeadOptions) if field.name in kwargs]
        options = HeadOptions(**{name: kwargs.pop(name) for name in names})
        options.check_vocabulary(output_size)
        construct = layers.ColumnParallelLinear.__init__
        construct_without_apex(construct, self, input_size, output_size, config=config, **kwargs)
        if config.defer_embedding_wgrad_compute:
            take_over_deferral(self)
        is_pipelined = config.pipeline_model_parallel_size > 1
        self._reporter = Reporter(speaks=is_pipelined and get_pg_rank(self.tp_group) == 0)
        self._options, self._is_lent = options, False

    def _lend(self, options: HeadOptions, reporter: Reporter) -> dict[str, Any]:
        """Take a patched model's options, which it then applies to logits. Return the old state."""
        lent = {"_options": options, "_reporter": reporter, "_is_lent": True}
        state = {name: vars(self)[name] for name in lent}
        self.__dict__.update(lent)
        return state

    def forward(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        *args: Any,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Stock's (logits, bias), or with `labels` each token's loss. A negative label gives 0.

        `loss_mask` weights nothing. Where it is 0, no gradient is expected, and a label beyond the
        vocabulary gives 0 too.
        """
        if labels is not None:
            return self._losses(input_, weight, labels, loss_mask)
        logits, bias = super().forward(input_, weight, runtime_gather_output, *args, **kwargs)
        return logits if self._is_lent else self._cap_and_mask(logits), bias

    def _cap_and_mask(self, logits: Tensor) -> Tensor:
        group = sharding_group(logits, self.output_size, self.tp_group)
        return cap_and_mask(logits, self._options, group)

    def _obstacle(self, hidden: Tensor, weight: Tensor | None) -> str | None:
        if not is_megatrons(self._forward_impl):
            return f"{name_of(self._forward_impl)} replaces the product of ColumnParallelLinear"
        if getattr(self.config, "fp8_output_proj", False):
            return "fp8_output_proj is set"
        weight = self.weight if weight is None else weight
        return projection_obstacle(self) or operand_obstacle(hidden, weight, self.bias)

    def _linear_logits(self, hidden: Tensor, weight: Tensor | None) -> LinearLogits:
        weight = self.weight if weight is None else weight
        if weight is None:
            raise ValueError("weight is required, since the layer has skip_weight_param_allocation")
        expected = (self.output_size_per_partition, self.input_size)
        if weight.shape != expected:
            raise ValueError(f"weight must have shape {expected}, got {tuple(weight.shape)}")
        return LinearLogits(
            hidden,
            weight,
            bias=None if self.skip_bias_add else self.bias,
            softcap=self._options.softcap,
            vocab_size=self._options.vocab_size,
            group=self.tp_group,
            sequence_parallel=self.sequence_parallel,
            reduce_hidden_grad=self.sequence_parallel or not self.disable_grad_reduce,
            accumulate_into_main_grad=claim_main_grad(weight, self.config, is_untied=False),
            memory_budget=self._options.memory_budget,
            fp8_backward=self._options.fp8_backward,
        )

    @torch.compiler.disable(reason="a write to main_grad can't be traced")
    def _losses(
        self, hidden: Tensor, weight: Tensor | None, labels: Tensor, mask: Tensor | None
    ) -> Tensor:
        logits: LinearLogits | DenseLogits
        if obstacle := self._obstacle(hidden, weight):
            self._reporter.stays_stock(obstacle, self._options.strict)
            values, _ = super().forward(hidden, weight, False)
            logits = dense_logits(self._cap_and_mask(values), self._options, self.tp_group)
        else:
            logits = self._linear_logits(hidden, weight)
        logits = admitted("logits", logits)
        if mask is not None:
            check_tensor("labels", labels, INTEGERS)
            check_tensor("loss_mask", mask, MASK_DTYPES, shape=labels.shape, device=labels.device)
            labels = drop_masked_outliers(labels, mask, logits.vocab_size or self.output_size)
        tokens = count_labels(logits, labels, self.config, self._options.forecast(mask))
        # Now, since Megatron checks the loss before backward, and blames a NaN on the hardware.
        tokens.checks.raise_if_flagged()
        losses = token_losses(logits, tokens, **self._options.loss_terms(self.training))
        return losses.loss.t().contiguous()
