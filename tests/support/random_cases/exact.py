"""Compares a case's outcome with the unsharded layer in fp64, entry by entry.

One fixed tolerance can't serve tiny, peaked and offset logits alike. So each entry's limit is a
first-order bound of what rounding can do to it, from two sources:

- the logits are computed in fp32 (fp64 for fp64), and are off by up to `_logit_error`;
- the logits' gradient is rounded to the inputs' dtype, up to `_ROUNDINGS` times.

An FP8 backward adds `_fp8_limits` and `_fp8_noise`. A sampled backward may pass these limits by
`_sampling_noise` in norm. That shows gross faults; `tests.support.draws` shows a bias.

Worst cases are pessimistic, so ordinary cases must also meet the fixed tolerances of `reference`.
"""

import math

import torch
import torch.distributed as dist

from megatron_xent._plan.fp8_offer import ForcedFp8
from megatron_xent.kernels.fp8 import HEAVY_SHARE
from megatron_xent.kernels.tables import SLOT_RANGE
from tests.support import reference
from tests.support.full_size import from_every_rank, own_part
from tests.support.random_cases.draw import BF16, FP16, FP32, FP64
from tests.support.random_cases.fused import run_fused
from tests.support.random_cases.inputs import NO_MASS, Inputs, logits_of

_ROUNDINGS = 4  # E, its rewriting or a second term, the scaled hidden states, and the result
_FP8_ROUNDING = (1 + 2**-3) ** 2 * (1 + 2**-4) - 1  # the entry, its row's unit, and the operand
_FP8_NOISE = 0.06  # the root mean square of rounding to e5m2 and to e4m3
_TAIL_UNDERFLOW, _OPERAND_UNDERFLOW, _MASS_SLACK = 2.0**-32, 2.0**-18, 4
_DEVIATIONS, _RAREST_DRAW = 3, 20  # the second in nats
_FLUSHED = 1e-20  # a probability that may be taken for 0
_LOG_OF_ZERO = -104.0  # in a reverse KL, as documented


def check_case(case, device, group=None):
    try:
        inputs = Inputs(case)
        if case.options.get("kind") == "total_variation":
            inputs.mask_out(_Exact(inputs, device, group, None).has_near_tie())
        with ForcedFp8() as forced:
            outcome = run_fused(inputs, device, group)
        if group is not None:
            _compare_ranks(case, outcome, group)
        assert not outcome.wrote_to_an_input
        if case.fp8 and _runs_a_backward_gemm(inputs, group):
            forced.require_a_run()
        exact = _Exact(inputs, device, group, outcome.results.get("top ids"))
        exact.check_results(outcome.results)
        exact.check_gradients(outcome.gradients)
    except Exception as error:
        raise AssertionError(f"seed {case.seed} fails with {error!r}\n{case}") from error


def _runs_a_backward_gemm(inputs, group):
    case, rank = inputs.case, 0 if group is None else group.rank()
    has_logits = inputs.counted.any() and rank * case.student.width < case.vocab_size
    return has_logits and case.backward_passes and {"source", "weight"} & set(case.trained)


def _compare_ranks(case, outcome, group):
    """Also sums a gradient of hidden that was left partial."""
    for gradients in outcome.gradients:
        if "source" in gradients and not case.reduce_hidden_grad:
            total = gradients["source"].double().contiguous()
            dist.all_reduce(total, group=group)
            gradients["source"] = total
    ours = torch.cat([x.double().flatten() for x in outcome.results.values()])
    everyones = from_every_rank(ours, group)
    assert all(torch.equal(ours, theirs) for theirs in everyones), "the ranks' results differ"


def _is_ordinary(case):
    models = [model for model in (case.student, case.teacher) if model]
    is_usual = all(model.logit_range == "usual" and model.softcap != 2 for model in models)
    return is_usual and case.vocab_size >= 16 and all(8 <= it.hidden_size <= 130 for it in models)


