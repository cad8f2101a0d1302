"""Many independent draws of a sampled backward on the same logits, and the check of their mean.

A draw is seeded by its token's bits. So hidden gets more columns, which meet zeros in the weight:
random ones that make each draw a new one, and one-hot ones under which dW is each token's G.
"""

import torch

import megatron_xent as mx
from tests.support import reference
from tests.support.full_size import from_every_rank, own_part
from tests.support.reference import GRADIENT_ERROR, Problem, make_problem, uneven

HIDDEN_SIZE, TOKENS, _RANDOM_COLUMNS = 18, 6, 8
_HEAVY = 4  # so many of each token's largest entries are left out of its light ones


class Draws:
    """A few tokens, each repeated along dimension 0. `whole` is their unsharded problem."""

    def __init__(self, device, dtype, *, group=None, width=200, repeats=48, bias=False, **options):
        self.group, self.options = group, {"backward_samples": 16} | options
        self.vocab = width * (group.size() if group else 1)
        self.vocab_size = options.get("vocab_size") or self.vocab
        self.repeats, self.device, self.dtype = repeats, device, dtype
        self.whole = self.make_problem(seed=0, bias=bias)
        self.labels = self.whole.labels

    def make_problem(self, seed, bias=False):
        options = {"seed": seed, "bias": bias, "vocab_size": self.vocab_size}
        few = make_problem((TOKENS,), HIDDEN_SIZE, self.vocab, self.dtype, self.device, **options)
        few.labels[2] = self.vocab_size // 2  # on the middle one of three ranks
        more = TOKENS + _RANDOM_COLUMNS
        hidden = torch.cat([few.hidden.detach(), torch.eye(TOKENS, more).to(few.hidden)], 1)
        weight = torch.nn.functional.pad(few.weight.detach(), (0, more))
        return Problem(self.repeated(hidden), weight, few.bias, self.repeated(few.labels))

    def repeated(self, per_token):
        return per_token.to(self.device).expand(self.repeats, *per_token.shape).clone()

    def assert_unbiased(self, loss, calls=16):
        """`loss(draws, logits)` gives its results, of `LinearLogits` or of real logits in fp64."""
        exact = self.whole.exact()
        names = self.options.keys() & {"temperature", "softcap", "vocab_size"}
        results = loss(self, exact.logits(**{name: self.options[name] for name in names}))
        upstream = self.repeated(uneven(results[0])) if results.dim() else uneven(results)
        gradients = torch.autograd.grad(results, exact.inputs, upstream.double())
        expected, generator = _parts(gradients), torch.Generator().manual_seed(0)
        runs = [_parts(self._gradients(loss, upstream, generator)) for _ in range(calls)]
        errors = {name: torch.stack([it[name] - x for it in runs]) for name, x in expected.items()}
        # Rounding is the same in each draw, so it stays in their mean.
        rounding = GRADIENT_ERROR[self.dtype]
        if getattr(loss, "has_exact_dw", False):
            _assert_error_falls("dX", errors["dX"], rounding * expected["dX"].norm())
            unsampled = self._gradients(
                loss, upstream, generator.manual_seed(0), backward_samples=None
            )
            unsampled = _parts(unsampled)
            assert not torch.equal(runs[0]["dX"], unsampled["dX"]), "nothing was sampled"
            assert all(torch.equal(runs[0][it], unsampled[it]) for it in expected.keys() - {"dX"})
            return
        for name, exact_part in expected.items():
            _assert_error_falls(name, errors[name], rounding * exact_part.norm())
        step = expected["G"].abs().sum(1).max() / (self.repeats * self.options["backward_samples"])
        _assert_light_entries_keep_their_mass(errors["G"], expected["G"], rounding, step)

    def _gradients(self, loss, upstream, generator, **options):
        """Of one call with new draws, put together from all ranks."""
        whole, group = self.whole, self.group
        hidden, is_split = whole.hidden.detach().clone(), self.options.get("sequence_parallel")
        random = hidden[..., -_RANDOM_COLUMNS:]
        random.copy_(torch.randn(random.shape, generator=generator))
        groups = [group if is_split else None, group, group]
        leaves = [
            own_part(x, over).detach().requires_grad_()
            for x, over in zip([hidden, *whole.inputs[1:]], groups, strict=False)
        ]
        bias = None if whole.bias is None else leaves[2]
        options = self.options | options
        results = loss(self, mx.LinearLogits(*leaves[:2], bias=bias, group=group, **options))
        gradients = torch.autograd.grad(results, leaves, upstream.to(results.dtype))
        return [
            torch.cat(from_every_rank(x, over)) if over else x
            for x, over in zip(gradients, groups, strict=False)
        ]


