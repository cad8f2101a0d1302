"""A problem sharded over a group, beside the whole one in fp64."""

import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.full_size import from_every_rank, own_part
from tests.support.reference import assert_values, make_problem, uneven

WIDTH = 600
BF16 = torch.bfloat16


class Sharded:
    """This rank's leaves of a whole problem, and the whole one in fp64."""

    def __init__(
        self, device, group, *, shape=(12, 2), width=WIDTH, dtype=BF16, seed=0, offset=0, **options
    ):
        self.group, self.options = group, options
        vocab, vocab_size = width * group.size(), options.get("vocab_size")
        shape = (-(-shape[0] // group.size()) * group.size(), *shape[1:])
        self.whole = make_problem(
            shape, 48, vocab, dtype, device, seed=seed, bias=True, vocab_size=vocab_size
        )
        if offset:
            self.whole.shift_logits(offset)
        self.labels = self.whole.labels
        # The first and last id of every shard.
        edges = [edge for at in range(0, vocab, width) for edge in (at, at + width - 1)]
        edges = [edge for edge in edges if edge < (vocab_size or vocab)][: self.labels.numel() - 1]
        self.labels.view(-1)[: len(edges) + 1] = torch.tensor([*edges, -100])
        self.leaves = [x.detach().requires_grad_() for x in self.own(self.whole.inputs)]
        self.exact = self.whole.exact()

    def own(self, tensors):
        hidden, *others = tensors
        if self.options.get("sequence_parallel"):
            hidden = own_part(hidden, self.group)
        return [hidden, *(own_part(x, self.group) for x in others)]

    def logits(self, **more):
        hidden, weight, bias = self.leaves
        return mx.LinearLogits(hidden, weight, bias=bias, group=self.group, **self.options, **more)

    def exact_logits(self):
        names = self.options.keys() & {"temperature", "softcap", "vocab_size"}
        return self.exact.logits(**{name: self.options[name] for name in names})

    @property
    def tight_budget(self):
        return reference.tight_budget(self.whole)

    def compare(self, ours, expected, limit=None):
        dtype = self.leaves[0].dtype
        everyones = from_every_rank(ours, self.group)
        upstream = uneven(ours)
        torch.autograd.backward([ours, expected], [upstream.to(ours.dtype), upstream.double()])
        assert all(torch.equal(ours, theirs) for theirs in everyones)
        assert_values(ours, expected, dtype)
        self.assert_gradients(limit)

    def assert_gradients(self, limit=None):
        wholes = [x.grad for x in self.exact.inputs]
        for leaf, part, whole in zip(self.leaves, self.own(wholes), wholes, strict=True):
            if leaf.requires_grad:
                error = (leaf.grad - part).norm() / whole.norm()
                assert error <= (limit or reference.GRADIENT_ERROR[leaf.dtype])
                assert part.any() or not leaf.grad.any()
