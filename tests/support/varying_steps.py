"""Training steps whose number of tokens keeps changing, through every loss.

    python -m tests.support.varying_steps 1000

prints the kernels that so many would compile after warm-up on a Hopper GPU, and needs none. It
needs a process of its own, without Triton's interpreter.
"""

import json
import random
import sys

import pytest
import torch

import megatron_xent as mx
from tests.support.reference import make_problem

STEPS, MOST_TOKENS, HIDDEN_SIZE, VOCAB = 1000, 300, 16, 1000
LOSSES = "cross_entropy", "entropy", "lists", "mask", "dense", "linear teacher", "top k"


class Trainer:
    def __init__(self, device, most_tokens=MOST_TOKENS, hidden_size=HIDDEN_SIZE, vocab=VOCAB):
        self.problem = make_problem((most_tokens,), hidden_size, vocab, torch.bfloat16, device)
        weight = self.problem.weight
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        # Keeps short batches. Long ones are streamed or recomputed.
        self.budget = (4 * hidden_size + 160 * (2 if weight.is_cuda else 4)) * vocab

    def step(self, loss, tokens, masked=False):
        hidden = self.problem.hidden[:tokens].detach().requires_grad_()
        weight, labels = self.problem.weight, self.problem.labels[:tokens].clone()
        ids = (labels[:, None] + torch.arange(4, device=labels.device)) % len(weight)
        if masked:
            labels[1::3] = -100
        options = {"accumulate_into_main_grad": True, "memory_budget": self.budget}
        logits = mx.LinearLogits(hidden, weight, **options)
        if loss in ("cross_entropy", "dense"):
            logits = mx.DenseLogits(hidden @ weight.T) if loss == "dense" else logits
            total = mx.cross_entropy(logits, labels)
        elif loss in ("linear teacher", "top k"):
            teacher = mx.TopK(ids, torch.full_like(ids, -2.0, dtype=torch.float32))
            teacher = teacher if loss == "top k" else mx.LinearLogits(hidden / 2, weight)
            total = mx.distillation_loss(logits, teacher, labels=labels, label_weight=0.5).loss
        else:
            stats = mx.token_stats(logits, labels, entropy=True, support=self._support(loss, ids))
            total = (stats.log_prob + stats.entropy).sum()
        total.backward()
        weight.grad = None

    def _support(self, loss, ids):
        if loss == "lists":
            return mx.Support(ids.flatten(), 4 * torch.arange(len(ids) + 1, device=ids.device))
        if loss == "mask":
            nothing = ids.new_zeros(len(ids), len(self.problem.weight), dtype=torch.bool)
            return nothing.scatter_(1, ids, True)
        return None

    def warm_up(self):
        """Each loss on each of its schedules."""
        for loss in LOSSES:
            for tokens in (50, 150, 200, MOST_TOKENS):
                self.step(loss, tokens)
                self.step(loss, tokens, masked=True)

    def train(self, steps=STEPS):
        rng = random.Random(0)
        for _ in range(steps):
            tokens = rng.choice([1, 16, *rng.sample(range(1, MOST_TOKENS + 1), 10)])
            self.step(rng.choice(LOSSES), tokens, masked=rng.random() < 0.1)


def _list_instead_of_launching():
    """Returns a dict that collects a description of each variant of a kernel."""
    import triton

    from megatron_xent._plan import streaming
    from megatron_xent.kernels import gpu, reference
    from tests.support.ahead_of_time import AbsentGpu, launch_through
    from tests.support.interpreter import route_to_kernels

    patch, variants = pytest.MonkeyPatch(), {}
    triton.runtime.driver.set_active(AbsentGpu(90))
    route_to_kernels(patch)

    def note(*, key, fn, repr, **_):
        variants[fn.name, str(key)] = repr
        return True  # don't compile it

    def launcher(function, grid):
        return lambda *args, **kwargs: function.run(*args, grid=grid, warmup=True, **kwargs)

    patch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    launch_through(patch, launcher)
    patch.setattr(gpu, "read_labels", reference.read_labels)  # the host acts on its results
    patch.setattr(streaming, "_SUMMING_COST", 0)
    return variants


if __name__ == "__main__":
    variants, trainer = _list_instead_of_launching(), Trainer("cpu")
    trainer.budget = (4 * HIDDEN_SIZE + 160 * 2) * VOCAB
    trainer.warm_up()
    warm = len(variants)
    trainer.train(int(sys.argv[1]))
    print(json.dumps({"in warm-up": warm, "later": list(variants.values())[warm:]}))
