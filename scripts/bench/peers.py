"""Other LM heads. Each function returns a step, or raises ImportError if its peer is missing."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from scripts.bench.inputs import Inputs
from scripts.bench.timing import Step


def megatron_stock(inputs: Inputs) -> Step:
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    return _on_logits(inputs, vocab_parallel_cross_entropy)


def transformer_engine(inputs: Inputs) -> Step:
    import transformer_engine.pytorch  # noqa: F401
    from megatron.core.extensions.transformer_engine import te_parallel_cross_entropy

    return _on_logits(inputs, te_parallel_cross_entropy)


def verl(inputs: Inputs, *, forward_only: bool = False) -> Step:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    @torch.set_grad_enabled(not forward_only)
    def step() -> object:
        results = linear_cross_entropy(inputs.hidden, inputs.weight, inputs.labels, 1.0, "none")
        return None if forward_only else inputs.gradients((results[0] + results[1]).mean())

    return step


def liger_jsd(student: Inputs, teacher: Inputs, beta: float) -> Step:
    """`beta` is 0 for the forward KL, and 1 for the reverse."""
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    operands = student.hidden, student.weight, teacher.hidden.detach(), teacher.weight.detach()
    return lambda: student.gradients(LigerFusedLinearJSDFunction.apply(*operands, None, beta))


def _on_logits(inputs: Inputs, loss: Callable[..., Tensor]) -> Step:
    """What a Megatron model does at TP = 1: a linear layer, then `loss` on [s, b, V] logits."""
    from megatron.core import parallel_state

    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    group = parallel_state.get_tensor_model_parallel_group()

    def step() -> object:
        logits = (inputs.hidden @ inputs.weight.T)[:, None]
        return inputs.gradients(loss(logits, inputs.labels[:, None], tp_group=group).mean())

    return step
