"""A case's values: unsharded, with tokens flattened, on the CPU, and held in fp64 or int64."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_xent._losses.support import LONGEST_SHORT_LIST
from tests.support import reference

_SPREAD = {"tiny": 1e-3, "peaked": 60.0}  # otherwise 3
NO_MASS = -1e7  # stands for -inf: has probability 0 in fp64 too, and makes no NaN


@dataclass
class ModelValues:
    source: Tensor  # hidden [N, H], values or probabilities [N, V], or log-probabilities [N, K]
    weight: Tensor | None = None
    bias: Tensor | None = None
    temperature: Tensor | None = None  # [N]
    ids: Tensor | None = None  # of a top-k teacher

    def raw_logits(self, vocab_size):
        if self.weight is None:
            raw = self.source[:, :vocab_size]
        else:
            raw = self.source @ self.weight[:vocab_size].T
            raw = raw if self.bias is None else raw + self.bias[:vocab_size]
        return raw.clamp(min=NO_MASS)


class Inputs:
    def __init__(self, case):
        self.case, self._rng = case, random.Random(case.seed)
        self._generator = torch.Generator().manual_seed(case.seed)
        self.labels = self._labels()
        self.student = self._model(case.student)
        self.teacher = case.teacher and self._teacher(case.teacher)
        self.lists, self.allowed = self._support() if case.support else (None, None)
        self.loss_mask = case.loss_mask and self._loss_mask()
        self.ignored = self._ignored()
        self.weights = (~self.ignored).double() * (1 if self.loss_mask is None else self.loss_mask)
        self.counted = self.weights != 0
        if case.loss == "token_stats":
            self.weights = self.counted.double()
        self.listed = case.listed_ids and self._listed()
        weight = self.student.weight
        self.main_grad = case.main_grad and rounded(
            self._normal(*weight.shape) / 64, case.main_grad
        )
        self.upstreams = [self._upstream() for _ in range(case.backward_passes)]

    def mask_out(self, tokens):
        self.loss_mask, self.weights = (
            x.masked_fill(tokens, 0) for x in (self.loss_mask, self.weights)
        )
        self.counted = self.counted & ~tokens

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def _uniform(self, *shape):
        return torch.rand(shape, generator=self._generator, dtype=torch.float64)

    def _integers(self, stop, count):
        return torch.randint(stop, (count,), generator=self._generator)

    def _sometimes_repeated(self, per_token):
        """Equal rows, which `relaid` gives a stride of 0."""
        return (
            per_token[:1].expand_as(per_token).clone() if self._rng.random() < 0.15 else per_token
        )

    def _labels(self):
        case, width = self.case, self.case.student.width
        stop = min(case.vocab_size, torch.iinfo(case.labels or torch.int64).max + 1)
        labels = self._integers(stop, case.tokens)
        edges = [at for start in range(0, stop, width) for at in (start, start + width - 1)]
        self._rng.shuffle(edges)
        edges = torch.tensor(edges[: case.tokens // 2], dtype=torch.int64)
        labels[: len(edges)] = edges.clamp(max=stop - 1)
        return labels

    def _ignored(self):
        case = self.case
        if case.labels is None or case.ignore_index < torch.iinfo(case.labels).min:
            return torch.zeros(case.tokens, dtype=torch.bool)
        return (self._uniform(case.tokens) < case.ignored_share) | (
            self.labels == case.ignore_index
        )

    def _loss_mask(self):
        case = self.case
        weights = 4 * self._uniform(case.tokens) * (self._uniform(case.tokens) < 0.8)
        if case.loss_mask.is_floating_point and case.options.get("reduction") != "mean":
            weights = weights * (self._normal(case.tokens) + 1).sign()
        return rounded(self._sometimes_repeated(weights), case.loss_mask)

    def _model(self, model):
        case, depth = self.case, model.hidden_size
        spread, rows = _SPREAD.get(model.logit_range, 3.0), model.width * case.ranks
        hidden, weight = self._normal(case.tokens, depth), self._normal(rows, depth) / depth**0.5
        peaks = weight[self.labels[1::2]]  # every other token is confident of its label
        hidden[1::2] += 4 * peaks / peaks.square().sum(1, keepdim=True).clamp(min=1)
        weight, bias = spread * weight, spread / 3 * self._normal(rows)
        if model.logit_range == "offset":
            hidden[:, 0], weight[:, 0] = 1, self._rng.choice([-100, 100, -300])
        if model.logit_range == "minus infinity":
            start, stop = sorted(
                self._rng.choice([0, rows, self._rng.randint(0, rows)]) for _ in "ab"
            )
            finite = torch.cat([self.labels, self.labels.new_zeros(1)])
            bias[start:stop], bias[finite] = -math.inf, 0
        temperature = torch.full((case.tokens,), model.temperature, dtype=torch.float64)
        if model.temperature_as == "per token":
            temperature = self._sometimes_repeated(
                temperature * (0.75 + self._uniform(case.tokens))
            )
        if model.temperature_as != "number":
            temperature = rounded(temperature, torch.bfloat16)  # so that any float dtype holds it
        if model.form != "linear":
            return ModelValues(
                rounded(hidden @ weight.T + bias, model.dtype), None, None, temperature
            )
        bias = model.bias and rounded(bias, model.bias)
        return ModelValues(*(rounded(x, model.dtype) for x in (hidden, weight)), bias, temperature)

    def _teacher(self, model):
        values, vocab_size = self._model(model), self.case.vocab_size
        if model.form in ("linear", "dense"):
            return values
        log_probs = values.raw_logits(vocab_size).log_softmax(1)
        if model.form == "probabilities":
            mass = torch.tensor([1, 1, 1, 1, 0.5, 0])[self._integers(6, len(log_probs)), None]
            # A GPU takes fp32's subnormal numbers for 0.
            probabilities = (mass * log_probs.exp()).where(log_probs > -80, 0)
            values.source[:, :vocab_size] = rounded(probabilities, model.dtype)
            return values
        log_probs, ids = log_probs.topk(model.top_k)
        order = torch.randperm(model.top_k, generator=self._generator)
        is_padding = self._uniform(*ids.shape) < self._rng.choice([0, 0, 0.3])
        log_probs = log_probs.masked_fill(log_probs < -1e6, -math.inf)
        return ModelValues(
            rounded(log_probs[:, order], model.dtype), ids=ids[:, order].masked_fill(is_padding, -1)
        )

    def _support(self):
        case, lengths = self.case, [1, 2, 5, 16, 17, 40]
        if case.support != "short lists":
            lengths += [0, 0, LONGEST_SHORT_LIST + 1, 1500]
            lengths += [LONGEST_SHORT_LIST] * (case.tokens < 8)  # all short lists are padded to it
        allowed, lists = torch.zeros(case.tokens, case.vocab_size, dtype=torch.bool), []
        may_miss = case.student.logit_range != "minus infinity"  # else nothing might be finite
        for row, label in enumerate(self.labels):
            ids = self._integers(case.vocab_size, self._rng.choice(lengths))
            if len(ids) and not (may_miss and self._rng.random() < 0.1):
                ids[self._rng.randrange(len(ids))] = label
            allowed[row, ids] = True
            allowed[row, label] |= case.include_label and len(ids) > 0
            lists.append(ids)
        return lists, allowed

    def _listed(self):
        """Any ids, among them the label, the likeliest, repeats and padding."""
        case, shape = self.case, (self.case.tokens, self.case.listed_ids)
        ids = self._integers(case.vocab_size, math.prod(shape)).view(shape)
        likeliest = self.student.raw_logits(case.vocab_size).argmax(1, keepdim=True)
        for special in (self.labels[:, None], likeliest, ids[:, :1], -1):
            ids = ids.where(self._uniform(*shape) > 0.12, special)
        return ids

    def _upstream(self):
        """A gradient for some of the differentiable results, by name."""
        case, rng = self.case, self._rng
        names = ["loss"]
        if case.loss == "token_stats":
            names = rng.sample(case.statistics, rng.randint(1, len(case.statistics)))
        # fp16 has no room for much of a factor. The others must take a loss scale.
        factor = 1 if torch.float16 in self._dtypes() else rng.choice([1, 1, 2.0**16, 2.0**-16])
        is_reduced = case.options.get("reduction", "none") != "none"

        def gradient():
            if is_reduced:
                return self._normal() + 0.5
            zeros = self._uniform(case.tokens) < rng.choice([0, 0, 0.3])
            return self._sometimes_repeated((self._normal(case.tokens) + 0.5).masked_fill(zeros, 0))

        return {name: rounded(factor * gradient(), torch.float32) for name in names}

    def _dtypes(self):
        return self.case.student.dtype, self.case.student.bias


def rounded(values, dtype):
    return values.to(dtype).double()


def logits_of(model, values, vocab_size, raw=None):
    raw = values.raw_logits(vocab_size) if raw is None else raw
    return reference.transform(raw, temperature=values.temperature, softcap=model.softcap)
