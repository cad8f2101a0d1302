"""The self-check's way through Megatron: the same logits, from a real layer."""

from megatron.core import ModelParallelConfig
from torch import Tensor

from megatron_xent import LinearLogits
from megatron_xent.mcore._layer import FusedOutputLayer
from megatron_xent.mcore._seam import check_construction_seam


def layer_losses(logits: LinearLogits, labels: Tensor) -> Tensor:
    check_construction_seam()
    ranks = 1 if logits.group is None else logits.group.size()
    width, hidden_size = logits.weight.shape
    layer = FusedOutputLayer(
        hidden_size,
        ranks * width,
        config=ModelParallelConfig(tensor_model_parallel_size=ranks),
        init_method=None,
        bias=False,
        skip_weight_param_allocation=True,
        tp_group=logits.group,
        vocab_size=logits.vocab_size,
    )
    return layer(logits.hidden[:, None], logits.weight, labels=labels[None])[0]