def _parts(gradients):
    """Each is a sum over the repeats."""
    hidden, weight, *bias = (x.double().cpu() for x in gradients)
    parts = {"dX": hidden.sum(0), "dW": weight[:, :HIDDEN_SIZE]}
    parts["G"] = weight[:, HIDDEN_SIZE : HIDDEN_SIZE + TOKENS].T
    return parts | ({"dbias": bias[0]} if bias else {})


def _assert_error_falls(name, errors, rounding):
    """The mean of n calls has 1 / √n of one call's noise. A bias would stay."""
    noise = errors.var(0).sum().sqrt()
    for calls in (len(errors) // 4, len(errors)):
        error, limit = errors[:calls].mean(0).norm(), 2.5 * noise / calls**0.5 + rounding
        assert error <= limit, f"{name} is biased: {error:.2e} > {limit:.2e} after {calls} calls"


def _assert_light_entries_keep_their_mass(errors, exact, rounding, step):
    """Their sum has far less noise than their norm, and no label hides a bias in it."""
    ranks = exact.abs().argsort(1, descending=True).argsort(1)
    light, rare = ranks >= _HEAVY, ranks >= exact.shape[1] // 4
    directions = {"light": exact.sign() * light, "rare": exact.sign() * rare}
    # A shift of a whole row would cancel in those two where its entries have both signs.
    directions["summed"] = (exact * light).sum(1, keepdim=True).sign() * light
    for name, signs in directions.items():
        mass, excess = (exact * signs).abs().sum(), (errors * signs).sum((1, 2))
        # Student's t has long tails when the calls are few.
        limit = (4 + 32 / len(errors)) * excess.std() / len(errors) ** 0.5 + rounding * mass
        limit += 8 * step / len(errors)  # a mass of a few steps in all may never be hit
        assert excess.mean().abs() <= limit, (
            f"the {name} entries are biased by {excess.mean() / mass:.1%} > {limit / mass:.1%}"
        )
    noise = errors.var(0)[light].sum().sqrt()
    assert noise > 4 * rounding * exact[light].norm(), "nothing was sampled"


def _is_exact(logits):
    return isinstance(logits, torch.Tensor)


def cross_entropy(reduction="none", **options):
    def loss(draws, logits):
        weights = None
        if reduction != "none":
            weights = draws.repeated(torch.tensor([1, 0.25, 3, 2, 0, 0.5]))
        if not _is_exact(logits):
            more = {"reduction": reduction, "loss_mask": weights}
            return mx.cross_entropy(logits, draws.labels, **options, **more)
        losses = reference.cross_entropy(logits, draws.labels, **options)
        if weights is None:
            return losses
        return (losses * weights).sum() / (weights.sum() if reduction == "mean" else 1)

    return loss


def token_stats(*names, has_labels=True, support=None):
    """`support` is "mask", or the lengths of the tokens' lists."""

    def loss(draws, logits):
        labels, options, allowed = draws.labels, {}, None
        if support:
            options["support"], allowed = _support(draws, support)
        # The label, a repeated id, padding, and both ends of the vocabulary.
        ids = torch.tensor([0, 5, 5, -1, 0, draws.vocab_size - 1]).to(labels).repeat(TOKENS, 1)
        ids[:, 0] = labels[0]
        ids = draws.repeated(ids)
        if _is_exact(logits):
            results = {
                "log_prob": reference.log_prob(logits, labels, allowed),
                "logsumexp": logits.logsumexp(-1),
                "entropy": reference.entropy(logits),
                "log_probs_at": reference.log_probs_at(logits, ids),
                "top_k": logits.log_softmax(-1).topk(3).values,
            }
        else:
            asked = {"entropy": True, "log_probs_at": ids, "top_k": 3}
            options |= {name: value for name, value in asked.items() if name in names}
            stats = mx.token_stats(logits, labels if has_labels else None, **options)
            results = vars(stats) | {"top_k": stats.top_k and stats.top_k.log_probs}
        return torch.cat([results[name].reshape(*labels.shape, -1) for name in names], -1)

    return loss


def _support(draws, form):
    lengths = [draws.vocab_size // 2] * TOKENS if form == "mask" else form
    lists, allowed = reference.make_lists(draws.labels[0], lengths, draws.vocab_size)
    allowed = draws.repeated(allowed)
    if form == "mask":
        padded = torch.nn.functional.pad(allowed, (0, draws.vocab - draws.vocab_size))
        return own_part(padded, draws.group, -1), allowed
    offsets = torch.tensor([0, *lengths * draws.repeats], device=draws.device).cumsum(0)
    return mx.Support(lists.ids.repeat(draws.repeats), offsets), allowed


def distillation(kind, form, label_weight=0.0):
    def loss(draws, logits):
        teacher, theirs = _teacher(draws, form)
        if not _is_exact(logits):
            options = {"labels": draws.labels, "label_weight": label_weight} if label_weight else {}
            return mx.distillation_loss(
                logits, teacher, kind=kind, reduction="none", **options
            ).loss
        if form == "top k":
            divergence = reference.top_k_divergence(kind, logits, teacher.ids, teacher.log_probs)
        else:
            divergence = reference.divergence(kind, logits, theirs)
        label_loss = reference.cross_entropy(logits, draws.labels)
        return (1 - label_weight) * divergence + label_weight * label_loss

    loss.has_exact_dw = form != "top k"
    return loss


def _teacher(draws, form):
    """As the loss takes it, and its real logits in fp64. It is close to the student."""
    group, size, other = draws.group, draws.vocab_size, draws.make_problem(seed=1)
    weight = (draws.whole.weight + other.weight / 2).detach()
    padded = other.hidden.copy_(draws.whole.hidden.detach()).double() @ weight.double().T
    options, values = {"group": group, "vocab_size": size}, padded.float()
    if form == "linear":
        teacher = mx.LinearLogits(other.hidden, own_part(weight, group), **options)
    elif form == "dense":
        teacher = mx.DenseLogits(own_part(values, group, -1), **options)
    elif form == "probabilities":
        values[..., size:] = -torch.inf
        teacher = mx.Probabilities(own_part(values.softmax(-1), group, -1))
    else:
        top = values[..., :size].log_softmax(-1).topk(3)
        teacher = mx.TopK(top.indices, top.values)
    return teacher, padded[..., :size]


_LENGTHS = [900, 0, 5, 800, 1000, 40]  # long lists and empty ones sample; short ones are exact
_FORMS = "linear", "dense", "probabilities", "top k"
_CAPPED = {"softcap": 8.0, "bias": True}

# Each loss, with the options of its `Draws`.
LOSSES = {
    "cross-entropy": (cross_entropy(), {}),
    "weighted mean": (cross_entropy("mean"), {}),
    "weighted sum, bias": (cross_entropy("sum"), {"bias": True}),
    "temperature": (cross_entropy(), {"temperature": 0.6}),
    "smoothing": (cross_entropy(label_smoothing=0.1), {"bias": True}),
    "z-loss": (cross_entropy(z_loss=0.02), {}),
    "softcap": (cross_entropy(), _CAPPED),
    "smoothing, softcap": (cross_entropy(label_smoothing=0.9), _CAPPED | {"softcap": 3.0}),
    "all options": (
        cross_entropy("sum", label_smoothing=0.1, z_loss=0.02),
        _CAPPED | {"temperature": 1.5},
    ),
    "log-prob": (token_stats("log_prob"), {}),
    "logsumexp": (token_stats("logsumexp"), {}),
    "entropy": (token_stats("entropy"), {}),
    "three statistics": (token_stats("log_prob", "logsumexp", "entropy"), {"bias": True}),
    "entropy, softcap": (token_stats("log_prob", "entropy"), _CAPPED | {"temperature": 0.7}),
    "no labels": (token_stats("logsumexp", "entropy", has_labels=False), {}),
    "listed ids": (token_stats("log_prob", "log_probs_at"), {"bias": True}),
    "listed ids, no labels": (token_stats("log_probs_at", has_labels=False), _CAPPED),
    "top k": (token_stats("log_prob", "entropy", "top_k"), {}),
    "mask": (token_stats("log_prob", support="mask"), {}),
    "mask, entropy": (token_stats("log_prob", "entropy", support="mask"), {"bias": True}),
    "lists": (token_stats("log_prob", support=_LENGTHS), {}),
    "lists, entropy": (token_stats("log_prob", "entropy", support=_LENGTHS), {}),
    "linear teacher, softcap": (distillation("forward_kl", "linear", 0.3), _CAPPED),
    "top k teacher, softcap": (distillation("forward_kl", "top k", 0.3), _CAPPED),
}
for row, kind in enumerate(reference.KINDS):
    for column, form in enumerate(_FORMS):
        label_weight = 0.3 * ((row + column) % 2)
        LOSSES[f"{form} teacher, {kind}"] = distillation(kind, form, label_weight), {}
