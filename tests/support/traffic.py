"""Counts the collectives of a call, and runs each schedule on a sharded problem."""

from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_xent as mx
from megatron_xent._engine.stream import Guess
from megatron_xent._inputs.tokens import count_tokens
from megatron_xent._losses.cross_entropy import run_cross_entropy
from megatron_xent._plan.head import make_head
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.tables import Wanted
from tests.support import reference
from tests.support.full_size import own_part
from tests.support.reference import uneven
from tests.support.schedules import schedule_of, watching_streams
from tests.support.sharded import Sharded


class Wire(TorchDispatchMode):
    """Sees every collective below torch.distributed, whatever name its caller has for it.

    `sent` has the bytes of "X", "dX" and "other" that pass around a ring: the whole tensor once,
    or twice in an all-reduce.
    """

    def __init__(self, hidden_size):
        super().__init__()
        self.hidden_size, self.collectives, self.sent = hidden_size, 0, Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            match operation.overloadpacket.__name__:
                case "_allgather_base_":
                    self._count("X", args[0], 1)
                case "_reduce_scatter_base_":
                    self._count("dX", args[1], 1)
                case "allreduce_":
                    self._count("dX", *args[0], 2)
                case unknown:
                    raise NotImplementedError(f"no way to count {unknown}")
        return operation(*args, **(kwargs or {}))

    def _count(self, kind, whole, passes):
        self.collectives += 1
        self.sent[kind if whole.shape[-1] == self.hidden_size else "other"] += passes * whole.nbytes


class Call(Sharded):
    """Each method gives a loss, the exact one, and their upstream gradient."""

    def __init__(self, device, group, *, frozen=False, skips=False, **options):
        super().__init__(device, group, shape=(360, 2), **options)
        self.tokens, self.hidden_size = self.labels.numel(), self.leaves[0].shape[-1]
        self.labels.clamp_(min=0)
        if skips:  # most of them the first rank's, under sequence parallelism
            self.labels[20:60] = self.labels[-1] = -100
        for leaf in self.leaves[1:]:
            leaf.requires_grad_(not frozen)
        slab = kernels_for(self.leaves[0]).slab_dtype(self.leaves[0].dtype)
        self.short_budget = self.tokens * 400 * slab.itemsize
        self.weights = uneven(self.labels, seed=2).abs()

    def run(self, name):
        """Forward and backward, checked against fp64. Gives the wire and the number of chunks."""
        with watching_streams() as streams, Wire(self.hidden_size) as wire:
            ours, exact, upstream = getattr(self, name)()
            ours.backward(upstream)
        exact.backward(upstream.double())
        self.assert_gradients(5e-3 if "teacher" in name else None)
        assert bool(streams) == name.startswith("stream")
        counted = int((self.labels >= 0).sum())
        return wire, -(-counted // streams[0].chunk_rows) if streams else 0

    def keep(self):
        return self._per_token(reference.ROOMY, "keep")

    def recompute(self):
        return self._per_token(self.short_budget, "recompute")

    def stream_per_token(self):
        """For a frozen head."""
        return self._per_token(self.short_budget, "stream")

    def stream(self):
        logits = self.logits(memory_budget=self.short_budget)
        loss = mx.cross_entropy(logits, self.labels, loss_mask=self.weights, reduction="sum")
        return loss, (self._exact_losses() * self.weights).sum(), loss.new_tensor(-3 / 7)

    def stream_and_miss(self):
        logits, self.on_miss = self.logits(memory_budget=self.short_budget), mock.Mock()
        tokens, guess = count_tokens(logits, self.labels, -100), self.weights.view(-1)
        head, wanted = make_head(logits, tokens), Wanted(loss=True)
        losses, _ = run_cross_entropy(head, tokens, wanted, "none", Guess(guess, self.on_miss))
        return losses, self._exact_losses(), uneven(losses)

    def stream_top_k_teacher(self):
        log_probs, ids = self._teacher().log_softmax(-1).topk(5)
        exact = reference.top_k_divergence("forward_kl", self.exact_logits(), ids, log_probs)
        return self._distilled(mx.TopK(ids, log_probs), exact)

    def stream_dense_teacher(self):
        theirs, vocab_size = self._teacher(), self.options.get("vocab_size")
        padded = torch.nn.functional.pad(theirs, (0, len(self.whole.weight) - theirs.shape[-1]))
        own = own_part(padded, self.group, -1)
        exact = reference.divergence("forward_kl", self.exact_logits(), theirs.double())
        return self._distilled(mx.DenseLogits(own, vocab_size=vocab_size, group=self.group), exact)

    def two_terms(self):
        """A sampling mask takes one softmax within it, and one over all ids."""
        ids = torch.arange(len(self.whole.weight), device=self.labels.device)
        allowed, z = (ids - self.labels[..., None]) % 3 == 0, self.exact_logits()
        support = own_part(allowed, self.group, -1)
        stats = mx.token_stats(self.logits(), self.labels, support=support)
        exact = reference.log_prob(z, self.labels, allowed) + z.logsumexp(-1) * (self.labels >= 0)
        return stats.log_prob + stats.logsumexp, exact, uneven(exact)

    def _per_token(self, budget, schedule):
        logits, found = self.logits(memory_budget=budget), []
        taken = schedule_of(
            lambda: found.append(mx.cross_entropy(logits, self.labels, reduction="none"))
        )
        assert taken.startswith(schedule)
        return *found, self._exact_losses(), uneven(self.labels)

    def _exact_losses(self):
        return reference.cross_entropy(self.exact_logits(), self.labels)

    def _teacher(self):
        return 3 * uneven(self.exact_logits(), seed=3)

    def _distilled(self, teacher, exact):
        logits = self.logits(memory_budget=self.short_budget)
        loss = mx.distillation_loss(logits, teacher, labels=self.labels).loss
        return loss, exact[self.labels >= 0].mean(), loss.new_tensor(3)
