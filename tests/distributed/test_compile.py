"""A sharded call under torch.compile gives the eager bits."""

import pytest
import torch
import torch.distributed as dist

import megatron_xent as mx
from tests.support.full_size import own_part
from tests.support.reference import make_problem, uneven


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_group_goes_into_the_graph(device, sequence_parallel):
    group = dist.group.WORLD

    def losses(hidden, weight, labels):
        logits = mx.LinearLogits(hidden, weight, group=group, sequence_parallel=sequence_parallel)
        assert logits.shape == (*labels.shape, len(weight))
        top = mx.token_stats(logits, None, top_k=3).top_k
        return mx.cross_entropy(logits, labels, reduction="none") + top.log_probs[:, 2]

    torch.compiler.reset()
    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3 * group.size(), 5 * group.size()):
        whole = make_problem((tokens,), 24, 100 * group.size(), torch.bfloat16, device)
        hidden = own_part(whole.hidden, group) if sequence_parallel else whole.hidden
        leaves = [x.detach().requires_grad_() for x in (hidden, own_part(whole.weight, group))]
        with torch.compiler.set_stance("default"):  # Megatron's tests turn it off on a GPU
            results = [function(*leaves, whole.labels) for function in (compiled, losses)]
        assert "Compiled" in results[0].grad_fn.name()
        outcomes = [(x, torch.autograd.grad(x, leaves, uneven(x))) for x in results]
        torch.testing.assert_close(*outcomes, atol=0, rtol=0)
