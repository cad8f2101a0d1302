"""Megatron's output layer, able to go from hidden states straight to losses."""

import dataclasses
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import get_pg_rank
from torch import Tensor

from megatron_xent import DenseLogits
from megatron_xent._inputs.arguments import INTEGERS, check_tensor
from megatron_xent._inputs.logits import Logits
from megatron_xent._inputs.tokens import MASK_DTYPES
from megatron_xent._losses.admission import admitted
from megatron_xent.mcore import _product
from megatron_xent.mcore._deferred_dw import take_over_deferral
from megatron_xent.mcore._labels import count_labels, drop_masked_outliers, token_losses
from megatron_xent.mcore._main_grad import construct_without_apex
from megatron_xent.mcore._obstacles import MEGATRON, PRODUCTS, is_ours, name_of, option_obstacle
from megatron_xent.mcore._options import HeadOptions, cap_and_mask
from megatron_xent.mcore._reporter import Reporter


def check_layer() -> None:
    """Refuse a release whose `ColumnParallelLinear` has changed."""
    for name in (*PRODUCTS, "_grad_accum_fusion_available"):
        MEGATRON.require(f"{layers.__name__}:{name}")
    path = f"{layers.__name__}:ColumnParallelLinear.forward"
    if is_ours(MEGATRON.require(path)):  # someone else's is judged at the call
        takes = ["input_", "weight", "runtime_gather_output"]
        MEGATRON.require(path, takes=takes, uses=["_forward_impl", "gather_output"])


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
        check_layer()
        names = [field.name for field in dataclasses.fields(HeadOptions) if field.name in kwargs]
        options = HeadOptions(**{name: kwargs.pop(name) for name in names})
        options.check_vocabulary(output_size)
        construct = layers.ColumnParallelLinear.__init__
        construct_without_apex(construct, self, input_size, output_size, config=config, **kwargs)
        if config.defer_embedding_wgrad_compute:
            take_over_deferral(self)
        is_pipelined = config.pipeline_model_parallel_size > 1
        self._reporter = Reporter(speaks=is_pipelined and get_pg_rank(self.tp_group) == 0)
        self._options, self._is_patched = options, False

    def _take_options(self, options: HeadOptions, reporter: Reporter) -> dict[str, Any]:
        """Take a patched model's options, which it then applies to logits. Return the old state."""
        taken = {"_options": options, "_reporter": reporter, "_is_patched": True}
        state = {name: vars(self)[name] for name in taken}
        self.__dict__.update(taken)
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
        return logits if self._is_patched else self._cap_and_mask(logits), bias

    def _cap_and_mask(self, logits: Tensor) -> Tensor:
        is_gathered = logits.shape[-1] == self.output_size
        return cap_and_mask(logits, self._options, None if is_gathered else self.tp_group)

    def _logits(self, hidden: Tensor, weight: Tensor | None) -> Logits:
        own = self.weight if weight is None else weight
        if own is None:
            raise ValueError("weight is required, since the layer has skip_weight_param_allocation")
        if own.shape != (expected := (self.output_size_per_partition, self.input_size)):
            raise ValueError(f"weight must have shape {expected}, got {tuple(own.shape)}")
        arguments = {
            "bias": None if self.skip_bias_add else self.bias,
            "tp_group": self.tp_group,
            "sequence_parallel": self.sequence_parallel,
            "allreduce_dgrad": not self.disable_grad_reduce,
        }
        options, obstacle = self._options, option_obstacle(None, self)
        for method in (layers.ColumnParallelLinear.forward, self._forward_impl):
            if not (obstacle or is_ours(method)):
                obstacle = f"{name_of(method)} replaces a method of ColumnParallelLinear"
        if obstacle := obstacle or _product.obstacle(hidden, own, arguments):
            self._reporter.stays_stock(obstacle, options.strict)
            values = self._cap_and_mask(super().forward(hidden, weight, False)[0])
            return DenseLogits(values, vocab_size=options.vocab_size, group=self.tp_group)
        return _product.describe(
            hidden, own, arguments, self.config, options, softcap=options.softcap
        )

    @torch.compiler.disable(reason="a write to main_grad can't be traced")
    def _losses(
        self, hidden: Tensor, weight: Tensor | None, labels: Tensor, mask: Tensor | None
    ) -> Tensor:
        logits = admitted("logits", self._logits(hidden, weight))
        if mask is not None:
            check_tensor("labels", labels, INTEGERS)
            check_tensor("loss_mask", mask, MASK_DTYPES, shape=labels.shape, device=labels.device)
            labels = drop_masked_outliers(labels, mask, logits.vocab_size or self.output_size)
        tokens = count_labels(logits, labels, self.config, self._options.forecast(mask))
        # Now, since Megatron checks the loss before backward, and blames a NaN on the hardware.
        tokens.checks.raise_if_flagged()
        losses = token_losses(logits, tokens, **self._options.loss_terms(self.training))
        return losses.loss.t().contiguous()
