"""Distillation from a teacher, with or without the label loss."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_xent._engine.run import run
from megatron_xent._engine.stream import loss_forecast
from megatron_xent._inputs.agreement import Shared, activations, lists, shared_of
from megatron_xent._inputs.arguments import FLOATS, check_choice, check_number, check_tensor
from megatron_xent._inputs.logits import (
    LOGITS,
    DenseLogits,
    LinearLogits,
    Logits,
    budget_of,
    check_logits,
    per_token_input,
    shard_of,
    token_shape,
)
from megatron_xent._inputs.shard import Shard
from megatron_xent._inputs.tokens import REDUCTIONS, Tokens, count_tokens
from megatron_xent._lazy.tensor import LazyLogits
from megatron_xent._losses.listed_ids import read_top_k
from megatron_xent._losses.operator import DETACHED, DIFFERENTIABLE, Output, compilable
from megatron_xent._losses.reduction import reduced
from megatron_xent._plan.head import Head, make_head
from megatron_xent._targets import Probabilities, TopK
from megatron_xent._terms.divergence import DivergenceTerm, plan_divergence
from megatron_xent._terms.hard_labels import HardLabels
from megatron_xent._terms.teacher import align
from megatron_xent._terms.top_k_teacher import TopKTerm
from megatron_xent.kernels import kernels_for
from megatron_xent.kernels.divergences import Kind, Objective
from megatron_xent.kernels.tables import NO_LABEL, Results, Wanted

_KINDS = {kind.name.lower(): kind for kind in Kind}


@dataclass(frozen=True, eq=False)
class DistillationLoss:
    """`loss`, and its two parts detached for logs. `label_loss` is None without labels."""

    loss: Tensor
    divergence: Tensor
    label_loss: Tensor | None


def _outputs(arguments: dict[str, Any]) -> list[Output | None]:
    label_loss = None if arguments["labels"] is None else Output(DETACHED)
    return [Output(DIFFERENTIABLE), Output(DETACHED), label_loss]


@compilable(_outputs, DistillationLoss)
def distillation_loss(
    student: Logits | LazyLogits,
    teacher: Logits | LazyLogits | Probabilities | TopK,
    *,
    kind: str = "forward_kl",
    beta: float = 0.5,
    labels: Tensor | None = None,
    label_weight: float = 0.0,
    ignore_index: int = -100,
    loss_mask: Tensor | None = None,
    reduction: str = "mean",
) -> DistillationLoss:
    """(1 - label_weight) * divergence + label_weight * cross-entropy with `labels`.

    There is no hidden temperature ** 2 factor, and the teacher gets no gradient.

    Args:
        kind: "cross_entropy", "forward_kl" (teacher || student), "reverse_kl", "jsd" or
            "total_variation" (half the sum of |student - teacher|).
        beta: The teacher's share of the mixture m in "jsd", which is
            beta * KL(teacher || m) + (1 - beta) * KL(student || m).
        labels: A token whose label is `ignore_index` is left out of both parts.
        loss_mask, reduction: As in `cross_entropy`.
    """
    student = check_logits("student", student)
    assert not isinstance(teacher, LazyLogits)
    check_choice("kind", kind, _KINDS)
    check_choice("reduction", reduction, REDUCTIONS)
    check_number("beta", beta, 0, 1, strict=kind == "jsd")
    check_number("label_weight", label_weight, 0, 1)
    if label_weight and labels is None:
        raise ValueError(f"label_weight={label_weight} needs labels, got labels=None")
    objective = Objective(_KINDS[kind], float(beta), float(label_weight))
    shard, origin = shard_of(student), getattr(student, "_origin", None)
    _check_teacher(teacher, shard)
    tokens = count_tokens(
        student,
        labels,
        ignore_index,
        loss_mask,
        masked=origin and origin.masked,
        budget=budget_of(student if isinstance(student, LinearLogits) else teacher),
        shared=partial(_shared, teacher, shard, objective, reduction),
        named={"student": student, "teacher": teacher},
    )
    head = make_head(student, tokens, exact_dw=not isinstance(teacher, TopK))
    term: TopKTerm | DivergenceTerm
    if isinstance(teacher, TopK):
        term = TopKTerm.of(head, read_top_k(head, tokens, teacher), objective)
    else:
        term = _dense_term(head, teacher, tokens, objective)
    (out,) = run(head, tokens, [term], loss_forecast(term.plan, tokens, reduction))
    assert out.loss is not None and out.divergence is not None and out.label_loss is not None
    parts = [out.divergence] if labels is None else [out.divergence, out.label_loss]
    loss, divergence, *rest = reduced(head, tokens, reduction, out.loss, *parts)
    return DistillationLoss(loss, divergence, rest[0] if rest else None)


def run_with_hard_labels(
    student: Logits,
    teacher: Logits,
    temperature: float,
    tokens: Tokens,
    wanted: Wanted,
    label_weight: float,
) -> Results:
    """The forward KL at `temperature`, plus `label_weight` times the cross-entropy without it.

    A token whose label is ignored keeps its KL. The caller has compared the ranks' arguments.
    """
    student, teacher = (
        replace(logits, temperature=logits.temperature * temperature)
        for logits in (student, teacher)
    )
    every = tokens._replace(labels=torch.full_like(tokens.labels, NO_LABEL), may_wait=False)
    head = make_head(student, every, exact_dw=True)
    soft = _dense_term(head, teacher, every, Objective(Kind.FORWARD_KL, 0.5, 0.0), wanted)
    term = HardLabels(soft, tokens.labels, wanted, label_weight, sharpness=temperature)
    return run(head, every, [term])[0]


def _dense_term(
    head: Head,
    teacher: Logits | Probabilities,
    tokens: Tokens,
    objective: Objective,
    of_stored: Wanted | None = None,
) -> DivergenceTerm:
    theirs = _teacher_head(head, teacher, tokens)
    plan = plan_divergence(head, theirs, of_stored)
    aligned = align(head.shard, theirs, plan.demand.budget - plan.demand.borrowed)
    return DivergenceTerm(plan, aligned, tokens.labels, objective)


def _check_teacher(teacher: object, student: Shard) -> None:
    if isinstance(teacher, LOGITS):
        theirs = shard_of(teacher)
        if theirs.group is not student.group and _members(theirs) != _members(student):
            raise ValueError(
                f"the teacher's group has ranks {_members(theirs)}, "
                f"but the student's group {_members(student)}"
            )
    elif not isinstance(teacher, (Probabilities, TopK)):
        raise TypeError(
            "teacher must be LinearLogits, DenseLogits, Probabilities or TopK, "
            f"got {type(teacher).__name__}"
        )


def _shared(
    teacher: Logits | Probabilities | TopK, student: Shard, objective: Objective, reduction: str
) -> Shared:
    options = {"kind": objective.kind.name.lower(), "beta": objective.beta}
    options |= {"label_weight": objective.label_weight, "reduction": reduction}
    ids, log_probs = (teacher.ids, teacher.log_probs) if isinstance(teacher, TopK) else (None, None)
    top_k = {"teacher.ids": lists(ids), "teacher.log_probs": activations(log_probs)}
    return Shared(_sizes(teacher, student), options, top_k).also(shared_of(teacher, "teacher."))


def _sizes(teacher: Logits | Probabilities | TopK, student: Shard) -> dict[str, int]:
    """Ranks that differ in any of these would start different collectives."""
    if isinstance(teacher, TopK):
        return {"the teacher's K": teacher.ids.shape[-1]}
    if isinstance(teacher, LinearLogits):
        (width, depth), dtype, bias = teacher.weight.shape, teacher.weight.dtype, teacher.bias
    else:
        width, depth, dtype, bias = teacher.values.shape[-1], 0, teacher.values.dtype, None
    theirs = student if isinstance(teacher, Probabilities) else shard_of(teacher)
    lends = width != student.width
    return {
        "the teacher's number of vocabulary rows, padding included,": width,
        "the teacher's vocab_size": theirs.vocab_size,
        "the teacher's hidden size": depth,
        f"the teacher's dtype ({dtype} here)": lends * FLOATS.index(dtype),
        "whether the teacher has a bias": lends and bias is not None,
    }


@torch.no_grad()
def _teacher_head(student: Head, teacher: Logits | Probabilities, tokens: Tokens) -> Head:
    # First, or a check of this rank's width could raise here and leave the others waiting.
    tokens.require_agreement()
    logits = _as_logits(teacher, tokens) if isinstance(teacher, Probabilities) else teacher
    _check_matches(student, logits, tokens)
    head = make_head(logits, tokens)
    # Gathered once, since every streamed chunk takes its rows from the whole.
    gather = head.start_gather()
    return head._replace(
        source=gather() if gather else head.source.detach(),
        weight=None if head.weight is None else head.weight.detach(),
        bias=None if head.bias is None else head.bias.detach(),
        sequence_parallel=False,
        are_probabilities=logits is not teacher,
    )


def _as_logits(teacher: Probabilities, tokens: Tokens) -> Logits:
    values, ours = teacher.values, tokens.shard
    fits = values.shape[-1] * ours.ranks >= ours.vocab_size
    shape = (*tokens.shape, values.shape[-1] if fits else ours.width)
    check_tensor("teacher.values", values, FLOATS, shape=shape)
    return DenseLogits(values, vocab_size=ours.vocab_size, group=ours.group)


def _check_matches(student: Head, teacher: Logits, tokens: Tokens) -> None:
    ours, theirs, source = student.shard, shard_of(teacher), per_token_input(teacher)
    if theirs.vocab_size != ours.vocab_size:
        raise ValueError(
            f"the teacher's vocab_size is {theirs.vocab_size}, but the student's is "
            f"{ours.vocab_size}: if they differ only in padding, give both the real vocab_size"
        )
    if (shape := token_shape(teacher)) != tokens.shape:
        raise ValueError(
            f"the teacher's tokens have shape {shape}, but the student's {tokens.shape}"
        )
    check_tensor("teacher", source, FLOATS, device=student.source.device)
    if kernels_for(source) is not student.kernels:
        raise TypeError(
            f"the teacher has dtype {source.dtype} and the student {student.source.dtype}: "
            "on a GPU, both or neither must be float64"
        )


def _members(shard: Shard) -> list[int] | None:
    if shard.group is None or shard.ranks == 1:
        return None
    return torch.distributed.get_process_group_ranks(shard.group)
