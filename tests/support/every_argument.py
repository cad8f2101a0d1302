"""Calls that between them take every tensor argument, so that a test can swap any one."""

import torch

import megatron_xent as mx
from tests.support.reference import make_lists, make_problem, uneven

TOKENS, VOCAB = 6, 40


def make_tensors(device):
    problem = make_problem((TOKENS,), 16, VOCAB, torch.float32, device, bias=True)
    lists, mask = make_lists(problem.labels, [3] * TOKENS, VOCAB)
    values = problem.logits().detach()
    other = values.flip(0)
    top = other.log_softmax(-1).topk(3)
    return {
        **vars(problem),
        "values": values.requires_grad_(),
        "temperature": uneven(problem.labels).abs() + 0.5,
        "loss_mask": uneven(problem.labels, seed=2).abs(),
        "support": mask,
        "Support.ids": lists.ids,
        "Support.offsets": lists.offsets,
        "TopK.ids": top.indices,
        "TopK.log_probs": top.values,
        "Probabilities.values": other.softmax(-1),
        "teacher.hidden": problem.hidden.detach().flip(0),
        "teacher.weight": problem.weight.detach().roll(1, 0),
        "teacher.values": other,
    }


def loss_that_takes(name, given):
    """Each token's loss, from a call that reads `given[name]`."""
    temperature, labels = given["temperature"], given["labels"]
    if name == "values":
        logits = mx.DenseLogits(given["values"], temperature=temperature)
    else:
        operands = given["hidden"], given["weight"]
        logits = mx.LinearLogits(*operands, bias=given["bias"], temperature=temperature)
    if name == "support":
        return mx.token_stats(logits, labels, support=given["support"]).log_prob
    if name.startswith("Support"):
        lists = mx.Support(given["Support.ids"], given["Support.offsets"])
        return mx.token_stats(logits, labels, support=lists).log_prob
    if name.startswith("TopK"):
        teacher = mx.TopK(given["TopK.ids"], given["TopK.log_probs"])
    elif name == "Probabilities.values":
        teacher = mx.Probabilities(given[name])
    elif name == "teacher.values":
        teacher = mx.DenseLogits(given[name])
    elif name.startswith("teacher"):
        teacher = mx.LinearLogits(given["teacher.hidden"], given["teacher.weight"])
    else:
        return mx.cross_entropy(logits, labels, loss_mask=given["loss_mask"], reduction="none")
    return mx.distillation_loss(logits, teacher, reduction="none").loss


def outcome(name, given, change=lambda tensor: tensor):
    """The losses and their gradients, with `change` applied to one argument."""
    leaves = [
        given[it] for it in (["values"] if name == "values" else ["hidden", "weight", "bias"])
    ]
    losses = loss_that_takes(name, given | {name: change(given[name])})
    gradients = torch.autograd.grad(losses, leaves, uneven(losses))
    return [x.as_subclass(torch.Tensor) for x in (losses, *gradients)]


NAMES = list(make_tensors("cpu"))
