"""Inputs and checks for the drop-ins of `megatron_xent.compat`, sharded or not."""

import enum

import torch

from megatron_xent.compat import fast_llm
from tests.support import reference
from tests.support.reference import exact_leaf, relative_error, uneven


def miles_inputs(device, dtype):
    values = (3 * uneven(torch.empty(6, 40, device=device))).to(dtype).requires_grad_()
    tokens = torch.arange(6, device=device) * 7
    mask = (uneven(values, 4) > 0.5).scatter(1, tokens[:, None], True)
    mask[:, 37:] = True
    return values, tokens, mask


class TargetFormat(enum.StrEnum):
    labels = "labels"
    logits = "logits"
    probabilities = "probabilities"


FAST_LLM_CALLS = [
    ("cross_entropy", TargetFormat.labels),
    ("cross_entropy", "logits"),
    ("cross_entropy", TargetFormat.probabilities),
    ("reverse_kl", TargetFormat.logits),
]


def check_fast_llm(device, kind, form, columns, shard=slice(None), group=None):
    values, theirs = (3 * uneven(torch.empty(3, columns, device=device), seed) for seed in (1, 2))
    exact, mask = exact_leaf(values), torch.tensor([True, False, True], device=device)
    if form == "labels":
        target, loss_mask = torch.tensor([columns - 1, -1, 0], device=device), None
        losses = reference.cross_entropy(exact * 0.7, target.clamp(min=0))
    else:
        z, loss_mask = theirs.double() * 0.7 / 2, mask
        target = (theirs if form == "logits" else z.softmax(1).float())[:, shard]
        losses = reference.divergence(kind, exact * 0.7, z)
    expected = (losses * mask).mean()
    (expected * 5).backward()

    function = getattr(fast_llm, f"{kind}_forward_backward")
    options = {
        "logits_scale_factor": 0.7,
        "teacher_softmax_temperature": 2.0,
        "target_format": form,
    }
    with torch.no_grad():
        loss, gradient = function(values[:, shard], target, loss_mask, 5.0, group, **options)
    assert loss.shape == () and relative_error(loss, expected) < 2e-5
    assert relative_error(gradient, exact.grad[:, shard]) < 2e-5
    same_loss, no_gradient = function(values[:, shard], target, loss_mask, None, group, **options)
    assert same_loss == loss and no_gradient is None


triton_loss = fast_llm.triton_entropy_loss_forward_backward
Kind = enum.StrEnum("Kind", ["cross_entropy", "forward_kl", "reverse_kl"])
ALL_CALLS = [(kind, form) for kind in Kind for form in TargetFormat]
TRITON_CALLS = [call for call in ALL_CALLS if call != ("reverse_kl", "labels")]
SCALE, TEMPERATURE = 0.7, 2.0


class Case:
    """[2, 3] rows, one of them masked, and each row's loss in fp64."""

    def __init__(self, device, kind, form, dtype=torch.float32, columns=60):
        like = torch.empty(2, 3, columns, device=device)
        self.logits, teacher = ((3 * uneven(like, seed)).to(dtype) for seed in (1, 2))
        self.exact = exact_leaf(self.logits)
        self.weights = torch.tensor([[1, 0, 0.5], [2, 1, 1]], device=device)
        ours, theirs = self.exact * SCALE, teacher.double() * SCALE / TEMPERATURE
        if form == "labels":
            labels = torch.tensor([[columns - 1, 5, 0], [columns // 2, 7, 1]], device=device)
            self.target = labels.masked_fill(self.weights == 0, -100)
            self.losses = reference.cross_entropy(ours, labels)
            if kind == "reverse_kl":
                one_hot = torch.nn.functional.one_hot(labels, columns).double()
                log_ratio = ours.log_softmax(-1) - (one_hot + 1e-10).log()
                self.losses = (ours.softmax(-1) * log_ratio).sum(-1)
        else:
            self.target = teacher if form == "logits" else theirs.softmax(-1).float()
            self.losses = reference.divergence(kind, ours, theirs)
        self.z_losses = ours.logsumexp(-1).square()

    def counted_sum(self, losses):
        return losses[self.weights != 0].sum()

    def gradient(self, loss):
        return torch.autograd.grad(loss, self.exact)[0]


def check_triton_loss(device, kind, form, group=None):
    """With a z-loss, a divisor, and a gradient that an earlier loss has left."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    case, own = Case(device, kind, form, columns=30 * ranks), slice(30 * rank, 30 * rank + 30)
    target = case.target if form == "labels" else case.target[..., own]
    earlier = uneven(case.logits, 3)[..., own] / 100
    buffer = earlier.clone()
    with torch.no_grad():
        loss, z_loss, gradient = triton_loss(
            case.logits[..., own], target, case.weights, buffer, 5.0, group, SCALE, TEMPERATURE,
            form, kind, (0.3,), 128, 4, 11,
        )  # fmt: skip
    expected, expected_z = (case.counted_sum(x) / 11 for x in (case.losses, case.z_losses))
    assert loss.shape == () and relative_error(loss, expected) < 2e-5
    assert z_loss.shape == () and relative_error(z_loss, expected_z) < 2e-5
    assert gradient is buffer
    expected_gradient = earlier + case.gradient(5 * expected + 0.3 * expected_z)[..., own]
    assert relative_error(gradient, expected_gradient) < 2e-5