def _roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def _assert_within(name, actual, expected, limit):
    actual = actual.cpu().double().reshape(expected.shape)
    error = (actual - expected).abs().masked_fill(actual == expected, 0).nan_to_num(math.inf)
    is_off = error > limit
    if is_off.any():
        at = tuple(is_off.nonzero()[0].tolist())
        raise AssertionError(
            f"{name} is off in {is_off.sum()} of {is_off.numel()} entries. At {at} it is "
            f"{actual[at]:.9g}, not {expected[at]:.9g}: off by {error[at]:.2g} > {limit[at]:.2g}"
        )


def _assert_within_noise(name, actual, expected, limit, noise):
    """What must be exactly 0 has a limit of 0, and gets no noise."""
    _assert_within(name, actual, expected, limit.masked_fill(limit > 0, math.inf))
    error = (actual.cpu().double().reshape(expected.shape) - expected).abs()
    excess = (error - limit).clamp(min=0).norm()
    assert excess <= noise, f"{name} is off by {excess:.2g} > {noise:.2g} in norm"


class _Exact:
    def __init__(self, inputs, device, group, top_ids):
        """Ids within rounding of each other may be ranked either way, so `top_ids` are taken as
        they came, and checked apart."""
        self.inputs, self.case, self.device, self.group = inputs, inputs.case, device, group
        case, student = self.case, inputs.student
        self.top_ids = None if top_ids is None else top_ids.cpu().view(-1, top_ids.shape[-1])
        self.wide = FP64 if case.student.dtype == FP64 else FP32
        raw = student.raw_logits(case.vocab_size).requires_grad_()
        z = logits_of(case.student, student, case.vocab_size, raw)
        (self.slope,) = torch.autograd.grad(z.sum(), raw)
        self.z = z.detach().requires_grad_()
        self.p = self.z.detach().softmax(1)
        if inputs.allowed is not None:  # a support has a softmax of its own
            self.p = self.p.maximum(
                self.z.detach().where(inputs.allowed, NO_MASS).softmax(1) * inputs.allowed
            )
        self.logit_error = self._logit_error(case.student, student)
        if case.teacher and case.teacher.form in ("linear", "dense"):
            self.logit_error += self._logit_error(case.teacher, inputs.teacher)
        elif case.teacher and case.teacher.form == "probabilities":
            self.logit_error += _roundoff(self.wide) * 2 * 80  # their logs are down to -80
        self.weights, self._fp8_noise = inputs.weights, {}
        if case.options.get("reduction") == "mean" and inputs.counted.any():
            self.weights = self.weights / self.weights.sum()
        # Each result is a sum of parts. Their errors add up even where their values cancel.
        self.parts = {
            name: [(x.detach(), self._gradient_of(x)) for x in parts]
            for name, parts in self._parts().items()
        }

    def _gradient_of(self, part):
        return torch.autograd.grad(part.sum(), self.z, retain_graph=True)[0]

    def _logit_error(self, model, values):
        vocab_size, roundings = self.case.vocab_size, 4
        if model.form == "linear":
            size = values.source.abs() @ values.weight[:vocab_size].abs().T
            if model.bias:
                size += values.bias[:vocab_size].abs().nan_to_num(posinf=0)
            # Sums over H: a random walk, and a truncation at each 16 terms on tensor cores.
            roundings += model.hidden_size**0.5 + model.hidden_size / 8
        else:
            size = values.source[:, :vocab_size].abs().nan_to_num(posinf=0)
        size = (size.amax(1) + (model.softcap or 0)) / values.temperature
        # The kernels' exponents are up to 55 nats from 0, however small the logits are.
        return _roundoff(self.wide) * (roundings * size + 55)

    def _parts(self):
        case, inputs, z, options = self.case, self.inputs, self.z, self.case.options
        log_prob, logsumexp = reference.log_prob(z, inputs.labels, inputs.allowed), z.logsumexp(1)
        if case.loss == "cross_entropy":
            smoothing, parts = options["label_smoothing"], [options["z_loss"] * logsumexp.square()]
            parts += [(smoothing - 1) * log_prob, smoothing * logsumexp, -smoothing * z.mean(1)]
            return {"loss": parts}
        if case.loss == "token_stats":
            parts = {"log_prob": log_prob, "logsumexp": logsumexp, "entropy": reference.entropy(z)}
            lists = ("log_probs_at", inputs.listed, 0), ("top_k", self.top_ids, -math.inf)
            for name, ids, blank in lists:
                if ids is not None:
                    columns = self._log_probs_at(ids).masked_fill(ids < 0, blank).unbind(1)
                    parts |= {f"{name} {place}": x for place, x in enumerate(columns)}
            return {name: [parts[name]] for name in case.statistics}
        divergence, share = self._divergence(), options["label_weight"]
        parts = {"loss": [(1 - share) * divergence, -share * log_prob], "divergence": [divergence]}
        return parts | ({"label_loss": [-log_prob]} if case.labels else {})

    def _log_probs_at(self, ids):
        """A logit of -inf gives -inf, and still has the softmax's gradient."""
        log_probs = self.z.log_softmax(1).gather(1, ids.clamp(min=0))
        return log_probs + torch.zeros_like(log_probs).masked_fill(
            log_probs < NO_MASS / 10, -math.inf
        )

    def has_near_tie(self):
        """The tokens in which rounding could change a sign of p - t that matters."""
        z, theirs, _ = self._compared()
        gap = (z.log_softmax(1) - theirs).abs()
        return ((gap < 2 * self.logit_error[:, None]) & (z.softmax(1) > _FLUSHED)).any(1)

    def _divergence(self):
        (z, theirs, factor), options = self._compared(), self.case.options
        return factor * reference.divergence(options["kind"], z, theirs, options["beta"])

    def _compared(self):
        """The student's logits, the teacher's log-probabilities, and each token's factor."""
        case, teacher, z = self.case, self.inputs.teacher, self.z
        kind, factor = case.options["kind"], 1
        if case.teacher.form == "top_k":
            z, theirs = self._buckets()
        elif case.teacher.form == "probabilities":
            mass = teacher.source[:, : case.vocab_size].sum(1)
            theirs = teacher.source[:, : case.vocab_size].where(mass[:, None] > 0, 1).log()
            factor = mass if kind == "cross_entropy" else mass > 0
        else:
            theirs = logits_of(case.teacher, teacher, case.vocab_size)
            theirs = theirs.masked_fill(theirs < NO_MASS / 10, -math.inf)
        theirs = theirs.log_softmax(1)
        theirs = theirs.nan_to_num(neginf=_LOG_OF_ZERO if kind == "reverse_kl" else NO_MASS)
        return z, theirs, factor

    def _buckets(self):
        teacher, z = self.inputs.teacher, self.z
        is_listed = (teacher.ids >= 0) & ~(teacher.source <= _LOG_OF_ZERO)
        is_rest = (teacher.ids.where(is_listed, -1)[..., None] != torch.arange(z.shape[1])).all(1)
        ours = z.gather(1, teacher.ids.clamp(min=0)).where(is_listed, NO_MASS)
        ours = torch.cat([ours, z.where(is_rest, NO_MASS).logsumexp(1, keepdim=True)], 1)
        theirs = teacher.source.where(is_listed, -math.inf)
        # The subtraction magnifies the last bit of fp64, in which devices differ.
        listed = theirs.to(self.device).exp().sum(1, keepdim=True).cpu()
        rest = (1 - listed).clamp(min=1e-6) * is_rest.any(1, True)
        return ours, torch.cat([theirs, rest.log()], 1)

    def check_results(self, results):
        case, counted = self.case, self.inputs.counted
        assert results.keys() == self.parts.keys() | ({"argmax", "top ids"} & results.keys())
        assert ("argmax" in results) == bool(case.options.get("argmax"))
        is_reduced = case.options.get("reduction", "none") != "none"
        for name, parts in self.parts.items():
            expected = (sum(value for value, _ in parts) * self.weights).where(counted, 0)
            # The value's own term covers its last few roundings, and a pairwise sum over tokens.
            limit = self.logit_error + sum(
                self.logit_error * gradient.abs().sum(1)
                + 16 * _roundoff(self.wide) * value.abs().nan_to_num(posinf=0)
                for value, gradient in parts
            )
            if _is_ordinary(case):
                error, value = reference.VALUE_ERROR[case.student.dtype], sum(x for x, _ in parts)
                limit = limit.minimum(error + error / 10 * value.abs())
            limit = limit * self.weights.abs()
            if is_reduced:
                expected, limit = expected.sum(), limit.sum()
            assert results[name].dtype == self.wide
            assert results[name].shape == (() if is_reduced else case.shape)
            _assert_within(name, results[name], expected, limit)
        if "argmax" in results:
            self._check_argmax(results["argmax"].cpu().reshape(-1))
        if self.top_ids is not None:
            self._check_top_ids()

    def _check_top_ids(self):
        case, counted = self.case, self.inputs.counted
        ids, real = self.top_ids[counted], min(case.options["top_k"], case.vocab_size)
        assert (self.top_ids[~counted] == -1).all() and (ids[:, real:] == -1).all()
        ids, student = ids[:, :real], self.inputs.student
        assert (ids >= 0).all() and (ids.sort().values.diff() > 0).all()
        # Ranked before the softcap and the temperature.
        raw = student.raw_logits(case.vocab_size)[counted]
        ordered, order = (x[:, :real] for x in raw.sort(descending=True, stable=True))
        limit = (2 * self.logit_error * student.temperature)[counted, None].expand_as(ordered)
        _assert_within("the top ids' logits", raw.gather(1, ids), ordered, limit)
        if case.student.form == "dense":
            assert torch.equal(ids, order)

    def _check_argmax(self, ids):
        z, counted = self.z.detach(), self.inputs.counted
        assert torch.equal(ids == -1, ~counted)
        chosen = z.gather(1, ids.clamp(min=0)[:, None])
        _assert_within(
            "the argmax's logit", chosen[counted], z.amax(1)[counted], 2 * self.logit_error[counted]
        )
        if self.case.student.form == "dense":  # where a tie in fp64 is one in any precision
            assert torch.equal(ids[counted], (z == chosen).int().argmax(1)[counted])

    def check_gradients(self, passes):
        case, main_grad, main_limit, main_noise = self.case, self.inputs.main_grad, 0, 0
        names = {"source", "weight", "bias"} if case.student.bias else {"source", "weight"}
        trained = names & set(case.trained)
        assert len(passes) == (case.backward_passes if trained else 0)
        for gradients, upstream in zip(passes, self.inputs.upstreams, strict=False):
            answers = self._gradients(upstream)
            noise = self._sampling_noise(upstream) if case.samples else {}
            if noise and case.main_grad:
                main_noise += noise["weight"] * ("weight" in trained)
                noise["main_grad"] = main_noise
            if case.main_grad:
                if "weight" in trained:
                    added, limit = answers["weight"]
                    answers["weight"] = torch.zeros_like(added), torch.zeros_like(added)
                    # Up to three terms are stored, and BLAS may add each token to what is there.
                    share = 3 * _roundoff(case.main_grad) + case.tokens * _roundoff(self.wide)
                    stored = share * (main_grad.abs() + self._weight_size)
                    stored += 3 * _least(case.main_grad)
                    stored[case.vocab_size :] = 0
                    main_grad, main_limit = main_grad + added, main_limit + limit + stored
                answers["main_grad"] = main_grad, main_limit + torch.zeros_like(main_grad)
            assert gradients.keys() - {"main_grad"} == trained
            for name, actual in gradients.items():
                expected, limit = (self._own(name, x) for x in answers[name])
                title = f"the gradient of {name}"
                if noise:
                    _assert_within_noise(title, actual, expected, limit, noise[name])
                    continue
                _assert_within(title, actual, expected, limit)
                if name != "main_grad" and self._has_ordinary_gradients(upstream):
                    error = (actual.cpu().double().reshape(expected.shape) - expected).norm()
                    share = self._share_of_norm(case.student.bias if name == "bias" else FP64)
                    norm = answers[name][0].norm()
                    limit = share * norm + self._fp8_noise.get(name, 0)
                    assert error <= limit, f"{name}'s error in norm is {error / norm:.1e}"

    def _sampling_noise(self, upstream):
        """A bound of the norm of each gradient's noise, from the most that one draw can count."""
        case, values = self.case, self.inputs.student
        size, surprise = torch.zeros_like(self.p), 0
        for name, given in upstream.items():
            factor = (given * self.weights).abs() / values.temperature
            size += factor[:, None] * sum(gradient.abs() for _, gradient in self.parts[name])
            if name == "entropy":  # a draw is weighted by its log-probability
                surprise = _RAREST_DRAW * factor
        step = (size.sum(1) + surprise) / case.samples
        # However light the entries, one may be drawn on each rank.
        variance = step * (size.minimum(step[:, None]).sum(1) + case.ranks * step)
        weight = values.weight[: case.vocab_size]
        if not case.student.softcap:  # a part common to all rows must add no noise
            weight = weight - weight.mean(0)
        squares = {"source": weight.square().sum(1).max(), "bias": 1}
        squares["weight"] = values.source.square().sum(1)
        return {name: _DEVIATIONS * (variance * x).sum().sqrt() for name, x in squares.items()}

    def _has_ordinary_gradients(self, upstream):
        case = self.case
        tokens = min((given * self.weights).count_nonzero() for given in upstream.values())
        may_underflow = FP16 in (case.student.dtype, case.student.bias) and (
            case.options.get("reduction") == "mean"
        )
        return _is_ordinary(case) and tokens >= 6 and not may_underflow

    def _share_of_norm(self, stored_as):
        # With this few tokens, roundings don't average out: allow each of three its worst case.
        return max(
            3 * _roundoff(dtype) if dtype.itemsize == 2 else reference.GRADIENT_ERROR[dtype]
            for dtype in (self.case.student.dtype, stored_as)
        )

    def _own(self, name, whole):
        student = self.case.student
        if name != "source":
            return own_part(whole, self.group)
        if student.form == "dense":
            return own_part(whole, self.group, 1)
        return own_part(whole, self.group) if student.sequence_parallel else whole

    def _logit_gradient(self, upstream):
        """Of the raw logits: its value, its size before parts cancel, and its error in fp32."""
        dz, size, total = torch.zeros_like(self.p), torch.zeros_like(self.p), 0
        for name, given in upstream.items():
            factor = (given * self.weights)[:, None]
            total = total + factor.abs()
            for _, gradient in self.parts[name]:
                dz, size = dz + factor * gradient, size + (factor * gradient).abs()
            if name == "entropy":  # it takes the log of a rounded exponential
                size = size + factor.abs() * 4 * (p := self.z.detach().softmax(1)) * (1 - p)
        moved = (
            self.logit_error[:, None] * 2 * (size + self.p * (total + size.sum(1, keepdim=True)))
        )
        if self.case.options.get("kind") == "reverse_kl":
            # Its gradient subtracts the KL, as summed with a logsumexp that is rounded to fp64.
            drift = 4 * _roundoff(FP64) * self.z.detach().logsumexp(1).abs()
            moved += self.p * total * (drift * self.parts["divergence"][0][0])[:, None].abs()
        # A row's exponentials share one range, and those far below its top are flushed.
        error = (moved + _FLUSHED * total) / self.inputs.student.temperature[:, None]
        # Where one entry dwarfs a row's others, they are lifted to a fixed share of it.
        error += 2 * (size * self.slope).amax(1, True) / SLOT_RANGE ** (1 + (self.wide == FP64))
        error += _ROUNDINGS * _least(self.case.student.dtype) * (total > 0)
        return dz * self.slope, size * self.slope, error

    def _gradients(self, upstream):
        """Each input's gradient, and the limit of its error. Padding gets exactly 0."""
        case, values, dtype = self.case, self.inputs.student, self.case.student.dtype
        dz, size, error = self._logit_gradient(upstream)
        rounding = _ROUNDINGS * _roundoff(dtype) * size
        padding = case.student.width * case.ranks - case.vocab_size

        def padded(*tensors):
            return [torch.nn.functional.pad(x.T, (0, padding)).T for x in tensors]

        if values.weight is None:
            return {"source": [x.T for x in padded(dz.T, (rounding + error).T)]}
        hidden, weight = values.source, values.weight[: case.vocab_size]
        # In bf16, a part common to all rows of W must not leak into a complete dX.
        may_leak = dtype != BF16 or not case.reduce_hidden_grad
        leaking = (weight if may_leak else weight - weight.mean(0)).abs()
        hidden_grad = dz @ weight
        # Taking a row's summed rounding out of dX costs that sum times one row of W.
        hidden_limit = rounding @ leaking + rounding.sum(1, True) / _ROUNDINGS * leaking.amax(0)
        hidden_limit += error @ weight.abs() + 2 * _roundoff(dtype) * hidden_grad.abs()
        hidden_limit += 2 * case.ranks * _least(dtype) * self.inputs.counted[:, None]
        error = error + rounding + case.tokens**0.5 * _roundoff(self.wide) * size  # sums over N
        weight_limit = error.T @ hidden.abs() + _ROUNDINGS * _least(dtype)
        if case.fp8:
            of_hidden, of_weight = _fp8_limits(dz.abs() + error, size + error, hidden, weight)
            hidden_limit, weight_limit = hidden_limit + of_hidden, weight_limit + of_weight
            self._fp8_noise = _fp8_noise(dz, hidden, weight)
        (self._weight_size,) = padded(size.T @ hidden.abs())
        answers = {
            "source": (hidden_grad, hidden_limit),
            "weight": padded(dz.T @ hidden, weight_limit),
        }
        if bias := case.student.bias:
            bias_limit = error.sum(0) + _roundoff(bias) * dz.sum(0).abs() + _least(bias)
            answers["bias"] = [x[:, 0] for x in padded(dz.sum(0)[:, None], bias_limit[:, None])]
        return answers


