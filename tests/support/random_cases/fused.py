"""Runs a case through the public API, on this rank's part of its inputs."""

import math
import random
import re
from dataclasses import dataclass, fields

import torch

import megatron_xent as mx
from megatron_xent.kernels import kernels_for
from tests.support.full_size import own_part
from tests.support.random_cases.draw import FLOATS, FP32, INTEGERS, SIGNED
from tests.support.random_cases.layouts import relaid
from tests.support.reference import ROOMY


@dataclass
class Outcome:
    results: dict
    gradients: list[dict]  # of each backward pass, with "main_grad" as it stands after that pass
    wrote_to_an_input: bool

    def tensors(self):
        passes = enumerate(self.gradients)
        gradients = {f"{name} of pass {i}": x for i, each in passes for name, x in each.items()}
        return self.results | gradients


def run_fused(inputs, device, group=None):
    """Asserts nothing, so that no rank leaves another waiting in a collective."""
    case, call = inputs.case, _Call(inputs, device, group)
    before = call.bytes_of_inputs()
    with (
        torch.autocast(device.type, case.student.dtype, enabled=case.autocast),
        torch.set_grad_enabled(case.backward_passes > 0),
    ):
        results = call.within_budget()
    gradients = []
    if any(leaf.requires_grad for leaf in call.leaves.values()):
        for upstream in inputs.upstreams:
            is_last = upstream is inputs.upstreams[-1]
            gradients.append(call.backward(results, upstream, retain_graph=not is_last))
    is_intact = all(map(torch.equal, before, call.bytes_of_inputs()))
    return Outcome({name: x.detach() for name, x in results.items()}, gradients, not is_intact)


class _Call:
    def __init__(self, inputs, device, group):
        self.inputs, self.case, self.device, self.group = inputs, inputs.case, device, group
        case, self._placed = self.case, []
        # Ranks lay their memory out differently, and choose all else alike.
        self._rng = random.Random(case.seed)
        self._layouts = random.Random(f"{case.seed} on {group.rank() if group else 0}")
        self.arguments = self._loss_arguments()
        self.leaves, self.logit_options = self._model(case.student, inputs.student)
        for name, leaf in self.leaves.items():
            leaf.requires_grad_(name in case.trained)
        if case.teacher:
            self.arguments["teacher"] = self._teacher(case.teacher, inputs.teacher)
        if case.main_grad:
            own = own_part(inputs.main_grad, group)
            self.leaves["weight"].main_grad = relaid(own, case.main_grad, device, self._layouts)

    def bytes_of_inputs(self):
        blank = torch.empty(0, dtype=torch.uint8, device=self.device)
        return [blank.set_(x.untyped_storage()).clone() for x in self._placed]

    def within_budget(self):
        case, budget = self.case, ROOMY if self.case.budget == "roomy" else 1
        spare = self._spare_bytes()
        for _ in range(4):  # each pass over the vocabulary may ask for more
            try:
                return self._forward(budget)
            except ValueError as error:
                least = re.search(r"too small for one slab \((\d+)\)", str(error))
                if least is None or case.budget == "roomy":
                    raise
                budget = (
                    max(int(least[1]), spare) if case.budget == "a chunk" else int(least[1]) + spare
                )
        raise AssertionError("the budgets that the errors ask for are never enough")

    def backward(self, results, upstream, retain_graph):
        outputs = [results[name] for name in upstream]
        given = [
            relaid(gradient.view(output.shape), output.dtype, self.device, self._layouts)
            for gradient, output in zip(upstream.values(), outputs, strict=True)
        ]
        trained = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad}
        torch.autograd.backward(outputs, given, retain_graph=retain_graph)
        gradients = {name: leaf.grad for name, leaf in trained.items()}
        for leaf in trained.values():
            leaf.grad = None
        if self.case.main_grad:
            gradients["main_grad"] = self.leaves["weight"].main_grad.clone()
        return gradients

    def _spare_bytes(self):
        case, source = self.case, self.leaves["source"]
        itemsize = kernels_for(source).slab_dtype(case.student.dtype).itemsize
        columns = min(case.student.width, case.vocab_size)
        if case.budget == "a chunk":  # dW, and 160 tokens; a dense teacher's scratch takes as much
            shares = 2 if case.teacher and case.teacher.form != "top_k" else 1
            sums = max(itemsize, 4) * case.student.hidden_size
            return (sums + 160 * itemsize * shares) * (columns + 63)
        share = self._rng.random() if case.budget == "some slabs" else 0
        return int(share * case.tokens * columns * itemsize)

    def _forward(self, budget):
        case = self.case
        more = {"reduce_hidden_grad": case.reduce_hidden_grad, "memory_budget": budget}
        more["accumulate_into_main_grad"] = case.main_grad is not None
        more["fp8_backward"], more["backward_samples"] = case.fp8, case.samples
        logits = _logits(self.leaves, self.logit_options, **more)
        if case.loss == "cross_entropy":
            return {"loss": mx.cross_entropy(logits, **self.arguments)}
        function = mx.token_stats if case.loss == "token_stats" else mx.distillation_loss
        record = function(logits, **self.arguments)
        named = {field.name: getattr(record, field.name) for field in fields(record)}
        if top_k := named.get("top_k"):
            named |= {"top_k": top_k.log_probs, "top ids": top_k.ids}
        for name in ("log_probs_at", "top_k"):
            if (columns := named.pop(name, None)) is not None:
                named |= {f"{name} {place}": x for place, x in enumerate(columns.unbind(-1))}
        return {name: value for name, value in named.items() if value is not None}

    def _place(self, values, dtype):
        self._placed.append(relaid(values, dtype, self.device, self._layouts))
        return self._placed[-1]

    def _unflattened(self, per_token):
        return per_token.view((*self.case.shape, *per_token.shape[1:]))

    def _per_token(self, values, dtype):
        return self._place(self._unflattened(values), dtype)

    def _holding(self, ids, dtypes=INTEGERS):
        most = ids.max().item() if ids.numel() else 0
        return self._rng.choice([dtype for dtype in dtypes if torch.iinfo(dtype).max >= most])

    def _loss_arguments(self):
        case, inputs = self.case, self.inputs
        arguments = case.options | {"ignore_index": case.ignore_index, "labels": None}
        if case.labels:
            labels = inputs.labels.masked_fill(~inputs.counted, 126)  # unchecked at a weight of 0
            labels = labels.masked_fill(inputs.ignored, case.ignore_index)
            arguments["labels"] = self._per_token(labels, case.labels)
        if case.loss_mask:
            arguments["loss_mask"] = self._per_token(inputs.loss_mask, case.loss_mask)
        if case.listed_ids:
            ids = inputs.listed.masked_fill(~inputs.counted[:, None], -100)
            arguments["log_probs_at"] = self._per_token(ids, self._holding(ids, SIGNED))
        if case.support == "mask":
            padding = case.student.width * case.ranks - case.vocab_size
            mask = torch.nn.functional.pad(inputs.allowed, (0, padding), value=True)
            arguments["support"] = self._per_token(own_part(mask, self.group, 1), torch.bool)
        elif case.support:
            ids = torch.cat([inputs.labels[:0], *inputs.lists])
            offsets = torch.tensor([0, *map(len, inputs.lists)]).cumsum(0)
            arguments["support"] = mx.Support(
                *(self._place(x, self._holding(x)) for x in (ids, offsets)), case.include_label
            )
        return arguments

    def _spoiled(self, values, tokens_dim=None, vocab_dim=None):
        """Sometimes with NaN where it must have no effect: in ignored tokens and in padding."""
        values = values.clone()
        if tokens_dim is not None and self._rng.random() < 0.5:
            values[~self.inputs.counted] = math.nan
        if vocab_dim is not None and self._rng.random() < 0.5:
            values.movedim(vocab_dim, 0)[self.case.vocab_size :] = math.nan
        return values if vocab_dim is None else own_part(values, self.group, vocab_dim)

    def _model(self, model, values):
        case = self.case
        options = {"softcap": model.softcap, "temperature": model.temperature, "group": self.group}
        if case.vocab_size < model.width * case.ranks or self._rng.random() < 0.5:
            options["vocab_size"] = case.vocab_size
        if model.temperature_as == "per token":
            options["temperature"] = self._per_token(values.temperature, self._rng.choice(FLOATS))
        elif model.temperature_as == "scalar tensor":
            options["temperature"] = torch.tensor(model.temperature).bfloat16()
        if model.form != "linear":
            return {
                "source": self._per_token(self._spoiled(values.source, 0, 1), model.dtype)
            }, options

        options["sequence_parallel"] = model.sequence_parallel
        hidden = self._unflattened(self._spoiled(values.source, 0))
        hidden = own_part(hidden, self.group) if model.sequence_parallel else hidden
        hidden_dtype = self._rng.choice([FP32, model.dtype]) if case.autocast else model.dtype
        weight_dtype = FP32 if case.autocast else model.dtype
        tensors = {
            "source": self._place(hidden, hidden_dtype),
            "weight": self._place(self._spoiled(values.weight, vocab_dim=0), weight_dtype),
        }
        if model.bias:
            tensors["bias"] = self._place(self._spoiled(values.bias, vocab_dim=0), model.bias)
        return tensors, options

    def _teacher(self, model, values):
        if model.form == "top_k":
            log_probs = self._spoiled(values.source, 0)
            ids = self._per_token(values.ids, self._holding(values.ids, SIGNED))
            return mx.TopK(ids, self._per_token(log_probs, model.dtype))
        tensors, options = self._model(model, values)
        if model.form == "probabilities":
            return mx.Probabilities(tensors["source"])
        return _logits(tensors, options)


def _logits(tensors, options, **linear_options):
    if "weight" not in tensors:
        return mx.DenseLogits(tensors["source"], **options)
    hidden, weight, bias = tensors["source"], tensors["weight"], tensors.get("bias")
    return mx.LinearLogits(hidden, weight, bias=bias, **options, **linear_options)