def _fp8_limits(entries, size, hidden, weight):
    """What rounding the tail and the operands can add to dX and dW, at worst."""
    # The kernels' bound of a row's mass is looser than this sum where an entropy's terms cancel.
    threshold = _MASS_SLACK * size.sum(1, keepdim=True) / HEAVY_SHARE
    tail = entries.minimum(threshold) * _FP8_ROUNDING + threshold * _TAIL_UNDERFLOW
    # The centre is a mean of rows, so a part common to all of them must not leak.
    spread = (weight - weight.mean(0)).abs()
    tops = (threshold * hidden.abs()).amax(0) if len(hidden) else 0
    lost = (entries / threshold).nan_to_num(0).clamp(max=1).sum(0)[:, None] * tops
    return tail @ (spread + spread.amax(0)), tail.T @ hidden.abs() + lost * _OPERAND_UNDERFLOW


def _fp8_noise(dz, hidden, weight):
    """The norm of the error if each of the tail's products is off by `_FP8_NOISE`, independently.
    It matters where no label dominates a flat row, as under label smoothing of 1."""
    squares = dz.abs().minimum(dz.abs().sum(1, keepdim=True) / HEAVY_SHARE).square()
    spread = (weight - weight.mean(0)).square().sum(1)
    return {
        "source": _FP8_NOISE * (squares @ spread).sum().sqrt(),
        "weight": _FP8_NOISE * (squares.T @ hidden.square().sum(1)).sum().sqrt(),
    }


def _least(dtype):
    """What underflow can take. Only fp16's subnormal numbers can be relied on."""
    info = torch.finfo(dtype)
    return info.smallest_normal * (info.eps / 2 if dtype == FP16 else 1)
